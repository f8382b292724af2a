"""From rows to samples, in a worker."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shards.errors import SampleError, SourceError
from shards.format import images, media, rows

from ..jobs.tasks import Problem, Record
from ..output.media_fields import Picture, Recording, checked
from . import indexing, labels
from .items import Piece, batch_from_ipc
from .linked import Linked
from .media_columns import paths_in
from .roles import FieldSource, Roles
from .row_parts import RowParts

# A row with one of these columns need not have a sound or a video.
CHATS = {"messages", "conversations"}


class RecordingRows(NamedTuple):
    """All the rows of some recordings."""

    pieces: list[Piece]
    shared: Sequence[str]  # The URLs of those that several rows name.


@dataclass(frozen=True)
class Maker:
    roles: Roles
    linked: Linked

    def __call__(self, value: Piece | RecordingRows | Problem) -> Iterator[Record | Problem]:
        if isinstance(value, Problem):
            yield value
            return
        pieces, shared = value if isinstance(value, RecordingRows) else ([value], ())
        parts = self.roles.times and RowParts(self.roles.times, shared)
        for piece in pieces:
            yield from self._samples(piece, parts)

    def _samples(self, piece: Piece, parts: RowParts | None) -> Iterator[Record | Problem]:
        timed = self.roles.recording_fields
        batch, assumed = batch_from_ipc(piece.data), self.roles.assumed
        index = {n: indexing.values(batch[e.column], e) for n, e in self.roles.index.items()}
        for at, row in enumerate(rows.spell(self._json_columns(batch))):
            try:
                sample = {"__key__": self.roles.key_of(row, piece.first + at)}
                columns = {name: values[at] for name, values in index.items()}
                for field, filled in self.roles.fields.items():
                    if parts and field in timed and batch[filled.column][at].as_py():
                        sample[field], more = self._segment_field(
                            parts, field, row, batch, at, piece.file
                        )
                        columns |= more
                        continue
                    value = self._field_value(field, filled, row, batch, at, piece.file)
                    if field == images.MAIN or (field in assumed and field in media.BY_NAME):
                        value = _check_media(media.BY_NAME[field], value, filled.column, row)
                    if value is not None:
                        sample[field] = value
            except (SampleError, SourceError) as error:
                url = self.linked.where(piece.file)
                yield Problem(f"{url}, {piece.unit} {piece.places[at]}", str(error))
            else:
                stored = {
                    **sample,
                    "json": msgspec.json.encode(self._without_stored_bytes(row, batch, at)),
                }
                yield stored, columns

    def _segment_field(
        self,
        parts: RowParts,
        field: str,
        row: dict[str, Any],
        batch: pa.RecordBatch,
        at: int,
        table: str,
    ) -> tuple[Any, dict[str, Any]]:
        """Return a sound or video field's value in a row with times, and more index columns."""
        filled = self.roles.fields[field]
        path = _text(row[filled.column]) if filled.holding == "path" else ""
        url = next(self.linked.urls(table, [path]), "")
        read = partial(self._field_value, field, filled, row, batch, at, table)
        cells = {
            n: row[n] if n in self.roles.any_json else batch[n][at].as_py() for n in parts.columns
        }
        file, columns = parts.part(field, path, url, read, cells)
        return file if field in self.roles.assumed else file.data, columns

    def _json_columns(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the columns for `json`, with nulls for the bytes that fill other fields."""
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        for column, holding in self.roles.fields.values():
            array = batch[column]
            if holding == "bytes" and column != self.roles.key:
                arrays[column] = pa.nulls(len(array))
            elif holding == "file":
                arrays[column] = _without_bytes(array)
            elif holding == "files":
                lengths = array.value_lengths().fill_null(0).to_pylist()
                arrays[column] = pa.ListArray.from_arrays(
                    [0, *accumulate(lengths)], _without_bytes(array.flatten()), mask=array.is_null()
                )
        return self.roles.to_batch(arrays)

    def _without_stored_bytes(
        self, row: dict[str, Any], batch: pa.RecordBatch, at: int
    ) -> dict[str, Any]:
        """Remove the members of a row whose bytes are in a field. A null stays."""
        for column, holding in self.roles.fields.values():
            if holding == "bytes" and batch[column][at].is_valid:
                row.pop(column, None)
            elif holding == "file" and row[column] and batch[column][at]["bytes"].is_valid:
                row[column].pop("bytes", None)
            elif holding == "files" and row[column]:
                for cell, file in zip(row[column], batch[column][at], strict=True):
                    if file["bytes"].is_valid:
                        del cell["bytes"]
        return row

    def _field_value(
        self,
        field: str,
        filled: FieldSource,
        row: dict[str, Any],
        batch: pa.RecordBatch,
        at: int,
        table: str,
    ) -> Any:
        """Return a field's value in one row, or None if the sample lacks the field."""
        column, holding = filled
        value = row[column]
        if holding == "bytes":
            return batch[column][at].as_py()
        if holding in ("files", "paths"):
            cells = batch[column][at].as_py() or [] if holding == "files" else paths_in(value)
            return [self._read_listed_file(media.BY_PLURAL[field], cell, table) for cell in cells]
        if value is None:
            return None
        match holding:
            case "label":
                return labels.class_number(value, self.roles.class_numbers)
            case "file":
                data = batch[column][at]["bytes"].as_py()
                path = value["path"]
                return self.linked.read(table, path, field) if data is None and path else data
            case "path":
                return self.linked.read(table, _text(value), field) if value != "" else None
            case "json":
                return msgspec.json.encode(value)
            case "array":
                return _to_ndarray(batch[column][at : at + 1], column)
        return _text(value).encode()

    def _read_listed_file(self, medium: media.Medium, cell: Any, table: str) -> Picture | Recording:
        """Read one file of a list.

        A missing one is an error, since skipping it would shift others.
        """
        path, data = (
            (cell.get("path"), cell.get("bytes")) if isinstance(cell, dict) else (cell, None)
        )
        if data is None and not isinstance(path, str):
            raise SampleError(f"its {medium.plural} hold {cell!r:.80}, which names no file")
        try:
            data = self.linked.read(table, str(path), medium.name) if data is None else data
            return checked(medium, data)
        except SampleError as error:
            raise SampleError(f"{path or f'one of its {medium.plural}'} is {error}") from None


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _without_bytes(files: pa.Array) -> pa.Array:
    members = {"bytes": pa.nulls(len(files)), "path": files.field("path")}
    return pa.StructArray.from_arrays(list(members.values()), list(members), mask=files.is_null())


def _check_media(medium: media.Medium, data: bytes | None, column: str, row: dict[str, Any]) -> Any:
    if data is None:
        if medium is not media.IMAGE and not CHATS.isdisjoint(row):
            return None
        raise SampleError(f"it has no {medium.noun} in column {column!r}")
    return checked(medium, data)


def _to_ndarray(array: pa.Array, column: str) -> np.ndarray:
    """Convert one value of nested lists to an array, with the type of its numbers."""
    shape = []
    while rows.is_list(array.type):
        lengths = set(array.value_lengths().to_pylist())
        array = array.flatten()
        if len(lengths) > 1 or None in lengths or array.null_count:
            raise SampleError(f"column {column!r} is ragged or has nulls, which an array cannot")
        shape.append(max(lengths, default=0))
    return np.asarray(array.to_numpy(zero_copy_only=False)).reshape(shape)
