"""Where the columns of `Stream(columns=...)` come from: columnar blocks, or the index."""

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

import pyarrow as pa

from shards.checks import nearest
from shards.errors import OptionError
from shards.format import index
from shards.format.columns import Columns
from shards.format.rows import plain_type

from ..dataset.store import Store
from ..dataset.usage import UsageMeter
from ..order.arrays import Ints
from . import table_outputs
from .gatherer import Picks
from .stored_rows import StoredRows
from .table_outputs import Wanted
from .table_records import KEY, Records


class TableColumns:
    """A source of the wanted columns as arrays. With `keyed`, it gives the keys too."""

    def __init__(self, stored: StoredRows, wanted: Wanted, fill: Any, keyed: bool) -> None:
        self._rows, view, entries = stored, stored.view, table_outputs.names_in(wanted)
        self.columns = names = table_outputs.columns_in(wanted)
        self._keyed, self._digits = keyed, view.key_digits
        stores = list(dict.fromkeys(view.stores))
        for store in stores:
            known = list(dict.fromkeys([*store.names.columns, *view.joined]))
            for name in set(names).difference(known):
                raise OptionError(
                    f"{store.storage.url()} has no column {name!r}. {nearest(name, known)}"
                )
        self._in_blocks = [name for name in names if _needs_blocks(name, stores)]
        indexed = [name for name in names if name not in self._in_blocks]
        table = view.columns(indexed)
        self.held = dict(zip(indexed, table.columns, strict=True))  # With a value for each row.
        kinds = {name: plain_type(own.type) for name, own in self.held.items()}
        kinds |= {name: _type_in(name, stores) for name in self._in_blocks}
        url = stores[0].storage.url()
        outputs = table_outputs.outputs_for(entries, kinds, fill, url)
        self.names = [output.name for output in outputs]
        self._records = Records(outputs, keyed, self._digits)
        self._whole: bytes | None = None  # The records of all rows.
        if not self._in_blocks and len(view):
            keys = {KEY: view.stored_keys()} if keyed else {}
            self._whole = self._records.pack(self.held | keys, lambda: f"the index of {url}")
        self.reads_blocks = bool(self._in_blocks)

    def scan(self, block: int, rows: Ints, turn: int, meter: UsageMeter | None) -> bytes:
        store, number, places = self._rows.home_of(block, rows)
        assert store.layout is not None
        stored = store.layout.stored
        names = [*self._in_blocks, *[stored.key] * self._keyed]

        def pieces() -> Generator[dict[str, pa.ChunkedArray], None, None]:
            done = 0
            for table in store.tables(number, names, places, meter):
                own, done = rows[done : done + len(table)], done + len(table)
                found = dict(zip(self._in_blocks, table.columns, strict=False))
                if self._keyed:
                    digits = stored.key_digits if self._digits is None else None
                    found[KEY] = index.key_texts(table[stored.key], digits)
                for name, column in self.held.items():
                    found[name] = column[own[0] : own[-1] + 1].take(own - own[0])
                yield found

        path = store.manifest.shards[store.block(number).shard].path
        with closing(pieces()) as own:
            return self._records.pack_all(
                own, len(rows), lambda: (store.data or store.storage).url(path)
            )

    def narrowed(self, scanned: bytes, places: Ints) -> bytes:
        return self._records.narrowed(scanned, places)

    def gather(self, picks: Picks) -> tuple[Columns, bool]:
        if self._whole is not None:
            return self._records.gather([self._whole] * len(picks.rows), picks.rows), False
        return self._records.gather(picks.scanned, picks.places), False


def _needs_blocks(name: str, stores: Sequence[Store]) -> bool:
    """Whether a column must come from the blocks, since the index has no exact copy of it."""
    tabled = [store for store in stores if name in store.names.tabled]
    if all(store.names.has_exact_copy(name) for store in tabled):
        return False
    for store in stores:
        if store not in tabled:
            raise OptionError(
                f"Column {name!r} is in the blocks of {tabled[0].storage.url()}, but in the index "
                f"of {store.storage.url()}. Convert both in the same way, or stream them apart."
            )
    return True


def _type_in(name: str, stores: Sequence[Store]) -> pa.DataType:
    first = stores[0].names.tabled[name]
    for store in stores:
        if store.names.tabled[name] != first:
            raise OptionError(
                f"Column {name!r} is {first} in {stores[0].storage.url()}, but "
                f"{store.names.tabled[name]} in {store.storage.url()}. Convert them with one type."
            )
    return first
