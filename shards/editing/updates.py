"""Applying `Editor.update` to one sample's fields, and to the columns that follow from them."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from shards.errors import SampleError
from shards.format import bands, codecs, media, pixel_inputs, tokens
from shards.format.blocks import Sample
from shards.format.recordings.excerpt import Excerpt
from shards.writer.output import media_fields
from shards.writer.output.encoding import Encoder


def apply_fields(old: Sample, given: Mapping[str, Any], computed: Collection[str]) -> Sample:
    """Return a stored sample with some fields encoded and set, or removed where given as None."""
    new, key = dict(old), old["__key__"]
    for name, value in _resolve_aliases(old, given).items():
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
    """Check a sample as the Writer would, and return the index values that change with it."""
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


def recount_columns(
    old: Sample, new: Sample, stored: Callable[[str], Any], columns: Collection[str]
) -> dict[str, pa.Array]:
    """Recompute the columns that converters derive from a field, such as `num_objects`.

    `stored` gives a column's present value. If that is not the old count, the column is the user's
    own and is left alone.
    """
    found = {}
    for name, (fields, count) in _COUNTED.items():
        if name in columns and any(old.get(field) != new.get(field) for field in fields):
            with suppress(*_UNCOUNTABLE):
                was_counted = fields[0] in old or tokens.has_pairs(old)
                if stored(name) == (count(old) if was_counted else None):
                    found[name] = pa.nulls(1)
                    found[name] = pa.array([count(new)])
    for field, mask in zip(_side_fields(tokens.FIELD), _side_fields(tokens.MASK), strict=True):
        with suppress(*_UNCOUNTABLE):
            sizes = [len(codecs.decode(name, new[name])) for name in (field, mask)]
            if sizes[0] != sizes[1]:
                raise SampleError(
                    f"it would have {sizes[0]} tokens, but {sizes[1]} values in {mask}: give both"
                )
    return found


def check_image_tokens(old: Sample, new: Sample, metadata: Mapping[str, Any]) -> None:
    """Refuse other images for a chat that keeps the tokens which were counted for its own."""
    keeps_tokens = old.get(tokens.FIELD) == new.get(tokens.FIELD)
    if not (keeps_tokens and pixel_inputs.described_in(metadata)):
        return
    if _image_sizes(old) != _image_sizes(new):
        raise SampleError(
            "its tokens were counted for its images, so new ones must be as many and of the same "
            "sizes. Delete it, and convert it again with --mode append"
        )


def _image_sizes(sample: Sample) -> list[tuple[int, int]]:
    headers = (media.IMAGE.read_header(sample[name]) for name in media.IMAGE.list_fields(sample))
    return [(header.width, header.height) for header in headers]


def _grid_shape(sample: Sample) -> tuple[int, int] | None:
    layout = codecs.decode("json", sample["json"])["layout"]
    return (len(layout), len(layout[0])) if layout else None


def _has_bands(sample: Sample) -> bool:
    header = media.IMAGE.read_header(sample[media.IMAGE.main_field(sample) or ""])
    table = codecs.decode("json", sample["json"])
    return bool(table["layout"]) and bands.of_table(table, header.width, header.height) is not None


def _side_fields(field: str) -> tuple[str, ...]:
    """Return a document's field, and the same field of each side of a pair."""
    return field, *(side + field for side in tokens.SIDES)


def _decode_sides(sample: Sample, field: str) -> list[Any]:
    return [codecs.decode(name, sample[name]) for name in _side_fields(field) if name in sample]


_UNCOUNTABLE = (LookupError, TypeError, ValueError)
# For each derived column, the fields that it depends on, and how to compute it from a sample.
_COUNTED: dict[str, tuple[tuple[str, ...], Callable[[Sample], Any]]] = {
    tokens.COLUMN: (
        _side_fields(tokens.FIELD),
        lambda s: max(map(len, _decode_sides(s, tokens.FIELD))),
    ),
    tokens.FIRST_LABEL: (
        _side_fields(tokens.MASK),
        lambda s: min(map(tokens.first_label, _decode_sides(s, tokens.MASK))),
    ),
    "num_objects": (("json",), lambda s: len(codecs.decode("json", s["json"])["annotations"])),
    "rows": (("json",), lambda s: (grid := _grid_shape(s)) and grid[0]),
    "cols": (("json",), lambda s: (grid := _grid_shape(s)) and grid[1]),
    "cells": (("json",), lambda s: (grid := _grid_shape(s)) and grid[0] * grid[1]),
    bands.COLUMN: (("json", *media.IMAGE.extensions), _has_bands),
}


def _indexed_files(medium: media.Medium, sample: Sample) -> list[bytes]:
    return [sample[field] for field in media_fields.indexed_fields(tuple(sample)).get(medium, ())]


def _resolve_aliases(old: Sample, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Replace names such as "image" with the stored fields, which are named after formats."""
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


def _format_of(medium: media.Medium, data: bytes | Excerpt) -> str | None:
    with suppress(SampleError):  # A broken file can be replaced too.
        header = data.header() if isinstance(data, Excerpt) else medium.read_header(data)
        return str(header.extension)
    return None
