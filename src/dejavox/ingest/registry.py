"""The client of a schema registry. Needs the `avro` or the `protobuf` extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from confluent_kafka.schema_registry import RegisteredSchema, Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.error import SchemaRegistryError
from httpx2 import HTTPError

from dejavox import tls
from dejavox.errors import DejavoxError, Outage, Rejected
from dejavox.settings import Settings

# A registry's own codes for a subject, a version and a schema that it does not have.
_MISSING = (40401, 40402, 40403)


class Registry(SchemaRegistryClient):
    """A registry client that classifies failures: a bad record, bad settings or an outage."""

    def __init__(self, settings: Settings) -> None:
        config = {"url": settings.registry, "timeout": 10}
        if settings.registry_user:
            user_info = f"{settings.registry_user}:{settings.registry_password}"
            config["basic.auth.user.info"] = user_info
        if settings.registry_ca:
            config["ssl.ca.location"] = settings.registry_ca
        try:
            super().__init__(config)
        except (ValueError, OSError):  # Its message would quote a password that is in the URL.
            raise DejavoxError(
                "registry must be an http:// or https:// URL, and registry_ca a PEM file."
            ) from None
        tls.accept_private_authorities(self._rest_client.verify)
        self._envelope = settings.envelope

    def get_schema(self, *arguments: Any, **options: Any) -> Schema:
        with self._sorting_failures():
            schema = _checked(super().get_schema(*arguments, **options))
        return self._of_the_envelope(schema)

    def get_schema_by_guid(self, *arguments: Any, **options: Any) -> Schema:
        with self._sorting_failures():
            schema = _checked(super().get_schema_by_guid(*arguments, **options))
        return self._of_the_envelope(schema)

    def get_version(self, *arguments: Any, **options: Any) -> RegisteredSchema:
        with self._sorting_failures():
            version = super().get_version(*arguments, **options)
            _checked(version.schema)
            return version

    def _of_the_envelope(self, schema: Schema) -> Schema:
        kind = {"PROTOBUF": "protobuf", "JSON": "json"}.get(schema.schema_type or "", "avro")
        if kind != self._envelope:
            raise Rejected(
                f"record is unexpected: its schema is {kind}, and the envelope is {self._envelope}"
            )
        return schema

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
            raise Outage(f"The schema registry answered with status {status}.") from None
        except HTTPError as error:
            raise Outage(f"Cannot reach the schema registry: {error}.") from None
        except Exception:  # A maintenance page can make the client raise anything.
            self.clear_caches()  # type: ignore[no-untyped-call]
            raise Outage("The schema registry's answer was not a schema.") from None


def framed(value: bytes, header: bytes) -> bytes:
    """Return the value prefixed with its schema id, which may have come in the header."""
    data = header + value
    # An id has 31 bits. The registry's response to a larger one would look like an outage.
    has_id = len(data) > 5 and data[0] == 0 and data[1] < 0x80
    if not (has_id or (len(data) > 17 and data[0] == 1)):
        raise Rejected("record does not begin with a schema registry's prefix")
    return data


def _checked(schema: Schema) -> Schema:
    if not isinstance(schema.schema_str, str):
        raise ValueError("the answer has no schema")
    return schema
