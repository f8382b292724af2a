"""From rows to samples, in a worker."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from shards.errors import SampleError, SourceError
from shards.format import images, rows

from ....jobs.tasks import Problem, Record
from ...base import picture
from . import indexing, labels
from .items import Piece, unpacked
from .linked import Linked
from .roles import Filled, Roles


@dataclass(frozen=True)
class Maker:
    roles: Roles
    linked: Linked

    def __call__(self, piece: Piece | Problem) -> Iterator[Record | Problem]:
        if isinstance(piece, Problem):
            yield piece
            return
        batch = unpacked(piece.data)
        index = {n: indexing.values(batch[e.column], e) for n, e in self.roles.index.items()}
        for at, row in enumerate(rows.spell(self._kept(batch))):
            try:
                sample = {"__key__": self.roles.key_of(row, piece.first + at)}
                for field, filled in self.roles.fields.items():
                    value = self._field(filled, row, batch, at, piece.file)
                    if field == images.MAIN:
                        value = _picture(value, filled.column)
                    if value is not None:
                        sample[field] = value
            except (SampleError, SourceError) as error:
                url = self.linked.where(piece.file)
                yield Problem(f"{url}, {piece.unit} {piece.places[at]}", str(error))
            else:
                stored = {**sample, "json": msgspec.json.encode(self._stored(row, batch, at))}
                yield stored, {name: values[at] for name, values in index.items()}

    def _kept(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The columns for `json`, with nulls in place of the bytes that fill other fields."""
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        for column, holding in self.roles.fields.values():
            array = batch[column]
            if holding == "bytes" and column != self.roles.key:
                arrays[column] = pa.nulls(len(array))
            elif holding == "file":
                members = {"bytes": pa.nulls(len(array)), "path": array.field("path")}
                arrays[column] = pa.StructArray.from_arrays(
                    list(members.values()), list(members), mask=array.is_null()
                )
        return self.roles.marked(arrays)

    def _stored(self, row: dict[str, Any], batch: pa.RecordBatch, at: int) -> dict[str, Any]:
        """The row without the members whose bytes are in a field. A null stays."""
        for column, holding in self.roles.fields.values():
            if holding == "bytes" and batch[column][at].is_valid:
                row.pop(column, None)
            elif holding == "file" and row[column] and batch[column][at]["bytes"].is_valid:
                row[column].pop("bytes", None)
        return row

    def _field(
        self, filled: Filled, row: dict[str, Any], batch: pa.RecordBatch, at: int, table: str
    ) -> Any:
        """What a field holds in one row, or None if the sample goes without it."""
        column, holding = filled
        value = row[column]
        if holding == "bytes":
            return batch[column][at].as_py()
        if value is None:
            return None
        match holding:
            case "label":
                return labels.number(value, self.roles.class_numbers)
            case "file":
                data = batch[column][at]["bytes"].as_py()
                path = value["path"]
                return self.linked.read(table, path) if data is None and path else data
            case "path":
                return self.linked.read(table, _text(value)) if value != "" else None
            case "json":
                return msgspec.json.encode(value)
            case "array":
                return _array(batch[column][at : at + 1], column)
        return _text(value).encode()


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _picture(data: bytes | None, column: str) -> Any:
    if data is None:
        raise SampleError(f"it has no image in column {column!r}")
    return picture(data)


def _array(array: pa.Array, column: str) -> np.ndarray:
    """One value of nested lists, with the type of its numbers."""
    shape = []
    while rows.is_list(array.type):
        lengths = set(array.value_lengths().to_pylist())
        array = array.flatten()
        if len(lengths) > 1 or None in lengths or array.null_count:
            raise SampleError(f"column {column!r} is ragged or has nulls, which an array cannot")
        shape.append(max(lengths, default=0))
    return np.asarray(array.to_numpy(zero_copy_only=False)).reshape(shape)
