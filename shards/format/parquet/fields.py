"""Which columns fill a sample's fields, and making samples of rows, as `convert` would.

Only the schema is looked at, so a column counts as images, sounds or videos if Hugging Face says
so, or else by its name.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa
from pyarrow import types

from shards.checks import nearest
from shards.errors import OptionError, SourceError
from shards.format import features, media, rows
from shards.format.blocks import Sample
from shards.format.columnar import Layout
from shards.format.features import is_file

# For each column that is read, the one member of its files that is needed, or None for all.
Projection = Mapping[str, str | None]


def assign(schema: pa.Schema, given: Mapping[str, str] | None) -> dict[str, str]:
    """Choose the column for each field but `json`: as `given`, or else by its type and name."""
    if not isinstance(given, Mapping | None):
        raise OptionError(f'field takes a dict such as {{"image": "photo"}}; got {given!r:.80}.')
    found, described = dict(given or {}), features.features_of(schema)
    for field, column in found.items():
        _check(field, column, schema)

    def assume(field: str, fitting: list[str]) -> None:
        free = [name for name in fitting if name not in found.values()]
        if free and field not in found:
            usual = (name for name in free if name.lower() in (field, *features.USUAL_NAMES))
            found[field] = next(usual, free[0])

    for medium in media.MEDIA:
        of_medium = [f for f in schema if _medium_of(f, described.get(f.name, {})) is medium]
        if not medium.main_field(name for name in found if "." not in name):
            assume(medium.name, [f.name for f in of_medium if not rows.is_list(f.type)])
        assume(medium.plural, [f.name for f in of_medium if rows.is_list(f.type)])
    if found.keys() & {media.AUDIO.name, media.VIDEO.name}:
        transcript = features.text_column([f.name for f in schema if rows.is_text(f.type)])
        assume("txt", [transcript] if transcript else [])
    numbers = (f.name for f in schema if types.is_integer(rows.plain_type(f.type)))
    assume("cls", [name for name in numbers if described.get(name, {}).get("names")])
    return dict(sorted(found.items()))


def _medium_of(column: pa.Field, feature: Mapping[str, Any]) -> media.Medium | None:
    name = column.name.lower()
    if is_file(_element(column.type)):
        inner = feature.get("feature", feature)
        if isinstance(inner, dict) and "_type" in inner:
            return media.BY_NAME.get(str(inner["_type"]).lower())
        name = name.removesuffix("s")
    elif not rows.is_bytes(column.type):
        return None
    return media.IMAGE if features.IMAGE_NAME.fullmatch(name) else media.BY_NAME.get(name)


def _element(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if rows.is_list(kind) else kind


def _check(field: Any, column: Any, schema: pa.Schema) -> None:
    if not isinstance(field, str) or field in ("", "json") or field.startswith(("__", ".")):
        raise OptionError(f"{field!r} cannot name a field. Choose another name.")
    if column not in schema.names:
        raise OptionError(
            f"The table has no column {column!r} for the field {field!r}. "
            + nearest(str(column), schema.names)
        )
    kind = rows.plain_type(schema.field(column).type)
    if field == "cls":
        fits, takes = types.is_integer(kind), "whole numbers"
    elif field in media.BY_PLURAL:
        fits, takes = rows.is_list(kind) and is_file(kind.value_type), "lists of files"
    elif media.of_field(field):
        fits, takes = rows.is_bytes(kind) or is_file(kind), "the bytes of files"
    else:
        fits, takes = rows.is_bytes(kind) or is_file(kind) or rows.is_text(kind), "text or bytes"
    if not fits:
        raise OptionError(
            f"The field {field!r} takes {takes}, but column {column!r} holds {kind}. "
            "Name another column, or convert the files."
        )


@dataclass(frozen=True)
class SampleMaker:
    """Makes samples that have only the `wanted` fields."""

    layout: Layout
    columns: tuple[tuple[str, str], ...]  # Each field but `json`, with its column.
    wanted: tuple[str, ...]

    @classmethod
    def of(
        cls, layout: Layout, columns: Mapping[str, str], wanted: Collection[str]
    ) -> "SampleMaker":
        fields = tuple(field for field in sorted([*columns, "json"]) if field in wanted)
        return cls(layout, tuple(columns.items()), fields)

    @property
    def projection(self) -> Projection:
        """What must be read for these samples."""
        found: dict[str, str | None] = {self.layout.stored.key: None}
        for column in self._json_columns() if "json" in self.wanted else ():
            found[column] = "path" if column in self._file_columns() else None
        for field, column in self.columns:
            if field in self.wanted:
                alone = column in self._file_columns() and found.get(column, "bytes") == "bytes"
                found[column] = "bytes" if alone else None
        return found

    @property
    def has_files(self) -> bool:
        """Whether the samples have values that are large, and so worth freeing one by one."""
        binary = self._file_columns() | self._binary_columns()
        return any(field in self.wanted and column in binary for field, column in self.columns)

    def samples(self, table: pa.Table) -> list[Sample]:
        """Make the samples of some rows that have the projection's columns."""
        found: list[Sample] = [{"__key__": key} for key in self.layout.keys(table).to_pylist()]
        columns = dict(self.columns)
        for field in self.wanted:
            values = (
                self._encode_json(table)
                if field == "json"
                else _field_values(table, columns[field])
            )
            for sample, value in zip(found, values, strict=True):
                if value is not None:
                    sample[field] = value
        return found

    def _file_columns(self) -> set[str]:
        kinds = self.layout.block_schema
        return {column for _, column in self.columns if is_file(_element(kinds.field(column).type))}

    def _binary_columns(self) -> set[str]:
        kinds = self.layout.block_schema
        return {column for _, column in self.columns if rows.is_bytes(kinds.field(column).type)}

    def _json_columns(self) -> list[str]:
        left_out = self._binary_columns()
        return [name for name in self.layout.schema.names if name not in left_out]

    def _encode_json(self, table: pa.Table) -> list[bytes]:
        """Encode each row without the bytes that fill other fields."""
        if not (names := self._json_columns()):
            return [b"{}"] * len(table)
        selected, files = table.select(names), self._file_columns()
        selected = selected.cast(
            pa.schema(_without_bytes(f) if f.name in files else f for f in selected.schema)
        )
        batches = selected.combine_chunks().to_batches()
        return [msgspec.json.encode(row) for batch in batches for row in rows.spell(batch)]


