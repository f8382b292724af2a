"""Which samples a stream delivers, and what it reads of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shards.errors import OptionError
from shards.format import manifest, media, tokens
from shards.format.rows import is_text
from shards.threads import in_threads

from ..dataset.view import View
from ..order.arrays import Ints
from ..order.bucket_packing import AspectPacker, Packer
from ..order.catalog import Catalog
from ..order.options import AspectBuckets, Buckets, Pack
from ..read import index_values, table_outputs
from ..read.gatherer import ColumnSource, Gatherer
from ..read.index_values import IndexValues, Lookup
from ..read.packed_sources import pixel_inputs_of
from ..read.stored_fields import StoredFields, fields_and_columns
from ..read.stored_rows import StoredRows
from ..read.table_columns import TableColumns
from ..read.table_fields import TableFields
from ..read.table_outputs import Wanted
from ..read.token_sequences import TokenSequences
from . import bucket_columns, sample_weights
from .bucket_columns import BucketInputs

_PLACE = "__place__"  # A temporary column: where each row stood in its view before sorting.


class Entries(NamedTuple):
    """The names that a stream's samples hold, by where their values come from."""

    fields: list[str]  # The stored fields that they may have.
    plain: list[str]  # The entries that are values, and not a field's bytes.
    from_index: dict[str, pa.ChunkedArray]  # Those that come from the index, for each row.
    tabled: list[str]  # The columns that `columns=` reads.


@dataclass(frozen=True, eq=False, kw_only=True)
class Selection:
    """A stream's sources, ready to be planned and read. States are checked against its digests."""

    views: Sequence[View]  # In the order of the catalog's rows.
    gatherer: Gatherer
    entries: Entries
    order_digests: Sequence[str]  # For each view, empty unless it is read in an order of its own.
    weights_digest: str = ""
    packer: Packer | None = None
    bucket_inputs: BucketInputs | None = None
    sequences: TokenSequences | None = None


def of_samples(
    views: Sequence[View],
    *,
    mixed: bool,
    shuffle: bool,
    seed: int,
    buckets: Buckets | AspectBuckets | None,
    weights: Any,
    fields: Sequence[str] | None,
    columns: Wanted | None,
    fill: Any,
) -> Selection:
    """Select stored samples with some fields and columns, and read what they need of the index.

    1. Attach the weights and the buckets' sizes to each view as columns, and drop oversize samples.
    2. Sort each view into stored order, remembering its own order if the stream is unshuffled.
    3. With weights, give each sample a row for every copy that a pass may need.
    4. Build the catalog of blocks, and the sources from which a batch's columns are gathered.
    """
    if fill is not None and columns is None:
        raise OptionError("fill says what stands for a null in columns=, so it needs those.")
    if weights is not None and mixed:
        raise OptionError(
            "A mix takes a weight for each source, and none for single samples. To weight "
            "the samples of several datasets, stream shards.concat of them."
        )
    fields = [fields] if isinstance(fields, str) else fields
    _refuse_hidden_columns(views, fields or ())
    views = [view.reading(*_needed(fields, columns)) for view in views]
    if weights is not None:
        views = [sample_weights.attach(views[0], weights)]
    views = in_threads(partial(bucket_columns.attach_sizes, buckets=buckets), views)
    views = [bucket_columns.handle_oversize(view, buckets) for view in views]
    views = [_sort_by_stored_row(view, not shuffle, weights is not None) for view in views]
    weighting, digest = None, ""
    if weights is not None:
        views[0], weighting = sample_weights.expand_to_copies(views[0], seed)
        chances = manifest.digest(weighting.chances.astype("<i4").tobytes())
        digest = manifest.combine([chances, str(seed)])
    views, orders = _extract_view_orders(views)
    rows = StoredRows(views, weighting)
    packer, inputs = bucket_columns.packer_for(rows.view, buckets) if buckets else (None, None)
    sources, lookups, entries = _column_sources(rows, fields, columns, fill)
    if isinstance(packer, AspectPacker):
        lookups = {"__shape__": packer.shapes_of} | lookups
    catalog = _with_orders(rows.catalog, orders)
    return Selection(
        views=views,
        gatherer=_make_gatherer(rows, catalog, sources, lookups, mixed),
        entries=entries,
        order_digests=list(map(_digest_of_order, orders)),
        weights_digest=digest,
        packer=packer,
        bucket_inputs=inputs,
    )


def of_sequences(views: Sequence[View], pack: Pack, *, mixed: bool, seed: int | None) -> Selection:
    """Select packed sequences of tokens. `seed` shuffles the documents, unless it is None."""
    views = [view.reading([pack.field, tokens.MASK, media.IMAGE.plural]) for view in views]
    views = [view if seed is None else view.in_stored_order() for view in views]
    rows = StoredRows(views)
    sequences = TokenSequences(views, rows, pack, seed)
    gatherer = _make_gatherer(rows, sequences.catalog, [sequences], {}, mixed)
    return Selection(
        views=views,
        gatherer=replace(gatherer, pack=pack, pixels=pixel_inputs_of(views)),
        entries=Entries([], [], {}, []),
        order_digests=[""] * len(views),
        sequences=sequences,
    )


