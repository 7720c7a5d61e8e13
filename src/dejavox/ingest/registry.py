"""Avro records behind a schema registry. Needs the `avro` extra."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from dejavox.errors import DejavoxError, Rejected, needs_extra
from dejavox.settings import Settings

with needs_extra("avro"):
    from confluent_kafka.schema_registry import RegisteredSchema, Schema, SchemaRegistryClient
    from confluent_kafka.schema_registry.avro import AvroDeserializer
    from confluent_kafka.schema_registry.error import SchemaRegistryError
    from httpx2 import HTTPError

# A registry's own codes for a subject, a version and a schema that it does not have.
_MISSING = (40401, 40402, 40403)


class RegistryAway(DejavoxError):
    """Says nothing about the record, which must not be lost."""

    retriable = True


class _Registry(SchemaRegistryClient):
    """Sorts the failures of the two requests that a deserialiser makes by whose fault they are."""

    def get_schema(self, *arguments: Any, **options: Any) -> Schema:
        with self._sorting_failures():
            return _checked(super().get_schema(*arguments, **options))

    def get_version(self, *arguments: Any, **options: Any) -> RegisteredSchema:
        with self._sorting_failures():
            version = super().get_version(*arguments, **options)
            _checked(version.schema)
            return version

    @contextmanager
    def _sorting_failures(self) -> Iterator[None]:
        try:
            yield
        except SchemaRegistryError as error:
            status = error.http_status_code
            if error.error_code in _MISSING:
                raise Rejected("record names a schema that the registry does not have") from None
            if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise DejavoxError(
                    "The schema registry refused registry_user and registry_password."
                ) from None
            raise RegistryAway(f"The schema registry answered with status {status}.") from None
        except HTTPError as error:
            raise RegistryAway(f"Cannot reach the schema registry: {error}.") from None
        except Exception:  # A maintenance page leads the client to any kind of error.
            self.clear_caches()  # type: ignore[no-untyped-call]
            raise RegistryAway("The schema registry's answer was not a schema.") from None


def avro_parser(settings: Settings) -> Callable[[bytes], Any]:
    config = {"url": settings.registry, "timeout": 10}
    if settings.registry_user:
        config["basic.auth.user.info"] = f"{settings.registry_user}:{settings.registry_password}"
    if settings.registry_ca:
        config["ssl.ca.location"] = settings.registry_ca
    try:
        deserialize = AvroDeserializer(_Registry(config))
    except (ValueError, OSError):  # Its message would quote a password that is in the URL.
        raise DejavoxError(
            "registry must be an http:// or https:// URL, and registry_ca a PEM file."
        ) from None

    def parse(data: bytes) -> Any:
        # An id has 31 bits. A registry answers a larger one as a proxy would in an outage.
        if len(data) <= 5 or data[0] != 0 or data[1] >= 0x80:
            raise Rejected("record does not begin with a schema registry's prefix")
        try:
            return deserialize(data, None)
        except (DejavoxError, Rejected):
            raise
        except Exception as error:  # The decoder raises whatever the bytes lead it to.
            raise Rejected(f"record is not valid Avro ({type(error).__name__})") from None

    return parse


def _checked(schema: Schema) -> Schema:
    if not isinstance(schema.schema_str, str):
        raise ValueError("the answer has no schema")
    return schema