def with_numbered_files(sample: Sample) -> Sample:
    """Give a sample a field for each file of its lists, as a converted one has."""
    found = {field: value for field, value in sample.items() if not isinstance(value, list)}
    for plural in sorted(sample.keys() - found.keys()):
        name = media.BY_PLURAL[plural].name
        found |= {f"{plural}.{number}.{name}": file for number, file in enumerate(sample[plural])}
    return found


def _without_bytes(column: pa.Field) -> pa.Field:
    paths = pa.struct([_element(column.type).field("path")])
    return column.with_type(pa.large_list(paths) if rows.is_list(column.type) else paths)


def _field_values(table: pa.Table, column: str) -> list[Any]:
    kind, cells = table[column].type, table[column].to_pylist()
    if rows.is_list(kind):
        return [[_bytes_of(file, column) for file in files or ()] for files in cells]
    if types.is_struct(kind):
        return [None if file is None else _bytes_of(file, column) for file in cells]
    if rows.is_bytes(kind):
        return cells
    return [None if cell is None else str(cell).encode() for cell in cells]


def _bytes_of(file: dict[str, Any] | None, column: str) -> bytes:
    if file is None or file["bytes"] is None:
        raise SourceError(
            f"column {column!r} names a file whose bytes it does not hold. Convert the table, "
            "which reads the files that it names"
        )
    return file["bytes"]
