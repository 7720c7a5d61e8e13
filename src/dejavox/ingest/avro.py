"""Avro records behind a schema registry. Needs the `avro` extra."""

from collections.abc import Callable
from typing import Any

from dejavox.errors import DejavoxError, Rejected, needs_extra
from dejavox.settings import Settings

with needs_extra("avro"):
    from confluent_kafka.schema_registry import SchemaRegistryClient
    from confluent_kafka.schema_registry.avro import AvroDeserializer
    from confluent_kafka.schema_registry.error import SchemaRegistryError


def avro_parser(settings: Settings) -> Callable[[bytes], Any]:
    config = {"url": settings.registry, "timeout": 10}
    if settings.registry_user:
        config["basic.auth.user.info"] = f"{settings.registry_user}:{settings.registry_password}"
    if settings.registry_ca:
        config["ssl.ca.location"] = settings.registry_ca
    registry = SchemaRegistryClient(config)
    deserialize = AvroDeserializer(registry)

    def parse(data: bytes) -> Any:
        if len(data) <= 5 or data[0] != 0:
            raise Rejected("record does not begin with a schema registry's prefix")
        try:
            registry.get_schema(int.from_bytes(data[1:5]))  # The client caches it.
        except Exception as error:
            if isinstance(error, SchemaRegistryError) and error.http_status_code == 404:
                raise Rejected("record names a schema that the registry does not have") from None
            # A registry that is down says nothing about the record, which must not be lost.
            raise DejavoxError(f"The schema registry did not give a schema: {error}.") from None
        try:
            return deserialize(data, None)
        except Exception as error:  # The decoder raises whatever the bytes lead it to.
            raise Rejected(f"record is not valid Avro ({type(error).__name__})") from None

    return parse
