"""`shards export`: a dataset as one Parquet file, or as a folder with a file for each field."""

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from shards.errors import ConflictError, OptionError, SampleError, StorageError
from shards.format import index, media, rows
from shards.format.blocks import Sample
from shards.format.parquet.fields import with_numbered_files
from shards.format.recordings import cutting, excerpt
from shards.storage import Location

from ..dataset.dataset import Dataset
from ..order.arrays import run_edges, slices
from .filenames import FileNames

_GROUP_BYTES = 16 << 20
_GROUP_ROWS = 1 << 15


class Export(NamedTuple):
    """What was exported."""

    out: str
    format: str  # "parquet" or "files".
    samples: int
    notes: list[str]


def export(
    url: Location,
    out: Location,
    *,
    version: int | None = None,
    data: Location | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Export:
    """Write every sample, in order, to Parquet if `out` ends in .parquet and else to files."""
    if not os.fspath(out) or "://" in os.fspath(out):
        raise OptionError(f"OUT must be a path on this machine, got {out!r}. Upload it afterwards.")
    path = os.path.abspath(os.path.expanduser(out))
    dataset = Dataset(url, version=version, data=data, storage_options=storage_options)
    found = dataset._view.stores[0].manifest
    if not os.fspath(out).lower().endswith(".parquet"):
        return Export(path, "files", len(dataset), _write_folder(dataset, path, overwrite))
    if rows.METADATA in found.metadata:
        tables = _restore_tables(dataset, found.metadata[rows.METADATA])
    else:
        tables = _tables_as_stored(dataset, found.fields.get("cls", 0))
    _write_parquet(tables, path, overwrite)
    return Export(path, "parquet", len(dataset), [])


def _sample_groups(dataset: Dataset) -> Iterator[tuple[int, list[Sample]]]:
    """Yield the first row and the samples of each row group. There is at least one."""
    group: list[Sample] = []
    start = size = 0
    for sample in dataset:
        if size >= _GROUP_BYTES or len(group) == _GROUP_ROWS:
            yield start, group
            start, group, size = start + len(group), [], 0
        group.append(sample)
        size += sum(map(len, sample.values()))
    yield start, group


def _restore_tables(dataset: Dataset, description: Mapping[str, Any]) -> Iterator[pa.Table]:
    """Yield the table that a dataset came from, with the columns and fields it has gained since."""
    (store,) = dataset._view.stores
    derived = {"key", *description.get("index", ()), *media.column_types(dataset.fields)}
    derived.update(excerpt.COLUMNS if store.names.has_segments else ())
    for name in set(index.SAMPLE_SCHEMA.names) - derived:  # Every index has these, used or not.
        has_source = name in description.get("fields", ()) or store.names.is_in_blocks(name)
        if (
            has_source
            or name not in dataset.columns
            or dataset.index(name)[name].null_count == len(dataset)
        ):
            derived.add(name)
    derived.update(filter(store.reads_as_field, dataset.columns))
    copies = description.get("index", {})
    edited = [name for name in dataset.metadata.get(rows.EDITED, ()) if name in copies]
    edited = [name for name in edited if not rows.is_length(name, copies[name])]
    joined = [name for name in dataset.columns if name not in derived or name in edited]
    columns = {name: dataset.index(name)[name] for name in joined}
    added_fields = rows.fields_beyond(dataset.fields, description)
    for start, table in _source_tables(dataset, description, added_fields):
        for name, column in columns.items():
            values = column.slice(start, len(table))
            if name in edited:
                place = table.column_names.index(copies[name])
                table = table.set_column(place, copies[name], values)
            else:
                table = table.append_column(
                    _unused_name(name, "index_", table.column_names), values
                )
        yield table


def _source_tables(
    dataset: Dataset, description: Mapping[str, Any], fields: list[str]
) -> Iterator[tuple[int, pa.Table]]:
    """Yield each row group's first row, and its source's rows with `fields` as more columns."""
    (store,) = dataset._view.stores
    if store.layout is not None and len(dataset) and not fields:
        sizes = store.blocks["raw_size"]
        for run in slices(run_edges(sizes.cumsum() // (4 * _GROUP_BYTES))):
            blocks = [store.table(n, None, None, None) for n in range(run.start, run.stop)]
            yield int(store.first_rows[run.start]), store.layout.as_given(pa.concat_tables(blocks))
        return
    for start, group in _sample_groups(dataset):
        table = rows.restore(group, description)
        for field in fields:
            values = pa.array([sample.get(field) for sample in group], pa.binary())
            table = table.append_column(_unused_name(field, "field_", table.column_names), values)
        yield start, table


def _tables_as_stored(dataset: Dataset, labelled: int) -> Iterator[pa.Table]:
    """Yield tables with the key, each field's bytes, and the index's columns."""
    columns = dataset.index()
    fields = dataset.fields
    if labelled <= len(columns) - columns["cls"].null_count:  # The index has them all, as numbers.
        fields = [field for field in fields if field != "cls"]
    names: list[str] = []
    for field in fields:
        names.append(_unused_name(field, "field_", [*columns.column_names, *names]))
    for start, group in _sample_groups(dataset):
        table = columns.slice(start, len(group))
        for place, (field, name) in enumerate(zip(fields, names, strict=True), 1):
            values = pa.array([sample.get(field) for sample in group], pa.binary())
            table = table.add_column(place, name, values)
        yield table


def _unused_name(name: str, prefix: str, taken: list[str]) -> str:
    while name in taken:
        name = prefix + name
    return name


def _write_parquet(tables: Iterator[pa.Table], path: str, overwrite: bool) -> None:
    def check_free() -> None:
        if os.path.lexists(path) and not overwrite:
            raise ConflictError(f"{path} exists. Choose another name, or give --overwrite.")

    check_free()
    draft = os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}.tmp")
    try:
        with _naming_write_errors(path):
            table = next(tables)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with pq.ParquetWriter(draft, table.schema, compression="zstd") as writer:
                writer.write_table(table)
                for table in tables:
                    writer.write_table(table)
            check_free()
            os.replace(draft, path)
    except pa.ArrowException as error:
        raise OptionError(
            f"Parquet cannot hold this dataset's columns ({error}). Export it to a folder."
        ) from None
    finally:
        with suppress(OSError):
            os.unlink(draft)


def _write_folder(dataset: Dataset, path: str, overwrite: bool) -> list[str]:
    names = FileNames()
    renamed, example = 0, ""
    with ExitStack() as stack:
        with _naming_write_errors(path):
            os.makedirs(path, exist_ok=True)
            root = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, root)
            # No hidden file is ever written, so those are not in the way.
            if not overwrite and any(not name.startswith(".") for name in os.listdir(root)):
                raise ConflictError(
                    f"{path} is not empty. Choose another folder, or give --overwrite to replace "
                    "the files in it that have a sample's name."
                )
        for stored in map(with_numbered_files, dataset._rows.samples()):
            key = stored.pop("__key__")
            sample = _as_files(key, stored)
            folders, files = names.of(key, list(sample))
            paths = ["/".join([*folders, file]) for file in files]
            with (
                _naming_write_errors(os.path.join(path, paths[0])),
                _open_folder(root, folders, path) as folder,
            ):
                for file, data in zip(files, sample.values(), strict=True):
                    _write_file(folder, file, data, overwrite)
            if paths != [f"{key}.{field}" for field in sample]:
                renamed += 1
                example = example or f"{key!r:.80} is in {paths[0]!r:.120}"
    note = f"Renamed {renamed:,} whose key is repeated, too long or no safe path: {example}."
    return [note] if renamed else []


def _as_files(key: str, fields: Sample) -> dict[str, Iterable[bytes]]:
    """Return each field's bytes in pieces. A segment is cut out, and named after its new format."""
    files: dict[str, Iterable[bytes]] = {}
    for field, value in fields.items():
        try:
            name, pieces = cutting.as_pieces(field, value)
        except SampleError as error:
            raise SampleError(f"Sample {key!r}: its {field} cannot be cut out: {error}.") from None
        is_taken = name != field and (name in fields or name in files)
        files[f"{field}.{name.rpartition('.')[2]}" if is_taken else name] = pieces
    return files


@contextmanager
def _open_folder(root: int, folders: list[str], path: str) -> Iterator[int]:
    """Make and open a folder below `root`, a step at a time and never through a link."""
    with ExitStack() as stack:
        folder = root
        for name in folders:
            path = os.path.join(path, name)
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=folder)
            try:
                folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            except NotADirectoryError:
                raise ConflictError(
                    f"{path} is a link or a file, where a folder is needed. Move it away."
                ) from None
            stack.callback(os.close, folder)
        yield folder


def _write_file(folder: int, name: str, data: Iterable[bytes], overwrite: bool) -> None:
    if overwrite:  # Removed rather than written through, in case it is a link.
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)
    with open(name, "xb", opener=partial(os.open, mode=0o666, dir_fd=folder)) as file:
        file.writelines(data)


@contextmanager
def _naming_write_errors(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"{path} cannot be written: {error.strerror or error}. "
            "Check the path, its permissions and the free space."
        ) from None
