"""What `Editor.update` makes of one sample."""

from collections.abc import Collection, Mapping
from typing import Any

from shards.errors import SampleError
from shards.format import codecs, images
from shards.format.blocks import Sample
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


def derived_columns(old: Sample, new: Sample, computed: Collection[str]) -> dict[str, Any]:
    """Check a sample as the Writer would, and give the index values that follow from its change."""
    Encoder().encode(new, None)
    before, after = ({n: v for n, v in each.items() if n not in computed} for each in (old, new))
    encoded, columns = Encoder().encode(after, None), {}
    if before.get("cls") != after.get("cls"):
        columns["cls"] = encoded.cls
    if before.get(images.main_field(before) or "") != after.get(images.main_field(after) or ""):
        columns |= {name: (encoded.columns or {}).get(name) for name in ("width", "height")}
    return columns


def _by_stored_names(old: Sample, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """ "image" stands for the main image, whose field is named after the format that it has."""
    main = images.main_field(old)
    if images.MAIN not in given or main in (None, images.MAIN):
        return given
    named = dict(given)
    value = named.pop(images.MAIN)
    if isinstance(value, bytes | bytearray | memoryview):
        extension = images.check(bytes(value)).extension
        if extension != images.read_header(old[main]).extension:
            stem, dot, _ = main.rpartition(".")
            return {main: None, stem + dot + extension: value} | named
    return {main: value} | named
