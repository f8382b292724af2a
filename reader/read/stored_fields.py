"""The stored fields that a stream delivers."""

from collections.abc import Sequence
from functools import partial

from shards.errors import OptionError
from shards.format import columns, media
from shards.format.columns import MISSING, Columns, ScannedBlock
from shards.format.names import check_one_meaning, fields_among

from ..dataset import recordings
from ..dataset.usage import UsageMeter
from ..dataset.view import View
from ..order.arrays import Ints
from .gatherer import Picks
from .stored_rows import StoredRows


class StoredFields:
    """A source of the keys and some fields, or of all if `fields` is None.

    With `briefly`, the caller drops each block as soon as it has been scanned and gathered.
    """

    reads_blocks = True

    def __init__(self, rows: StoredRows, fields: list[str] | None, briefly: bool = False) -> None:
        view = rows.view
        self._rows, self._fields = rows, fields
        self._segments = None if view.segments is None else view.segments.combine_chunks()
        self._reorders = any(store.computed_fields or store.fills_labels for store in view.stores)
        for medium in media.MEDIA:
            is_read = fields is None or medium.plural in fields
            if (
                is_read
                and medium.plural in view.field_names
                and medium.list_fields(view.field_names)
            ):
                raise OptionError(
                    f"Parquet and a converted dataset hold their {medium.plural!r} differently. "
                    "Convert both, or stream them apart."
                )
        lists = media.lists_in(view.field_names, view.column_names)
        self._lists = {n: own for n, own in lists.items() if fields is None or n in fields}
        listed = {field for own in self._lists.values() for field in own}
        self._unwanted = listed.difference(fields or ())  # Wanted only within their lists.
        scanned = None if fields is None else (*fields, *sorted(self._unwanted))
        self._selector = (columns.BriefSelector if briefly else partial)(columns.select, scanned)
        stored = [name for name in view.field_names if name not in self._unwanted]
        self.names = [*stored, *self._lists] if fields is None else fields

    def scan(self, block: int, rows: Ints, turn: int, meter: UsageMeter | None) -> ScannedBlock:
        store, number, places = self._rows.home_of(block, rows)
        scanned = store.scan(number, places, self._selector, meter)
        if self._segments is None and not store.has_recordings:
            return scanned
        segments = None if self._segments is None else self._segments.take(rows)
        return recordings.ready_to_decode(scanned, len(rows), segments, meter)

    def narrowed(self, scanned: ScannedBlock, places: Ints) -> ScannedBlock:
        found = columns.gather([scanned] * len(places), places, release=False)
        return columns.SampleList(columns.samples_of(*found))

    def gather(self, picks: Picks) -> tuple[Columns, bool]:
        found, has_gaps = columns.gather(picks.scanned, picks.places, release=picks.release)
        if self._lists:
            columns.with_lists(found, self._lists, len(picks.rows))
            found = {name: own for name, own in found.items() if name not in self._unwanted}
            has_gaps = any(value is MISSING for own in found.values() for value in own)
        if has_gaps or self._reorders or self._lists:
            # Or neighbours and shards would decide the fields' order.
            found = {name: found[name] for name in sorted(found, key=self._place_of)}
        return found, has_gaps

    def _place_of(self, name: str) -> tuple[bool, int, str]:
        asked = self._fields.index(name) if self._fields and name in self._fields else 0
        return name != "__key__", asked, name


def fields_and_columns(
    view: View, fields: Sequence[str] | None
) -> tuple[list[str] | None, list[str]]:
    """Tell the stored fields from the columns. A name that is both means the field."""
    if fields is None:
        return None, []
    datasets = [store.names for store in dict.fromkeys(view.stores)]
    stored = fields_among(datasets, view.column_names)
    names = [fields] if isinstance(fields, str) else dict.fromkeys(fields)
    names = [name for name in names if name not in ("__key__", "__source__", "__shape__")]
    indexed = {*view.column_names, *(name for store in view.stores for name in store.unmeasured)}
    indexed.update(n for n in names if any(store.reads_as_field(n) for store in view.stores))
    for name in names:
        check_one_meaning(name, datasets)
        if name not in stored and name not in indexed and view.stored_rows:
            if name in view.readable_columns:
                raise OptionError(f"{name!r} is a column of the table. Ask for it with columns=.")
            raise OptionError(
                f"There is no field or column {name!r}. The fields are {', '.join(stored)}, "
                f"and the columns are {', '.join(view.readable_columns)}."
            )
    columns = [name for name in names if name not in stored and name in indexed]
    return [name for name in names if name in stored], columns
