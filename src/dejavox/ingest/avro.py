"""Avro records behind a schema registry. Needs the `avro` extra."""

from collections.abc import Callable
from typing import Any

from dejavox.errors import DejavoxError, Rejected, needs_extra
from dejavox.settings import Settings

with needs_extra("avro"):
    from confluent_kafka.schema_registry.avro import AvroDeserializer

    from dejavox.ingest.registry import Registry, framed


def avro_parser(settings: Settings) -> Callable[[bytes, bytes], Any]:
    """The parser takes a record's value, and the header that may hold its schema's id."""
    deserialize = AvroDeserializer(Registry(settings))

    def parse(value: bytes, header: bytes) -> Any:
        try:
            return deserialize(framed(value, header), None)
        except (DejavoxError, Rejected):
            raise
        except Exception as error:  # The decoder raises whatever the bytes lead it to.
            raise Rejected(f"record is not valid Avro ({type(error).__name__})") from None

    return parse
