"""What `Editor.update` makes of one sample."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from shards.errors import SampleError
from shards.format import codecs, media
from shards.format.blocks import Sample
from shards.writer import media_fields
from shards.writer.encoding import Encoder


def updated(old: Sample, given: Mapping[str, Any], computed: Collection[str]) -> Sample:
    """A stored sample with some fields set, as bytes, or removed where their value is None."""
    new, key = dict(old), old["__key__"]
    for name, value in _by_stored_names(old, given).items():
        if name == "__key__" and value == key:
            continue
        if not isinstance(name, str) or name.startswith("__"):
            raise SampleError(f"{name!r} is no field, and a key cannot be changed")
        if value is None:
            new.pop(name, None)
        else:
            new[name] = codecs.encode(name, value)
    if not new.keys() - {"__key__", *computed}:
        raise SampleError("it would have no field of its own left. Delete it instead")
    return new


def derived_columns(old: Sample, new: Sample, computed: Collection[str]) -> dict[str, pa.Array]:
    """Check a sample as the Writer would, and give the index values that follow from its change."""
    Encoder().encode(new, None)
    before, after = ({n: v for n, v in each.items() if n not in computed} for each in (old, new))
    encoded, types = Encoder().encode(after, None), {}
    values = {"cls": encoded.cls, **(encoded.columns or {})}
    if before.get("cls") != after.get("cls"):
        types["cls"] = pa.int64()
    for medium in media.MEDIA:
        if _indexed_files(medium, before) != _indexed_files(medium, after):
            types |= medium.columns
        if (count := len(medium.list_fields(after))) != len(medium.list_fields(before)):
            types[medium.count_column], values[medium.count_column] = pa.int64(), count
    return {name: pa.array([values.get(name)], kind) for name, kind in types.items()}


def _indexed_files(medium: media.Medium, sample: Sample) -> list[bytes]:
    return [sample[field] for field in media_fields.indexed_fields(tuple(sample)).get(medium, ())]


def _by_stored_names(old: Sample, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """A medium's name stands for its main file, whose field is named after its format."""
    named, stored = dict(given), dict[str, Any]()
    for medium in media.MEDIA:
        listed = medium.list_fields(old)
        if isinstance(files := named.get(medium.plural, ()), list) or (files is None and listed):
            stored |= dict.fromkeys(listed)
            stored |= media_fields.as_stored({medium.plural: named.pop(medium.plural) or []}).sample
        main = medium.main_field(old)
        if medium.name not in named or main is None or main == medium.name:
            continue
        value = stored[main] = named.pop(medium.name)
        if isinstance(value, bytes | bytearray | memoryview):
            extension = medium.check(bytes(value)).extension
            if extension != _format_of(medium, old[main]):
                stem, dot, _ = main.rpartition(".")
                stored |= {main: None, stem + dot + extension: value}
    return stored | named


def _format_of(medium: media.Medium, data: bytes) -> str | None:
    with suppress(SampleError):  # A broken file can be replaced too.
        return str(medium.read_header(data).extension)
    return None
