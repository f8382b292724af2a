"""Where the columns of `Stream(columns=...)` come from: columnar blocks, or the index."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from shards.checks import nearest
from shards.errors import OptionError
from shards.format import columnar, index
from shards.format.columnar import Layout
from shards.format.columns import Columns
from shards.format.pages import PageDecoder
from shards.format.rows import plain_type

from ..dataset.store import Store
from ..dataset.usage import UsageMeter
from ..order.arrays import Ints
from . import table_outputs
from .gatherer import Picks
from .stored_rows import StoredRows
from .table_outputs import KEY, Wanted
from .table_records import Packed, Piece, Records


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
        self._records = Records(outputs, keyed, self._digits, self._in_blocks)
        self._decoders: dict[Layout, PageDecoder] = {}
        self._all_records: Packed | None = None  # The records of all rows, if no block is needed.
        if not self._in_blocks and len(view):
            keys = {KEY: view.stored_keys()} if keyed else {}
            piece = Piece(len(view), self.held | keys)
            self._all_records = self._records.pack(piece, lambda: f"the index of {url}")
        self.reads_blocks = bool(self._in_blocks)

    def scan(self, block: int, rows: Ints, turn: int, meter: UsageMeter | None) -> Packed:
        store, number, places = self._rows.home_of(block, rows)
        assert store.layout is not None
        stored = store.layout.stored

        def pieces() -> Generator[Piece, None, None]:
            done = 0
            for count, decoded, numbers in self._decoded(store, number, places, meter):
                own, done = rows[done : done + count], done + count
                found = dict(decoded)
                if stored.key in found:
                    digits = stored.key_digits if self._digits is None else None
                    found[KEY] = index.key_texts(found.pop(stored.key), digits)
                for name, column in self.held.items():
                    found[name] = column[own[0] : own[-1] + 1].take(own - own[0])
                yield Piece(count, found, numbers)

        path = store.manifest.shards[store.block(number).shard].path
        with closing(pieces()) as own:
            return self._records.pack_all(
                own, len(rows), lambda: (store.data or store.storage).url(path)
            )

    def _decoded(
        self, store: Store, number: int, places: Ints, meter: UsageMeter | None
    ) -> Iterator[Piece]:
        """Fetch and check a block, and decode some of its rows. Columns have their stored names."""
        assert store.layout is not None
        layout, key = store.layout, store.layout.stored.key
        names = [*self._in_blocks, *[key] * self._keyed]
        if not (decoder := self._decoder_for(store)):
            for table in store.tables(number, names, places, meter):
                yield Piece(len(table), _by_name(table))
            return

        def decode(raw: bytes, count: int) -> Piece:
            left = names
            if (numbers := decoder.records(raw, count)) is not None:
                left = [n for n in names if (KEY if n == key else n) in self._records.other_columns]
                if not columnar.are_all_rows(places, count):
                    numbers = numbers.take(places, axis=0)
            columns = (
                _by_name(columnar.taken(layout.decode(raw, count, left), places)) if left else {}
            )
            return Piece(len(places), columns, numbers)

        yield store.sample_reader.read(number, decode, meter)[1]

    def _decoder_for(self, store: Store) -> PageDecoder | None:
        """Find the decoder for a store's numbers, if its blocks are Parquet that we wrote."""
        layout, columns = store.layout, self._records.number_columns
        if not (layout and layout.is_parquet and columns) or store.manifest.parquet is not None:
            return None
        if layout not in self._decoders:
            stored = [c._replace(name=layout.stored.key) if c.name == KEY else c for c in columns]
            self._decoders[layout] = PageDecoder(layout, stored)
        return self._decoders[layout]

    def narrowed(self, scanned: Packed, places: Ints) -> Packed:
        return self._records.narrowed(scanned, places)

    def gather(self, picks: Picks) -> tuple[Columns, bool]:
        if self._all_records is not None:
            return self._records.gather(
                [self._all_records], np.zeros_like(picks.rows), picks.rows
            ), False
        return self._records.gather(picks.reads, picks.owners, picks.places), False


def _by_name(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    return dict(zip(table.column_names, table.columns, strict=True))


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
