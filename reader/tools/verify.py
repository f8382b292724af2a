"""Checking every file of a dataset against its manifest and its index."""

import gzip
import os
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shards.errors import CorruptError, NotFoundError, OptionError
from shards.format import blocks, codecs, images, index, manifest, tar
from shards.format.blocks import Sample
from shards.progress import progress_bar
from shards.threads import ReadingThreads

from ..dataset.store import Store
from ..plan.arrays import edges_of, run_edges, slices


class Verdict(NamedTuple):
    samples: int  # That were read and found sound.
    damage: list[str]


def verify(store: Store, *, decode: bool) -> Verdict:
    """Read everything once, going on after each fault. Pickles are never decoded."""
    found = store.manifest
    damage, sound = [], 0
    if found.content_id != manifest.combine(shard.digest for shard in found.shards):
        damage.append(f"{store.storage.url(manifest.NAME)}: its content id is not its shards'.")
    for file in (file for part in found.parts for file in (part.blocks, *part.index)):
        try:
            index.read_file(store.storage, file, [])
        except (CorruptError, NotFoundError) as error:
            damage.append(str(error))
    try:
        starts = edges_of(store.blocks["samples"])
    except (CorruptError, NotFoundError) as error:
        return Verdict(0, list(dict.fromkeys([*damage, str(error)])))
    threads = max(store.shard_storage.concurrency, os.cpu_count() or 1)
    _ = store.whole_shards
    with progress_bar(None) as bar, ReadingThreads(threads, "shards-verify") as pool:
        row, first = bar.add_task("blocks", total=len(store.blocks)), 0
        for part in found.parts:
            try:
                rows = index.read_part(store.storage, part, index.SAMPLE_SCHEMA.names)
            except (CorruptError, NotFoundError) as error:
                damage.append(str(error))
                rows = None
            low, high = starts.searchsorted([first, first + part.samples])
            spans = slices(run_edges(store.blocks["shard"][low:high]) + low)
            check = partial(_shard, store, rows, starts - first, decode)
            for span, verdict in zip(spans, pool.map(check, spans), strict=True):
                sound += verdict.samples
                damage += verdict.damage
                bar.update(row, advance=span.stop - span.start, refresh=True)
            first += part.samples
    return Verdict(sound, list(dict.fromkeys(damage)))


def _shard(
    store: Store, rows: pa.Table | None, starts: np.ndarray, decode: bool, span: slice
) -> Verdict:
    last = store.block(span.stop - 1)
    shard, storage = store.manifest.shards[last.shard], store.shard_storage
    url, damage, digests, sound = storage.url(shard.path), [], [], 0
    try:
        if (size := storage.size(shard.path)) != shard.size:
            damage.append(f"{url} has {size:,} bytes where the manifest says {shard.size:,}.")
        elif manifest.FOREIGN not in store.manifest.requires:
            ending = storage.read(shard.path, last.offset + last.size, 4096)
            if not _is_end_marker(ending, shard.compression):
                damage.append(f"{url} has a damaged end marker. Copy this shard again.")
    except NotFoundError as error:
        return Verdict(0, [str(error)])
    for number in range(span.start, span.stop):
        try:
            raw, samples = store.read(number)
        except CorruptError as error:
            damage.append(str(error))
            continue
        digests.append(manifest.digest(raw))
        indexed = None if rows is None else rows.slice(starts[number], len(samples)).to_pylist()
        for place, sample in enumerate(samples):
            faults = list(_faults(sample, indexed[place] if indexed else {}, decode))
            damage += [f"{url}: sample {sample['__key__']!r}: {fault}." for fault in faults]
            sound += not faults
    if not damage and manifest.combine(digests) != shard.digest:
        damage.append(f"{url} does not hold what the manifest's digest says.")
    return Verdict(sound, damage)


def _is_end_marker(stored: bytes, compression: str) -> bool:
    block = blocks.Block(0, 0, len(stored), len(tar.END_MARKER), 0, blocks.checksum(stored))
    try:
        return blocks.expand(stored, block, compression) == tar.END_MARKER
    except CorruptError:
        return False


def _faults(sample: Sample, row: dict[str, object], decode: bool) -> Iterator[str]:
    if row and row["key"] != sample["__key__"]:
        yield f"the index has the key {row['key']!r} in its place"
    main = images.main_field(sample)
    for field, data in sample.items() if decode else ():
        try:
            size = None if field == "__key__" else _decoded_size(field, data)
        except OptionError:  # A pickle.
            continue
        except Exception as error:  # Each decoder has errors of its own.
            yield f"field {field!r} cannot be decoded: {str(error).rstrip('.')}"
            continue
        if field == main and row.get("width") and size != (row["width"], row["height"]):
            yield f"field {field!r} does not decode to the size that the index has"


def _decoded_size(field: str, data: bytes) -> tuple[int, int] | None:
    while field.endswith(".gz"):
        field, data = field.removesuffix(".gz"), gzip.decompress(data)
    if images.is_image(field):
        return images.decode(data, None).size
    codecs.decode(field, data)
    return None