def _refuse_hidden_columns(views: Sequence[View], fields: Sequence[str]) -> None:
    """Refuse a name that is a field of one dataset, and would hide a column joined to another."""
    for view in views:
        for name in (name for name in view.joined if name in fields):
            having = [s for each in views for s in each.stores if name in s.manifest.fields]
            lacking = [store for store in view.stores if name not in store.manifest.fields]
            if having and lacking:
                raise OptionError(
                    f"{name!r} is a field of {having[0].storage.url()}, but a joined column of "
                    f"{lacking[0].storage.url()}. Rename that column, or stream them apart."
                )


def _make_gatherer(
    rows: StoredRows,
    catalog: Catalog,
    sources: list[ColumnSource],
    lookups: dict[str, Lookup],
    mixed: bool,
) -> Gatherer:
    if mixed:
        lookups = lookups | {"__source__": index_values.source_numbers(catalog)}
    return Gatherer(rows, catalog, sources + [IndexValues(lookups)] * bool(lookups), rows.prepare())


def _column_sources(
    rows: StoredRows, fields: Sequence[str] | None, columns: Wanted | None, fill: Any
) -> tuple[list[ColumnSource], dict[str, Lookup], Entries]:
    """Return the sources of keys, fields and `columns`, the index's lookups, and the Entries."""
    view = rows.view
    stored, names = fields_and_columns(
        view, () if fields is None and columns is not None else fields
    )
    _check_label_columns(view, [*names, *_needed(None, columns)[1]])
    sources: list[ColumnSource] = []
    entries = Entries([], list(names), {}, [])
    tabled = [
        name
        for name in names
        if name not in view.joined and any(s.reads_as_field(name) for s in view.stores)
    ]
    if stored != [] or (tabled and columns is None):
        sources.append(stored_fields := StoredFields(rows, stored))
        entries.fields.extend(stored_fields.names)
    if columns is not None:
        sources.append(table := TableColumns(rows, columns, fill, keyed=not sources))
        for name in set(table.names) & {*entries.fields, *names}:
            raise OptionError(f"Both fields and columns give {name!r}. Rename it in columns=.")
        entries.plain.extend(table.names)
        entries.from_index.update(table.held)
        entries.tabled.extend(table.columns)
    if tabled:
        sources.append(TableFields(rows, tabled))
        names = [name for name in names if name not in tabled]
    needed = list(dict.fromkeys([*names, *["key"] * (not sources)]))
    index = view.columns(needed).combine_chunks() if needed else {}
    if not sources:  # All that is wanted is in the index, so no block is fetched.
        sources.append(IndexValues({"__key__": index_values.in_column(index["key"])}))
    entries.from_index.update({name: index[name] for name in names})
    return sources, {name: index_values.in_column(index[name]) for name in names}, entries


def _check_label_columns(view: View, names: Sequence[str]) -> None:
    """Refuse a table's own numbers for its classes where other datasets number them otherwise."""
    for store in view.stores:
        label = store.names.table.get("fields", {}).get("cls")
        is_read = label in names and label != "cls" and label not in view.joined
        if is_read and store.renumbering.classes and not is_text(store.names.type_in_table(label)):
            raise OptionError(
                f"Column {label!r} of {store.storage.url()} numbers the classes otherwise than "
                "the other datasets do. Ask for 'cls', in which they are matched by name."
            )


def _needed(
    fields: Sequence[str] | None, columns: Wanted | None
) -> tuple[Sequence[str] | None, list[str]]:
    """Return the fields and the columns that a stream reads."""
    return (fields, []) if columns is None else (fields or (), table_outputs.columns_in(columns))


def _sort_by_stored_row(view: View, keeps_order: bool, weighted: bool) -> View:
    """Sort a view into stored order. With `keeps_order`, note each row's old place in a column."""
    scattered = view.rows is not None and bool((view.rows[1:] < view.rows[:-1]).any())
    if keeps_order and (scattered or weighted):  # Weights move the copies of a row apart.
        view = view.with_columns({_PLACE: pa.chunked_array([np.arange(len(view))])})
    return view.in_stored_order()


def _extract_view_orders(views: Sequence[View]) -> tuple[list[View], list[Ints | None]]:
    """Remove the column of old places, and return the views and the order that restores each.

    The order is None for a view that was in stored order already.
    """
    plain_views, orders = [], []
    for view in views:
        joined = dict(view.joined)
        places = joined.pop(_PLACE).to_numpy() if _PLACE in joined else np.zeros(0)
        plain_views.append(replace(view, joined=joined))
        orders.append(places.argsort(kind="stable") if (places[1:] < places[:-1]).any() else None)
    return plain_views, orders


def _with_orders(catalog: Catalog, orders: Sequence[Ints | None]) -> Catalog:
    view_orders = {
        catalog.sources[source].start: order + catalog.span(source).start
        for source, order in enumerate(orders)
        if order is not None
    }
    return replace(catalog, view_orders=view_orders)


def _digest_of_order(order: Ints | None) -> str:
    return "" if order is None else manifest.digest(order.astype("<i8").tobytes())
