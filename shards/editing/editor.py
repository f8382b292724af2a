"""`Editor`: changes to a published dataset, which become one new version."""

import copy
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shards.checks import counted
from shards.errors import NoSuchKeyError, OptionError, SampleError
from shards.format import images, index, manifest
from shards.reader.dataset.dataset import Dataset, meeting
from shards.reader.dataset.join import table_of
from shards.storage import Location, open_storage
from shards.writer.publish import checked_metadata
from shards.writer.transaction import Transaction

from . import columnar_blocks, matching, new_columns, table_rows, updates
from .changes import Cells, Changes
from .next_version import NextVersion

_SCANS = 32  # This many single keys are looked for one by one, before all keys are sorted.


class Editor:
    """Changes a dataset's columns, samples and metadata, and publishes all as one version.

    Changes apply in the order of the calls. A call that is refused leaves the editor as it was.
    If an exception leaves the `with` block, or another writer publishes first, nothing is
    published. Jobs that are reading the dataset go on with the version that they opened.

    Args:
        url: The dataset's folder, or its S3 or fsspec URL.
        storage_options: Credentials and settings for the URL's kind of storage.

    Attributes:
        metadata: The dataset's metadata, as a dict to change.
        version: The version that is being changed, and after `close` the one that was published.

    Example:
        >>> with shards.Editor("data/photos") as edit:
        ...     edit.add_columns({"key": ["bars/0000", "dots/0037"], "score": [0.9, 0.1]})
        ...     edit.delete(pc.field("score") < 0.5)
        ...     edit.metadata["licence"] = "CC-BY-4.0"
    """

    def __init__(self, url: Location, *, storage_options: Mapping[str, Any] | None = None) -> None:
        storage = open_storage(url, storage_options)
        self._transaction = Transaction(storage)
        self.version = self._transaction.old_version
        opened = self.version if self._transaction.old else None  # Without one, this says so.
        self._dataset = Dataset(url, version=opened, storage_options=storage_options)
        (self._store,) = self._dataset._view.stores
        self._url, old = storage.url(), self._store.manifest
        self.metadata: dict[str, Any] = copy.deepcopy(old.metadata)
        self._changes = Changes(metadata={})
        self._deleted = np.zeros(old.samples, bool)
        self._columns = dict.fromkeys(old.columns)
        self._fields, self._computed = set(old.fields), set(manifest.computed_fields(old))
        self._read: dict[str, pa.ChunkedArray] = {}  # Stored columns.
        self._cells: dict[str, dict[int, pa.Array]] = {}  # Each is an array of one value.
        self._updated: set[int] = set()
        self._scans = 0
        self._state = "open"

    def add_columns(self, table: Any, on: str = "key", *, replace: bool = False) -> None:
        """Store more index columns. No shard is read or written.

        Args:
            table: An Arrow table, a DataFrame or a dict of columns. Samples that have no row in it
                get nulls. A key that is unknown or repeated is an error.
            on: The column that matches the table's rows to the samples.
            replace: Whether columns that exist already may be replaced, with all their values.

        Example:
            >>> with shards.Editor("data/photos") as edit:
            ...     edit.add_columns({"key": ["bars/0000"], "checked": [True]})
        """
        self._check_open()
        table = table_of(table, on)
        names = [name for name in table.column_names if name != on]
        if not names:
            raise OptionError(f"The table has no column but {on!r}, so there is nothing to add.")
        for name in names:
            new_columns.check_name(name, self._fields, self._store.table_columns)
            in_every_index = name in index.SAMPLE_SCHEMA.names
            unused = in_every_index and self._column(name).null_count == len(self._deleted)
            if name in self._columns and not replace and not unused:
                raise OptionError(
                    f"{self._url} already has a column {name!r}. Pass replace=True (--replace), "
                    "or choose another name."
                )
        values = {name: new_columns.storable(name, table[name]) for name in names}
        places = matching.matches(self._column(on), table[on], on, self._url)
        for name in names:
            self._changes.columns[name] = values[name].take(places)
            self._cells.pop(name, None)
            self._columns[name] = None

    def update(
        self,
        key: str,
        fields: Mapping[str, Any] | None = None,
        *,
        columns: Mapping[str, Any] | None = None,
    ) -> None:
        """Change one sample. For new fields its shard is written again, and for columns none is.

        Args:
            key: The sample's key.
            fields: New values, as for `Writer.write`. The sample keeps its other fields, and loses
                those given as None. "image", "audio" and "video" stand for its main files. The
                index columns that come from fields, such as `cls` and `duration`, follow.
            columns: New values for index columns that exist, in their types.

        Example:
            >>> with shards.Editor("data/photos") as edit:
            ...     edit.update("bars/0000", {"txt": "three red bars"})
        """
        self._check_open()
        if not isinstance(fields or {}, Mapping) or not isinstance(columns or {}, Mapping):
            raise OptionError("update takes a dict of fields and a dict of columns.")
        row, fields, columns = self._row_of(key), dict(fields or {}), dict(columns or {})
        if "cls" in columns and "cls" in self._fields:  # The column is a copy of the field.
            label = columns.pop("cls")
            if fields.setdefault("cls", label) != label:
                raise OptionError(f"Sample {key!r}: the field cls and the column cls differ.")
        tabled = {n: columns.pop(n) for n in list(columns) if n in self._store.table_columns}
        for name in columns:
            self._check_known(name)
            new_columns.check_name(name, self._fields)
        changed, derived = (
            self._changed_fields(row, fields, tabled) if fields or tabled else ({}, {})
        )
        cells = {name: self._cell(name, values) for name, values in derived.items()}
        cells |= {
            n: self._cell(n, new_columns.array_of(n, [value])) for n, value in columns.items()
        }
        for name, cell in cells.items():
            self._cells.setdefault(name, {})[row] = cell
            if name not in self._columns:  # The dataset's first sound, video or list.
                self._columns[name] = None
                self._changes.columns[name] = pa.chunked_array(
                    [pa.nulls(len(self._deleted), cell.type)]
                )
        if changed:
            self._changes.samples.setdefault(row, {"__key__": key}).update(changed)
            self._fields.update(name for name, data in changed.items() if data is not None)
        if changed or cells:
            self._updated.add(row)

    def delete(self, keys: str | Iterable[str] | pc.Expression) -> int:
        """Remove samples. Only the shards that hold them are written again.

        Their bytes stay in the earlier versions until `shards clean --remove` takes those away.

        Args:
            keys: A key, several keys, or an Arrow condition on the index's columns. A key that is
                unknown or repeated is an error. A null meets no condition.

        Returns:
            How many samples are removed.

        Example:
            >>> with shards.Editor("data/photos") as edit:
            ...     count = edit.delete(["bars/0000"])
        """
        self._check_open()
        self._check_ours()
        if isinstance(keys, pc.Expression):
            rows = meeting(keys, self._readable, self._table, len(self._deleted))
            rows = rows[~self._deleted[rows]]
        else:
            places = matching.matches(self._column("key"), matching.keys_of(keys), "key", self._url)
            rows = np.flatnonzero(places.is_valid().to_numpy())
            self._check_alive(rows)
        self._deleted[rows] = True
        return len(rows)

    def drop(self, *names: str) -> None:
        """Remove index columns, and fields that `compute` added. No shard is written.

        Args:
            names: The columns and fields.

        Example:
            >>> with shards.Editor("data/speech") as edit:
            ...     edit.drop("channels", "sample_rate")
        """
        self._check_open()
        for name in names:
            if not isinstance(name, str):
                raise OptionError(f"drop takes names, as in drop('a', 'b'); got {name!r:.80}.")
            if name in index.SAMPLE_SCHEMA.names:
                raise OptionError(f"Every index has the column {name!r}, so it cannot be dropped.")
            if name in self._fields - self._computed and name not in self._columns:
                raise OptionError(
                    f"The field {name!r} is stored inside the samples, so only writing all of them "
                    "again can drop it. Leave it out when reading, with Stream(fields=...)."
                )
            if name in self._store.table_columns and name not in self._columns:
                raise OptionError(
                    f"The column {name!r} is stored in the blocks, so only converting again can "
                    "drop it. A Stream decodes only the columns that it is asked for."
                )
            if name not in self._computed:
                self._check_known(name)
        for name in names:
            self._changes.dropped.add(name)
            for held in (self._changes.columns, self._cells, self._columns):
                held.pop(name, None)
            if name in self._computed:
                self._computed.remove(name)
                self._fields.remove(name)
                for fields in self._changes.samples.values():
                    fields.pop(name, None)

    def close(self) -> None:
        """Write and publish the changes. If there are none, no version is made.

        Example:
            >>> edit = shards.Editor("data/photos")
            >>> edit.metadata["licence"] = "CC-BY-4.0"
            >>> edit.close()
        """
        if self._state == "closed":
            return
        self._check_open()
        changes = self._changes
        changes.metadata = checked_metadata(self.metadata)
        changes.cells = {name: self._cells_of(name) for name in self._cells}
        changes.deleted = np.flatnonzero(self._deleted)
        changes.samples = {r: f for r, f in changes.samples.items() if not self._deleted[r]}
        self._state = "abandoned after an error"
        if description := self._description():
            try:
                new = NextVersion(self._transaction, self._store, changes).write(description)
                # A failed job's files stay: this edit may be what mends its fault.
                self._transaction.publish(new, sweep=False)
            except BaseException:
                self._transaction.abandon()
                raise
            self.version += 1
        self._state = "closed"

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        elif self._state == "open":
            self._state = "abandoned after an error"

    @property
    def _readable(self) -> list[str]:
        """The index's columns, and those of a columnar dataset's table."""
        return [*self._columns, *(n for n in self._store.table_columns if n not in self._columns)]

    def _description(self) -> str:
        """What the version changes, for `shards history`."""
        changes, old = self._changes, self._store.manifest
        new = list(changes.columns)
        dropped = changes.dropped & {*old.columns, *old.fields} - changes.columns.keys()
        phrases = {
            f"Added {', '.join(n for n in new if n not in old.columns)}.": set(new)
            - {*old.columns},
            f"Replaced {', '.join(n for n in new if n in old.columns)}.": set(new) & {*old.columns},
            f"Dropped {', '.join(sorted(dropped))}.": dropped,
            f"Updated {counted(len(self._updated), 'sample')}.": self._updated,
            f"Deleted {counted(len(changes.deleted), 'sample')}.": len(changes.deleted),
            "Changed the metadata.": changes.metadata != old.metadata,
        }
        return " ".join(phrase for phrase, applies in phrases.items() if applies)

    def _changed_fields(
        self, row: int, fields: dict[str, Any], tabled: dict[str, Any]
    ) -> tuple[dict[str, bytes | None], dict[str, pa.Array]]:
        """The fields of a sample that get other bytes, and the index values that follow them."""
        self._check_ours()
        stored = {
            n: v for n, v in self._dataset[row].items() if n in self._fields or n == "__key__"
        }
        if dropped := self._changes.dropped.intersection(self._store.computed_fields):
            stored = {name: data for name, data in stored.items() if name not in dropped}
        old = stored | self._changes.samples.get(row, {})
        old = {name: data for name, data in old.items() if data is not None}
        try:
            for name in fields.keys() & self._columns.keys() - self._fields - {"cls", images.MAIN}:
                raise SampleError(f"{name!r} is an index column. Give it under columns=")
            new = updates.updated(old, fields, self._computed)
            if (layout := self._store.layout) and tabled:
                new["json"] = columnar_blocks.with_values(new, tabled, layout)
            copies = table_rows.follow(old, new, self._store.manifest.metadata)
            if layout:
                columnar_blocks.check_fields(new, self._computed, layout)
        except SampleError as error:
            raise SampleError(f"Sample {old['__key__']!r}: {error}.") from error.__cause__
        columns = {name: values for name, values in copies.items() if name in self._columns}
        for name, values in updates.derived_columns(old, new, self._computed).items():
            # A column of another type is the user's own, such as a duration in milliseconds.
            if self._store.manifest.columns.get(name, "null") in ("null", str(values.type)):
                columns.setdefault(name, values)
        return {n: new.get(n) for n in old | new if old.get(n) != new.get(n)}, columns

    def _cell(self, name: str, values: pa.Array) -> pa.Array:
        kind = self._whole_column(name).type
        if pa.types.is_null(kind):  # Then the first value decides.
            kinds = (cell.type for cell in self._cells.get(name, {}).values())
            kind = next((each for each in kinds if not pa.types.is_null(each)), kind)
            values = new_columns.storable(name, values).combine_chunks()
        return new_columns.fitted(name, values, kind)

    def _cells_of(self, name: str) -> Cells:
        rows = sorted(self._cells[name])
        cells = [self._cells[name][row] for row in rows]
        kind = next((cell.type for cell in cells if not pa.types.is_null(cell.type)), pa.null())
        values = pa.concat_arrays(
            [cell if cell.type == kind else cell.cast(kind) for cell in cells]
        )
        return Cells(np.array(rows, np.int64), pa.chunked_array([values]))

    def _whole_column(self, name: str) -> pa.ChunkedArray:
        """A column as it was stored or added, without the values that `update` has set."""
        if name in self._changes.columns:
            return self._changes.columns[name]
        if name not in self._read:
            self._read[name] = self._store.columns([name], None)[name]
        return self._read[name]

    def _column(self, name: str) -> pa.ChunkedArray:
        """A column as it is now, with the deleted samples still in it."""
        if (
            (layout := self._store.layout)
            and name in layout.schema.names
            and name not in self._columns
        ):
            return columnar_blocks.as_updated(
                name, self._whole_column(name), self._changes.samples, layout
            )
        self._check_known(name)
        column = self._whole_column(name)
        return self._cells_of(name).put_into(column) if name in self._cells else column

    def _table(self, names: list[str]) -> pa.Table:
        return pa.table({name: self._column(name) for name in names})

    def _row_of(self, key: str) -> int:
        if not isinstance(key, str):
            raise OptionError(f"A key is text, got {key!r:.80}.")
        self._scans += 1
        if self._scans > _SCANS:
            row = self._dataset._search(key)
        else:
            row = found if (found := pc.index(self._column("key"), key).as_py()) >= 0 else None
        if row is None:
            raise matching.unknown(self._column("key"), matching.keys_of(key), 1, "key", self._url)
        self._check_alive(np.array([row]))
        return row

    def _check_alive(self, rows: np.ndarray) -> None:
        if len(gone := rows[self._deleted[rows]]):
            key = self._column("key")[gone[0]].as_py()
            raise NoSuchKeyError(f"This edit has already deleted the sample {key!r}.")

    def _check_known(self, name: str) -> None:
        if name not in self._columns:
            raise OptionError(
                f"The index has no column {name!r}. It has {', '.join(self._columns)}, and "
                "add_columns adds others."
            )

    def _check_ours(self) -> None:
        if manifest.FOREIGN in self._store.manifest.requires:
            raise OptionError(
                f"{self._url} indexes another writer's tars, whose samples cannot be changed or "
                "deleted. Convert it first, or add a column and filter by that."
            )

    def _check_open(self) -> None:
        if self._state != "open":
            raise OptionError(f"The Editor of {self._url} is {self._state}. Open a new one.")
