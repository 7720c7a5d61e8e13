"""Decodes Protobuf, with a schema registry or a descriptor file. Needs the `protobuf` extra."""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from dejavox.errors import DejavoxError, Rejected, needs_extra
from dejavox.settings import Settings

with needs_extra("protobuf"):
    from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
    from confluent_kafka.schema_registry.serde import SchemaId
    from google.protobuf import (
        descriptor_pb2,
        descriptor_pool,
        empty_pb2,
        json_format,
        message_factory,
    )
    from google.protobuf.message import DecodeError, Message

    from dejavox.ingest.registry import Registry, framed

# Items of lists and maps past this many are left out. Millions would take minutes to convert.
_MOST_ITEMS = 10_000
_WRAPPERS_FILE, _STRUCT_FILE = "google/protobuf/wrappers.proto", "google/protobuf/struct.proto"


def protobuf_parser(settings: Settings) -> Callable[[bytes, bytes], dict[str, Any]]:
    """Build a parser of Protobuf records.

    The parser takes a record's value, and the header that may hold its schema's id.
    """
    read = _by_descriptor(settings) if settings.descriptor else _by_registry(settings)

    def parse(value: bytes, header: bytes) -> dict[str, Any]:
        try:
            return _fields(read(value, header), iter(range(_MOST_ITEMS)))
        except (DejavoxError, Rejected):
            raise
        except Exception as error:  # Malformed bytes can make the decoder raise anything.
            raise Rejected(f"record is not valid Protobuf ({type(error).__name__})") from None

    return parse


def _by_descriptor(settings: Settings) -> Callable[[bytes, bytes], Message]:
    path = Path(settings.descriptor or "")
    try:
        files = descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes()).file
        pool = descriptor_pool.DescriptorPool()
        for file in files:
            pool.Add(file)
    except OSError as error:
        raise DejavoxError(f"Cannot read the descriptor {path}: {error.strerror}.") from None
    except (DecodeError, TypeError, KeyError):
        raise DejavoxError(
            f"{path} is not a whole descriptor set. Make one with "
            f"`protoc --include_imports -o {path.name} YOUR.proto`."
        ) from None
    outer = (pool.FindFileByName(file.name).message_types_by_name.values() for file in files)
    kinds = dict(_messages(itertools.chain.from_iterable(outer)))
    own = [name for name in kinds if not name.startswith("google.protobuf.")]
    name = (settings.message or "").lstrip(".") or (own[0] if len(own) == 1 else "")
    if name not in kinds:
        raise DejavoxError(f"Set message to one of those in {path}: {', '.join(own[:20])}.")

    kind = message_factory.GetMessageClass(kinds[name])

    def read(value: bytes, header: bytes) -> Message:
        # No message begins with either of these bytes, so they can only be a registry's prefix.
        is_framed = not header and value[:1] in (b"\0", b"\1")
        return kind.FromString(_unframe(value)[1] if is_framed else value)

    return read


def _messages(outer: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the full name and descriptor of each message type, including nested ones."""
    for message in outer:
        if not message.GetOptions().map_entry:
            yield message.full_name, message
            yield from _messages(message.nested_types)


def _by_registry(settings: Settings) -> Callable[[bytes, bytes], Message]:
    """Build a message reader that gets its schemas from the registry.

    The library's deserialiser reads only one given message type, so just its schema cache is used.
    """
    schemas = ProtobufDeserializer(empty_pb2.Empty, None, Registry(settings))
    kinds: dict[tuple[object, ...], type[Message]] = {}

    def read(value: bytes, header: bytes) -> Message:
        schema_id, payload = _unframe(framed(value, header))
        indexes = schema_id.message_indexes or []
        if (key := (schema_id.id, schema_id.guid, *indexes)) not in kinds:
            schema = schemas._get_writer_schema(schema_id, None, fmt="serialized")
            if "message " in (schema.schema_str or ""):
                raise Rejected("the registry gives only a schema's text, so set descriptor")
            file, pool = schemas._get_parsed_schema(schema)
            described = schemas._get_message_desc(pool, pool.FindFileByName(file.name), indexes)
            kinds[key] = message_factory.GetMessageClass(described)
        return kinds[key].FromString(payload)

    return read


def _unframe(data: bytes) -> tuple[SchemaId, bytes]:
    schema_id = SchemaId("PROTOBUF")
    return schema_id, schema_id.from_bytes(io.BytesIO(data)).read()


def _fields(message: Any, allowance: Iterator[int]) -> dict[str, Any]:
    """Convert a message to a dict. Unlike the library's conversion, this leaves audio as bytes.

    Protobuf omits a field that has its default value. False is a decision, and an enum's first
    value may be one, so those are filled in. A time or a score of zero is more likely to be absent.
    """
    sent = dict(message.ListFields())
    for field in message.DESCRIPTOR.fields:
        is_a_choice = field.type in (field.TYPE_BOOL, field.TYPE_ENUM)
        if is_a_choice and not (field.has_presence or field.is_repeated):
            sent.setdefault(field, field.default_value)
    fields = {}
    for field, value in sent.items():
        if field.message_type and field.message_type.GetOptions().map_entry:
            kind = field.message_type.fields_by_name["value"]
            keys = (key for key, _ in zip(value, allowance, strict=False))
            value = {str(key): _value(kind, value[key], allowance) for key in keys}
        elif field.is_repeated:
            value = [
                _value(field, item, allowance) for item, _ in zip(value, allowance, strict=False)
            ]
        else:
            value = _value(field, value, allowance)
        fields[field.name] = value
    return fields


def _value(field: Any, value: Any, allowance: Iterator[int]) -> Any:
    if field.enum_type and (known := field.enum_type.values_by_number.get(value)):
        return known.name
    if not field.message_type:
        return value
    if field.message_type.full_name == "google.protobuf.Timestamp":
        return value.seconds + value.nanos / 1e9
    if field.message_type.file.name == _WRAPPERS_FILE:
        return value.value
    if field.message_type.file.name == _STRUCT_FILE:
        return json_format.MessageToDict(value)
    return _fields(value, allowance)
