"""`Editor`: changes to a published dataset, which become one new version."""

import copy
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shards.checks import counted, whole
from shards.errors import NoSuchKeyError, NotFoundError, OptionError
from shards.format import images, index, labels, manifest, versions
from shards.format.names import Names
from shards.reader.dataset.conditions import meeting
from shards.reader.dataset.dataset import Dataset
from shards.reader.dataset.join import table_of
from shards.reader.dataset.opening import Opening
from shards.reader.dataset.store import Store
from shards.reader.dataset.view import View
from shards.storage import Location, open_storage
from shards.writer.output.publish import checked_metadata
from shards.writer.transaction import Transaction

from . import matching, new_columns
from .changes import Changes
from .edited_columns import EditedColumns
from .edited_samples import EditedSamples, Update
from .next_version import NextVersion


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
        transaction = self._transaction = Transaction(storage)
        self.version, self._state, self._restored = transaction.old_version, "open", False
        self._published = ""  # The description of the published change.
        # If the manifest is lost, the last version opens so that one can be restored.
        if transaction.old is None and not self.version:  # Parquet may open where no dataset is.
            manifest.check_not_parquet(
                Opening(storage_options=storage_options).open(url).manifest, storage.url()
            )
        self._start_from(
            transaction.old or versions.read(storage, self.version or None), self.version
        )
        transaction.require_guard()

    def add_columns(self, table: Any, on: str = "key", *, replace: bool = False) -> None:
        """Store more index columns. No shard is read or written, unless a table's rows must follow.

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
        table, known = table_of(table, on), self._names
        names = [name for name in table.column_names if name != on]
        if not names:
            raise OptionError(f"The table has no column but {on!r}, so there is nothing to add.")
        for name in names:
            known.check_new_column(name)
            in_every_index = name in index.SAMPLE_SCHEMA.names
            unused = in_every_index and self._columns.column(name).null_count == len(self._deleted)
            if name in known.indexed and not replace and not unused:
                raise OptionError(
                    f"{known.url} already has a column {name!r}. Pass replace=True (--replace), "
                    "or choose another name."
                )
        values = {name: new_columns.to_index_type(name, table[name]) for name in names}
        places = matching.match_rows(self._columns.column(on), table[on], on, known.url)
        values = {name: column.take(places) for name, column in values.items()}
        updates = self._samples.updates_for_columns(values, ~self._deleted)
        for name, column in values.items():
            self._columns.put(name, column)
        for update in updates:
            self._apply(update)

    def update(
        self,
        key: str,
        fields: Mapping[str, Any] | None = None,
        *,
        columns: Mapping[str, Any] | None = None,
    ) -> None:
        """Change one sample. For new fields its block is written again.

        Args:
            key: The sample's key.
            fields: New values, as for `Writer.write`. The sample keeps its other fields, and loses
                those given as None. "image", "audio" and "video" stand for its main files. The
                index columns that come from fields, such as `cls` and `duration`, follow, and
                what `compute` made from a changed value is cleared.
            columns: New values for index columns that exist, in their types.

        Example:
            >>> with shards.Editor("data/photos") as edit:
            ...     edit.update("bars/0000", {"txt": "three red bars"})
        """
        self._check_open()
        if not isinstance(fields or {}, Mapping) or not isinstance(columns or {}, Mapping):
            raise OptionError("update takes a dict of fields and a dict of columns.")
        if not isinstance(key, str):
            raise OptionError(f"A key is text, got {key!r:.80}.")
        row, classes = int(self._undeleted_rows(key)[0]), self.metadata.get("classes")
        self._apply(
            self._samples.update(row, key, dict(fields or {}), dict(columns or {}), classes)
        )

    def delete(self, keys: str | Iterable[str] | pc.Expression) -> int:
        """Remove samples. Only the blocks that hold them are written again.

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
        self._samples.check_editable()
        if isinstance(keys, pc.Expression):
            rows = meeting(
                keys, self._names.columns, self._current_table, len(self._deleted), [self._names]
            )
            rows = rows[~self._deleted[rows]]
        else:
            rows = self._undeleted_rows(keys)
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
        known = self._names
        for name in names:
            if not isinstance(name, str):
                raise OptionError(f"drop takes names, as in drop('a', 'b'); got {name!r:.80}.")
            if name in index.SAMPLE_SCHEMA.names:
                raise OptionError(f"Every index has the column {name!r}, so it cannot be dropped.")
            if name in known.fields - known.computed and name not in known.indexed:
                raise OptionError(
                    f"The field {name!r} is stored inside the samples, so only writing all of them "
                    "again can drop it. Leave it out when reading, with Stream(fields=...)."
                )
            if known.is_in_blocks(name):
                raise OptionError(
                    f"The column {name!r} is stored in the blocks, so only converting again can "
                    "drop it. A Stream decodes only the columns that it is asked for."
                )
            if name not in known.computed:
                self._columns.check_known(name)
        for name in names:
            self._changes.dropped.add(name)
            self._columns.drop(name)
            if name in known.computed:
                known.computed.remove(name)
                known.fields.remove(name)
                for fields in self._changes.samples.values():
                    fields.pop(name, None)

    def restore(self, version: int) -> None:
        """Go back to an earlier version, as a new one. No shard is written.

        This also undoes the editor's earlier calls, and later ones change the restored samples. It
        brings back a dataset whose manifest.json is lost.

        Args:
            version: One of those that `shards history` lists.

        Example:
            >>> with shards.Editor("data/photos") as edit:
            ...     count = edit.delete("bars/0000")
            >>> with shards.Editor("data/photos") as edit:
            ...     edit.restore(edit.version - 1)
        """
        self._check_open(restoring=True)
        version = whole("version", version)
        self._start_from(versions.read(self._transaction.storage, version), version)
        self._restored = version != self.version or self._transaction.old is None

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
        changes, transaction = self._changes, self._transaction
        changes.metadata = checked_metadata(self.metadata)
        changes.cells = self._columns.cells()
        self._check_labels()
        changes.deleted = np.flatnonzero(self._deleted)
        changes.samples = {r: f for r, f in changes.samples.items() if not self._deleted[r]}
        self._state = "abandoned after an error"
        if description := self._describe_changes():
            restored = self._base_version if self._restored else None
            try:
                new = NextVersion(transaction, self._store, changes).write(description)
                # A failed job's files stay: this edit may be what mends its fault.
                transaction.publish(new, sweep=False, restored=restored)
            except BaseException as error:
                transaction.abandon()
                if isinstance(error, NotFoundError):  # As when its version has been cleaned away.
                    transaction.check_unchanged()
                raise
            self.version, self._published = self.version + 1, new.change or ""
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

    def _start_from(self, found: manifest.Manifest, version: int) -> None:
        """Start editing from a version, with no changes."""
        storage = self._transaction.storage
        manifest.check_not_parquet(found, storage.url())
        self._store = Store(storage, found, None, None, manifest.computed_fields(found))
        dataset = Dataset._of(View((self._store,)))
        self.metadata: dict[str, Any] = copy.deepcopy(found.metadata)
        self._base_version, self._names = version, Names.of(found, storage.url())
        self._changes, self._deleted = Changes(metadata={}), np.zeros(found.samples, bool)
        self._columns = EditedColumns(self._store, self._names, self._changes)
        self._samples = EditedSamples(dataset, self._names, self._changes, self._columns)
        self._finder = matching.RowFinder(dataset)
        self._updated: set[int] = set()

    def _apply(self, update: Update) -> None:
        changes, row = self._changes, update.row
        for name, cell in update.cells.items():
            self._columns.set(name, row, cell)
        if update.fields:
            changes.samples.setdefault(row, {"__key__": update.key}).update(update.fields)
            self._names.fields.update(n for n, data in update.fields.items() if data is not None)
        for rows, names in ((changes.given, update.given), (changes.in_table, update.in_table)):
            for name in names:
                rows.setdefault(name, set()).add(row)
        if update.fields or update.cells:
            self._updated.add(row)

    def _describe_changes(self) -> str:
        """Describe the edit, for `shards history`."""
        changes, old = self._changes, self._store.manifest
        added = [name for name in changes.columns if name not in old.columns]
        replaced = [name for name in changes.columns if name in old.columns]
        dropped = changes.dropped & {*old.columns, *old.fields} - changes.columns.keys()
        # Compared as text, since Python takes 1, 1.0 and True for equal.
        before, after = (
            msgspec.json.encode(e, order="sorted") for e in (old.metadata, changes.metadata)
        )
        phrases = [
            (self._restored, f"Restored version {self._base_version}."),
            (added, f"Added {', '.join(added)}."),
            (replaced, f"Replaced {', '.join(replaced)}."),
            (dropped, f"Dropped {', '.join(sorted(dropped))}."),
            (self._updated, f"Updated {counted(len(self._updated), 'sample')}."),
            (len(changes.deleted), f"Deleted {counted(len(changes.deleted), 'sample')}."),
            (before != after, "Changed the metadata."),
        ]
        return " ".join(phrase for applies, phrase in phrases if applies)

    def _check_labels(self) -> None:
        """Refuse a list in which names have moved, unless the edit also changes the labels."""
        changes = self._changes
        fields = {name for updated in changes.samples.values() for name in updated}
        relabelled = {
            labels.CLASSES: "cls" in {*changes.cells, *changes.columns}
            or any(map(images.is_image, fields)),
            labels.CATEGORIES: "json" in fields,
        }
        for name in (name for name in relabelled if not relabelled[name]):
            if (
                moved := labels.moved(self._store.manifest.metadata, changes.metadata, name)
            ) is not None:
                raise OptionError(
                    f"In the new {name}, {moved!r} has another number, so stored labels would "
                    "change their meaning. Add new names at the end, or update the labels in the "
                    "same edit. If the old list was wrong, remove it in one edit and set it in "
                    "another."
                )

    def _current_table(self, names: list[str]) -> pa.Table:
        return pa.table({name: self._columns.column(name) for name in names})

    def _undeleted_rows(self, keys: str | Iterable[str]) -> np.ndarray:
        rows = self._finder.rows_of(matching.keys_of(keys))
        if len(gone := rows[self._deleted[rows]]):
            key = self._columns.column("key")[gone[0]].as_py()
            raise NoSuchKeyError(f"This edit has already deleted the sample {key!r}.")
        return rows

    def _check_open(self, restoring: bool = False) -> None:
        if self._state != "open":
            raise OptionError(f"The Editor of {self._names.url} is {self._state}. Open a new one.")
        if self._transaction.old is None and not (restoring or self._restored):
            raise versions.lost(self._transaction.storage, self.version)
