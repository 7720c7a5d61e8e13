"""Avro records behind a schema registry. Needs the `avro` extra."""

from collections.abc import Callable
from typing import Any

from dejavox.errors import DejavoxError, Rejected, needs_extra
from dejavox.settings import Settings

with needs_extra("avro"):
    import httpx
    from confluent_kafka.schema_registry import SchemaRegistryClient
    from confluent_kafka.schema_registry.avro import AvroDeserializer
    from confluent_kafka.schema_registry.error import SchemaRegistryError


def avro_parser(settings: Settings) -> Callable[[bytes], Any]:
    config = {"url": settings.registry, "timeout": 10}
    if settings.registry_user:
        config["basic.auth.user.info"] = f"{settings.registry_user}:{settings.registry_password}"
    if settings.registry_ca:
        config["ssl.ca.location"] = settings.registry_ca
    deserialize = AvroDeserializer(SchemaRegistryClient(config))

    def parse(data: bytes) -> Any:
        """A registry that is down or refuses us says nothing about the record: that is fatal."""
        try:
            return deserialize(data, None)
        except SchemaRegistryError as error:
            if error.http_status_code == 404:
                raise Rejected("record names a schema that the registry does not have") from None
            raise DejavoxError(f"The schema registry answered {error.http_status_code}.") from None
        except httpx.TransportError as error:
            raise DejavoxError(f"Cannot reach the schema registry: {error}.") from None
        except Exception as error:  # The decoder raises whatever the bytes lead it to.
            raise Rejected(f"record is not valid Avro ({type(error).__name__})") from None

    return parse
