"""Sources that are Python objects. Their classes are recognised by name, to avoid imports."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import pyarrow as pa

from shards.errors import OptionError, SourceError
from shards.format import rows
from shards.storage import open_storage

from . import repacking, torch_dataset
from .files.account import Account
from .files.division import Division, Span
from .files.source_files import Files
from .options import Options
from .source import Source
from .tables import table_splits, typed
from .tables.base import BATCH_ROWS, Batch, RowCount, Table

_HUGGING_FACE_ROWS = 256  # A row may hold a whole image.


class Kind(NamedTuple):
    title: str
    like: str  # The format whose options it takes.
    read: Callable[[Any, Options], AbstractContextManager[Source]]


class _Rows(NamedTuple):
    schema: pa.Schema
    length: int
    batches: Callable[[], Iterator[pa.RecordBatch]]


def kind_of(src: Any) -> Kind | None:
    """Return how to read a source that is in memory, or None if it names files."""
    if _is_instance(src, "shards.Dataset"):
        return Kind("a Dataset", "webdataset", lambda *a: nullcontext(repacking.read_view(*a)))
    if _is_instance(
        src, "datasets.IterableDataset", "datasets.IterableDatasetDict", "polars.LazyFrame"
    ):
        raise OptionError(
            f"{type(src).__name__} is lazy, but converting needs all rows for their types. "
            "Load or collect it first, convert its files, or use shards.Writer."
        )
    if _is_table(src) or (isinstance(src, Mapping) and src and all(map(_is_table, src.values()))):
        return Kind("a table in memory", "table", _read_tables)
    indexed = hasattr(src, "__getitem__") and hasattr(src, "__len__")
    if indexed and not isinstance(src, str | bytes | list | tuple | Mapping):
        return Kind("a map-style dataset", "images", lambda *a: nullcontext(torch_dataset.read(*a)))
    return None


def _is_instance(value: Any, *classes: str) -> bool:
    """Like isinstance, for classes that are given as "package.Name"."""
    ancestors = (f"{c.__module__.partition('.')[0]}.{c.__name__}" for c in type(value).__mro__)
    return any(name in classes for name in ancestors)


def _is_table(value: Any) -> bool:
    frames = ("datasets.Dataset", "pandas.DataFrame", "polars.DataFrame")
    return isinstance(value, pa.Table | pa.RecordBatch) or _is_instance(value, *frames)


def _rows_of(value: Any, label: str) -> _Rows:
    if _is_instance(value, "datasets.Dataset"):
        # In Arrow's format nothing is decoded, so images keep their bytes.
        plain = value.with_format("arrow")
        return _Rows(
            value.features.arrow_schema,
            len(value),
            lambda: (b for part in plain.iter(_HUGGING_FACE_ROWS) for b in part.to_batches()),
        )
    try:
        if _is_instance(value, "pandas.DataFrame"):
            named = any(name is not None for name in value.index.names)
            numbered = value.index.dtype.kind in "iu"
            whole = pa.Table.from_pandas(value, preserve_index=named or not numbered, nthreads=1)
        else:
            whole = value.to_arrow() if _is_instance(value, "polars.DataFrame") else pa.table(value)
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise SourceError(
            f"{label} has a column that Arrow cannot hold ({error}). Give each column one type "
            "and a name of its own, and images as bytes or paths."
        ) from None
    return _Rows(whole.schema, len(whole), lambda: iter(whole.to_batches(BATCH_ROWS)))


@contextmanager
def _read_tables(src: Any, options: Options) -> Iterator[Source]:
    """Read one table, or one for each split. Paths in cells are relative to the working folder."""
    given = src if isinstance(src, Mapping) else {"": src}
    found, groups = {}, {}
    for split, value in given.items():
        label = f"The split {split!r}" if split else f"The {type(value).__name__}"
        if split and not (
            isinstance(split, str) and split.replace("-", "_").replace(".", "_").isidentifier()
        ):
            raise OptionError(f"{split!r} cannot name a split's folder. Use letters and digits.")
        found[label], groups[split] = _rows_of(value, label), [label]
        rows.check(found[label].schema, label)
    schema = typed.shared_schema({label: each.schema for label, each in found.items()}, options)

    division = Division(open_storage("."), groups, dict.fromkeys(found, 0))
    division.cut()

    def read(span: Span, columns: Sequence[str]) -> Iterator[Batch]:
        done, wanted = 0, pa.schema(map(schema.field, columns))
        for batch in found[span.name].batches():
            yield Batch(typed.conformed(batch, wanted), "row", range(done, done + len(batch)))
            done += len(batch)

    whole = Table(
        schema=schema,
        division=division,
        row_counts={Span(label): RowCount(each.length) for label, each in found.items()},
        columns={label: each.schema.names for label, each in found.items()},
        read_span=read,
        notes=[],
        typed=True,
        in_memory=True,
    )
    with ExitStack() as stack:
        account = Account(options.exclude, division.storage.url().rstrip("/") + "/")
        files = Files(
            storage=division.storage, entries=[], options=options, stack=stack, account=account
        )
        yield Source(
            format="table",
            splits=table_splits.splits_of(whole, files, options),
            notes=whole.notes,
            account=account,
        )
