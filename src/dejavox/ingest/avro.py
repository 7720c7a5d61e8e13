"""Decodes Avro records, with schemas from a schema registry. Needs the `avro` extra."""

from collections.abc import Callable
from typing import Any

from dejavox.errors import DejavoxError, Rejected, needs_extra
from dejavox.settings import Settings

with needs_extra("avro"):
    from confluent_kafka.schema_registry.avro import AvroDeserializer

    from dejavox.ingest.registry import Registry, framed


def avro_parser(settings: Settings) -> Callable[[bytes, bytes], Any]:
    """Build a parser of Avro records.

    The parser takes a record's value, and the header that may hold its schema's id.
    """
    deserialize = AvroDeserializer(Registry(settings))

    def parse(value: bytes, header: bytes) -> Any:
        try:
            return deserialize(framed(value, header), None)
        except (DejavoxError, Rejected):
            raise
        except Exception as error:  # Malformed bytes can make the decoder raise anything.
            raise Rejected(f"record is not valid Avro ({type(error).__name__})") from None

    return parse
