"""A Store whose blocks lie in another writer's Parquet files, with or without a stored index."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from shards.errors import OptionError
from shards.format import columnar, columns, index, manifest, media
from shards.format.columns import SampleList, ScannedBlock
from shards.format.parquet.fetching import Range
from shards.format.parquet.fields import Projection, SampleMaker
from shards.format.parquet.files import ParquetFiles
from shards.lazy import cached_property
from shards.storage import retry

from ..order.arrays import Ints
from .cache import Cache
from .field_sources import FieldSource, Request
from .store import Store
from .usage import UsageMeter

_SMALL_PAGE_BYTES, _KEPT_BYTES = 32 << 10, 16 << 20


class _SmallPages(dict[tuple[int, int, int], bytes]):
    """Small pages by their range, such as a row group's labels, which many blocks need."""

    size = 0


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ParquetStore(Store):
    """A columnar store that also has the fields which its images, sounds and videos fill."""

    files: ParquetFiles
    whole_groups: bool = False  # Whether row groups are read uncut, since little of them is wanted.

    @classmethod
    def of(cls, files: ParquetFiles, cache: Cache | None) -> "ParquetStore":
        return cls(files.home, files.manifest, files.storage, cache, [], files=files)

    @property
    def unmeasured(self) -> list[str]:
        known = {*self.manifest.columns, *self.names.tabled}
        return [name for name in media.column_types(self.manifest.fields) if name not in known]

    def reads_as_field(self, name: str) -> bool:
        return self.names.is_in_blocks(name)

    def reading(self, fields: Collection[str] | None, columns: Collection[str] = ()) -> Store:
        if fields is None:
            return self
        stored = tuple(self.manifest.fields)
        stored_names = {media.aliases(stored).get(name, name) for name in fields} | {*fields}
        tabled = [*columns, *(name for name in fields if name not in stored)]
        projection = {**self._sample_maker(stored_names).projection, **dict.fromkeys(tabled)}
        return replace(self, whole_groups=not self.files.suits_pages(projection))

    @cached_property
    def content_id(self) -> str:
        digest = self.manifest.content_id
        return manifest.combine([digest, "row groups"]) if self.whole_groups else digest

    @cached_property
    def sample_blocks(self) -> np.ndarray:
        return self.files.blocks

    @cached_property
    def blocks(self) -> np.ndarray:
        table = self.sample_blocks[self._edges[:-1]]
        for name in ("size", "raw_size", "samples") if len(table) else ():
            table[name] = np.add.reduceat(self.sample_blocks[name], self._edges[:-1])
        return table

    @cached_property
    def _edges(self) -> Ints:
        return self.files.edges(self.whole_groups)

    def prepare(self) -> int:
        _ = self._sources, self._edges, self.first_rows, self.files.extents
        return self.files.storage.concurrency

    def tables(
        self, number: int, names: Sequence[str] | None, rows: Ints | None, meter: UsageMeter | None
    ) -> Iterator[pa.Table]:
        names = self.files.layout.block_schema.names if names is None else names
        run = slice(*self._edges[number : number + 2].tolist())
        return self._tables(run, dict.fromkeys(names), rows, meter)

    def _tables(
        self, run: slice, projection: Projection, rows: Ints | None, meter: UsageMeter | None
    ) -> Iterator[pa.Table]:
        start = 0
        for table in self.files.tables(run, projection, partial(self._fetch, meter)):
            if rows is None:
                yield table
            elif len(chosen := rows[slice(*rows.searchsorted([start, start + len(table)]))]):
                yield columnar.taken(table, chosen - start)
            start += len(table)

    @cached_property
    def _small_pages(self) -> "_SmallPages":
        return _SmallPages()

    def _fetch(self, meter: UsageMeter | None, request: Range) -> bytes:
        if request.size > _SMALL_PAGE_BYTES or self.whole_groups or not self.files.has_cuts:
            return self._fetch_through_cache(meter, request)
        kept = self._small_pages
        if (data := kept.get(request[:3])) is None:
            data = self._fetch_through_cache(meter, request)
            if kept.size < _KEPT_BYTES:
                kept[request[:3]], kept.size = data, kept.size + len(data)
        return data

    def _fetch_through_cache(self, meter: UsageMeter | None, request: Range) -> bytes:
        before, name = retry.in_this_thread.retries, self._cache_name(request) if self.cache else ""
        cached = self.cache.get_named(name, request.size) if self.cache else None
        data = self.files.fetch(request) if cached is None else cached
        if self.cache and cached is None:
            self.cache.put_named(name, data)
        if meter is not None:
            meter.count_block(len(data) * (cached is None), retry.in_this_thread.retries - before)
        return data

    def _cache_name(self, request: Range) -> str:
        """Return a name for a range that differs whenever its bytes may."""
        files = self.files
        pin = files.extents["checksum"][request.extents].tolist()
        if files.surveyed:
            pin = [files.storage.url(), *files.surveyed.entries[request.shard]]
        return repr([self.manifest.shards[request.shard].digest, request.offset, pin])

    def _sample_maker(self, fields: Collection[str]) -> SampleMaker:
        return SampleMaker.of(self.files.layout, self.files.stored.fields, fields)

    def _own_fields(self) -> FieldSource:
        return self._scan_samples

    def _scan_samples(self, request: Request) -> ScannedBlock:
        stored = tuple(self.manifest.fields)
        maker = self._sample_maker([stored[place] for place in request.selector(stored)[1]])
        tables = partial(
            self._tables, request.blocks, maker.projection, request.rows, request.meter
        )
        if not maker.has_files:
            return columnar.TableRows(pa.concat_tables(tables()), maker, request.selector)
        found = SampleList()
        for table in tables():
            with self.files.naming(request.blocks):
                found += (columns.selected(each, request.selector) for each in maker.samples(table))
        return found

    def _from_blocks(self, names: list[str], rows: np.ndarray | None) -> pa.Table:
        label = self.files.layout.stored.label
        read = [self.files.stored.fields["cls"] if name == label else name for name in names]
        return Store._from_blocks(self.reading((), read), names, rows)

    @property
    def _table_starts(self) -> Ints:
        _ = self.files.extents  # Read once, and not by each thread.
        return self.first_rows[self._edges]

    def _from_index(
        self, names: Sequence[str], rows: np.ndarray | None, as_stored: bool
    ) -> pa.Table:
        for name in set(names).intersection(self.unmeasured):
            raise OptionError(
                f"Only the samples of {self.storage.url()} tell their {name!r}, and not its "
                "footers. `shards index` reads them once, and stores that column."
            )
        if not self.files.surveyed:
            return super()._from_index(names, rows, as_stored)
        count, stored = (
            self.manifest.samples if rows is None else len(rows),
            self.files.layout.stored,
        )
        found = {
            name: pa.nulls(count, pa.int64() if name == "cls" else pa.null()) for name in names
        }
        if "key" in names:
            keys = pa.array(np.arange(count) if rows is None else rows, pa.int64())
            found["key"] = keys if as_stored else index.key_texts(keys, stored.key_digits)
        if "cls" in names and stored.label is not None:
            labels = self._from_blocks([stored.label], rows)[0]
            found["cls"] = self.renumbering.of_column(labels) if self.renumbering else labels
        return pa.table(found)
