"""`shards index`: a manifest and an index for another writer's plain tars, where they lie."""

import posixpath
import uuid
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shards.checks import byte_size, choice, whole
from shards.errors import ConflictError, OptionError, SampleError, SourceError, StorageError
from shards.format import blocks, codecs, index, manifest, media, splits
from shards.storage import Entry, Location, Storage, listing, open_storage

from .files import archives, foreign, names, splitting
from .files.account import Account
from .files.exclusions import Exclusions
from .files.source_files import Files
from .jobs import engines
from .options import Options
from .output import media_fields
from .output.publish import Publication
from .output.shard import BLOCK_SIZE, Written
from .run import storage_of


class Indexing(NamedTuple):
    """What was indexed."""

    dataset: str
    data: str | None  # The `data` argument for `Dataset`, if the index is kept apart from the tars.
    samples: int
    tars: int
    notes: list[str]


def index_tars(
    src: Any,
    dst: Location | None = None,
    *,
    mode: str = "create",
    block_size: int | str = BLOCK_SIZE,
    workers: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[Indexing]:
    """Read each tar once, and publish an index in `dst`, or else in the tars' own folder.

    With several splits, each index goes into a folder of its split's name. `options` are convert's
    `split`, `splits`, `default_split` and `exclude`.
    """
    choice("mode", mode, ("create", "overwrite"))
    block_bytes = byte_size("block_size", block_size)
    workers = engines.cores() if workers is None else whole("workers", workers)
    wanted = Options(storage_options=storage_options, **options)
    place, data, entries, _, is_choice = listing.gather(src, storage_options)
    account = Account(wanted.exclude, data.url().rstrip("/") + "/")
    tars = {tar.name: tar for tar in _plain_tars(data, entries, account)}
    files = Files(storage=data, entries=[], options=wanted, account=account, is_choice=is_choice)
    with splitting.explaining_doubts():
        groups = splitting.by_split(files, tars, "shards")
    chosen = splits.select(groups, wanted.split)
    account.check(None if wanted.split is None else chosen)
    root = "".join(place) if dst is None else dst
    _check_destination(open_storage(root, storage_options), dst is not None, len(chosen) > 1)
    with ExitStack() as stack:
        pending = []
        for split in chosen:
            folder = split if len(chosen) > 1 else ""
            below = _split_folder(groups[split]) if dst is None and folder else ""
            destination = storage_of(root, below or folder, storage_options)
            inside = [
                tars[n]._replace(name=n.removeprefix(below and f"{below}/")) for n in groups[split]
            ]
            publication = Publication(destination, mode)
            stack.callback(publication.abandon)
            pending.append((publication, destination if below else data, inside))
        done = [_index_split(*each, block_bytes, workers, account.exclusions) for each in pending]
        for publication, _, _ in pending:
            publication.commit()
    return done


def _split_folder(tars: list[str]) -> str:
    """Return the folder of a split's tars if it is named after the split, or else ""."""
    folder = posixpath.commonpath([posixpath.dirname(name) for name in tars])
    split = splits.of_folder(posixpath.basename(folder))
    return folder if split and set(map(splits.of_path, tars)) == {split} else ""


def _index_split(
    publication: Publication,
    data: Storage,
    tars: list[Entry],
    block_bytes: int,
    workers: int,
    allowed: Exclusions,
) -> Indexing:
    """Read one split's tars, and prepare its index."""
    url = publication.storage.url()
    apart = url.rstrip("/") != data.url().rstrip("/")
    publication.requires = [manifest.FOREIGN] + [manifest.ELSEWHERE] * apart
    strays, empty = foreign.Leftovers(), []
    with ExitStack() as stack:
        read = partial(_index_tar, listing.seekable(data, tars, stack), block_bytes, allowed)
        for written, more in stack.enter_context(closing(engines.in_order(read, tars, workers))):
            strays.include(more)
            if written.shard.samples:
                publication.add(written)
            else:
                empty.append(written.shard.path)
    if not publication.samples:
        raise SourceError(
            f"{data.url(tars[0].name)} has no member named key.field, so there is no sample "
            "to index. Check the path."
        )
    notes = [f"Passed over {names.some(empty)}, without samples."] * bool(empty) + strays.notes()
    samples = publication.prepare().samples
    return Indexing(url, data.url() if apart else None, samples, len(tars) - len(empty), notes)


def _plain_tars(data: Storage, entries: list[Entry], account: Account) -> list[Entry]:
    tars = account.admit(data, [entry for entry in entries if archives.is_tar(entry.name)])
    account.exclusions.check()
    if not tars:
        raise SourceError(
            f"{data.url()} has no .tar file among {names.some([e.name for e in entries])}. "
            "Check the path, or use shards convert for other data."
        )
    for tar in tars:
        if not tar.name.lower().endswith(".tar"):
            raise _compressed_error(data.url(tar.name))
        if "\\" in tar.name or tar.name != tar.name.encode(errors="replace").decode():
            raise SourceError(f"A manifest cannot name {data.url(tar.name)!r}. Rename the file.")
    return sorted(tars, key=lambda tar: listing.natural(tar.name))


def _compressed_error(url: str) -> SourceError:
    return SourceError(
        f"{url} is compressed as a whole, so its blocks cannot be read where they lie. "
        "Use shards convert."
    )


def _check_destination(destination: Storage, is_given: bool, several: bool) -> None:
    if not is_given:
        _check_writable(destination)
    elif archives.is_tar(destination.url()):
        raise OptionError(
            f"DST is the folder for the index, but {destination.url()} is named like a tar. "
            "To index several tars, name their folder, or put a pattern in quotes."
        )
    if several and manifest.stored_if_present(destination) is not None:
        raise ConflictError(
            f"{destination.url()} holds one dataset, but the tars are of several splits. "
            "Pick one with --split, give --no-splits, or choose another DST."
        )


def _check_writable(destination: Storage) -> None:
    """Fail before all the tars are read, not after."""
    probe = f".{uuid.uuid4().hex}.tmp"
    try:
        with destination.create(probe):
            pass
    except StorageError as error:
        raise StorageError(
            f"The index cannot be kept beside the tars: {error} "
            "Name another place for it: shards index SRC DST."
        ) from None
    with suppress(StorageError):
        destination.delete(probe)


def _index_tar(
    data: Storage, block_bytes: int, allowed: Exclusions, tar: Entry
) -> tuple[Written, foreign.Leftovers]:
    url, strays = data.url(tar.name), foreign.Leftovers()
    rows, digests, batches = [], [], []
    fields: Counter[str] = Counter()
    with data.open(tar.name) as file:
        if archives.decompressed(file) is not file:
            raise _compressed_error(url)
        for offset, raw, keys in foreign.runs(file, url, block_bytes, strays, allowed):
            rows.append(
                blocks.Block(0, offset, len(raw), len(raw), len(keys), blocks.checksum(raw))
            )
            digests.append(manifest.digest(raw))
            samples = blocks.samples(raw, len(keys), foreign=True)
            fields.update(field for sample in samples for field in sample)
            indexed = list(map(_index_row, samples))
            named = set().union(*indexed)
            media_schema = pa.schema(
                {n: kind for n, kind in media.column_types(fields).items() if n in named}
            )
            batches.append(
                pa.Table.from_pylist(indexed, index.unify([index.SAMPLE_SCHEMA, media_schema]))
            )
    count = fields.pop("__key__", 0)
    shard = manifest.Shard(tar.name, "none", tar.size, tar.size, count, manifest.combine(digests))
    table = index.stack([index.SAMPLE_SCHEMA.empty_table(), *batches]).combine_chunks()
    return Written(shard, np.array(rows, index.BLOCK_ROW), table, dict(fields)), strays


def _index_row(sample: blocks.Sample) -> dict[str, Any]:
    """Make a sample's row in the index. A label or a file that cannot be read gives nulls."""
    row = {"key": sample["__key__"]}
    if "cls" in sample:
        with suppress(SampleError):
            row |= codecs.index_columns("cls", sample["cls"])
    for fields in media_fields.indexed_fields(tuple(sample)).values():
        row |= media_fields.columns_of({field: sample[field] for field in fields}, {})
    return row
