"""The protocol buffer `tf.Example`: named lists of bytes, floats or integers."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from google.protobuf import message_factory, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from shards.errors import SourceError
from shards.storage import Storage

from ...jobs.tasks import Problem
from . import tfrecord_file

BYTES, FLOATS, INTEGERS = "bytes", "floats", "integers"

# The messages with TensorFlow's field numbers. A map is stored as a list of its entries.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type {
  name: "Features" field { name: "feature" number: 1 type_name: "Entry" label: LABEL_REPEATED }
}
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type_name: "Feature" }
}
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 type_name: "Bytes" oneof_index: 0 }
  field { name: "floats" number: 2 type_name: "Floats" oneof_index: 0 }
  field { name: "integers" number: 3 type_name: "Integers" oneof_index: 0 }
}
message_type {
  name: "Bytes" field { name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED }
}
message_type {
  name: "Floats" field { name: "value" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED }
}
message_type {
  name: "Integers" field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED }
}
"""


class Feature(NamedTuple):
    kind: str | None  # None if the writer set no list at all.
    values: list[Any]


Example = dict[str, Feature]


class Parsed(NamedTuple):
    number: int  # In its file, from 1.
    size: int
    example: Example


def examples(storage: Storage, name: str) -> Iterator[Parsed | Problem]:
    """Yield the examples in a file, with a Problem in place of each bad record."""
    for record in tfrecord_file.records(storage, name):
        if isinstance(record, Problem):
            yield record
            continue
        number, payload = record
        try:
            yield Parsed(number, len(payload), parse(payload))
        except SourceError as error:
            yield Problem(f"{storage.url(name)}, record {number}", str(error))


def parse(payload: bytes) -> Example:
    """Parse a record's features. A field that `tf.Example` lacks is an error."""
    try:
        message = _example_class().FromString(payload)
    except DecodeError:
        raise SourceError("it is not a tf.Example") from None
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        raise SourceError(
            "it is not a tf.Example: it has other fields, as a tf.SequenceExample does"
        )
    example = {}
    for entry in message.features.feature:
        kind = entry.value.WhichOneof("kind")
        example[entry.key] = Feature(kind, list(getattr(entry.value, kind).value) if kind else [])
    return example


@cache
def _example_class() -> Any:
    schema = text_format.Parse(_SCHEMA, FileDescriptorProto())
    return message_factory.GetMessages([schema], DescriptorPool())["Example"]
