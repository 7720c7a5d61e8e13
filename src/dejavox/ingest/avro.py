"""Avro records behind a schema registry. Needs the `avro` extra."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from dejavox.errors import DejavoxError, Rejected, needs_extra
from dejavox.settings import Settings

with needs_extra("avro"):
    from confluent_kafka.schema_registry import SchemaRegistryClient
    from confluent_kafka.schema_registry.avro import AvroDeserializer
    from confluent_kafka.schema_registry.error import SchemaRegistryError
    from httpx2 import HTTPError


class RegistryAway(DejavoxError):
    """Says nothing about the record, which must not be lost."""

    retriable = True


def avro_parser(settings: Settings) -> Callable[[bytes], Any]:
    config = {"url": settings.registry, "timeout": 10}
    if settings.registry_user:
        config["basic.auth.user.info"] = f"{settings.registry_user}:{settings.registry_password}"
    if settings.registry_ca:
        config["ssl.ca.location"] = settings.registry_ca
    try:
        deserialize = AvroDeserializer(SchemaRegistryClient(config))
    except (ValueError, OSError):  # Its message would quote a password that is in the URL.
        raise DejavoxError(
            "registry must be an http:// or https:// URL, and registry_ca a PEM file."
        ) from None

    def parse(data: bytes) -> Any:
        if len(data) <= 5 or data[0] != 0:
            raise Rejected("record does not begin with a schema registry's prefix")
        try:
            return deserialize(data, None)
        except SchemaRegistryError as error:
            status = error.http_status_code
            if status == HTTPStatus.NOT_FOUND:
                raise Rejected("record names a schema that the registry does not have") from None
            if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise DejavoxError(
                    "The schema registry refused registry_user and registry_password."
                ) from None
            raise RegistryAway(f"The schema registry answered with status {status}.") from None
        except HTTPError as error:
            raise RegistryAway(f"Cannot reach the schema registry: {error}.") from None
        except Exception as error:  # The decoder raises whatever the bytes lead it to.
            raise Rejected(f"record is not valid Avro ({type(error).__name__})") from None

    return parse
