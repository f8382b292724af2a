"""Checking every file of a dataset against its manifest and its index."""

import gzip
import os
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shards.checks import warn_once
from shards.errors import CorruptError, ForbiddenError, NotFoundError, OptionError, SampleError
from shards.format import (
    blocks,
    codecs,
    images,
    index,
    manifest,
    media,
    sounds,
    tar,
    versions,
    videos,
)
from shards.format.blocks import Sample
from shards.format.columnar import Layout
from shards.format.recordings import framing
from shards.format.recordings.excerpt import Excerpt
from shards.progress import progress_bar
from shards.threads import ReadingThreads

from ..dataset.block_reader import BlockReader
from ..dataset.store import Store
from ..order.arrays import edges_of, run_edges, slices


class Verdict(NamedTuple):
    """What a check of a whole dataset has found."""

    samples: int  # How many were read and found intact.
    damage: list[str]  # A message for each fault.


def verify(store: Store, *, decode: bool) -> Verdict:
    """Read everything once, going on after each fault. Pickles are never decoded."""
    found = store.manifest
    damage, intact = [], np.ones(found.samples, bool)
    if found.content_id != manifest.content_id(found.shards, found.parts):
        damage.append(f"{store.storage.url(manifest.NAME)}: its content id is not its shards'.")
    damage += _faults_of_copy(store)
    for file in manifest.index_files(found):
        try:
            index.read_file(store.storage, file, [])
        except (CorruptError, NotFoundError) as error:
            damage.append(str(error))
    try:
        readers = {None: store.sample_reader} | {f: store.field_reader(f) for f in store.layers}
    except (CorruptError, NotFoundError) as error:
        return Verdict(0, list(dict.fromkeys([*damage, str(error)])))
    sizes = store.sample_blocks["samples"]
    starts = edges_of(sizes)
    threads = max(store.sample_reader.storage.concurrency, os.cpu_count() or 1)
    total = sum(np.count_nonzero(reader.table["samples"]) for reader in readers.values())
    with progress_bar(None) as bar, ReadingThreads(threads, "shards-verify") as pool:
        row = bar.add_task("blocks", total=int(total))
        for part, span in zip(found.parts, index.blocks_by_part(found.parts, sizes), strict=True):
            try:
                rows = index.read_part(store.storage, part, index.SAMPLE_SCHEMA.names)
            except (CorruptError, NotFoundError) as error:
                damage.append(str(error))
                rows = None
            part_rows = slice(starts[span.start], starts[span.stop])
            for field, reader in readers.items():
                present = None if field is None else store.layers[field].present[part_rows]
                if rows is not None and field is not None:
                    rows = rows.select(["key"])  # The other columns describe the samples' own.
                numbers = np.flatnonzero(reader.table["samples"][span]) + span.start
                shards = [numbers[run] for run in slices(run_edges(reader.table["shard"][numbers]))]
                layout = store.layout if field is None else None
                first_rows = starts - part_rows.start
                check = _Check(reader, layout, rows, first_rows, present, intact[part_rows], decode)
                for each, faults in zip(shards, pool.map(check.shard, shards), strict=True):
                    damage += faults
                    bar.update(row, advance=len(each), refresh=True)
    return Verdict(int(intact.sum()), list(dict.fromkeys(damage)))


def _faults_of_copy(store: Store) -> list[str]:
    """Compare the manifest with its version's copy, from which a lost one is restored.

    The copy may be absent.
    """
    try:
        copy = versions.read_copy(store.storage, store.version)
    except CorruptError as error:
        return [str(error)]
    except (NotFoundError, ForbiddenError):  # Some servers answer so for a file that they lack.
        return []
    if store.manifest.checksum is None or copy == store.manifest:  # Without one, it is hand-made.
        return []
    name = store.storage.url(versions.name_of(store.version))
    return [f"{name} differs from the manifest. Copy the manifest to that name."]


class _Check(NamedTuple):
    """The check of one part's samples, or of one of its computed fields."""

    reader: BlockReader
    layout: Layout | None  # If its blocks are columnar.
    rows: pa.Table | None  # The part's index, unless it is damaged.
    starts: np.ndarray  # The first row of each block, counted from the part's.
    present: np.ndarray | None  # Which rows have the computed field.
    intact: np.ndarray  # A mark for each row, which is cleared when a fault is found.
    decode: bool

    def shard(self, numbers: np.ndarray) -> list[str]:
        """Check the shard that has these blocks, and return its faults.

        1. Check its files' sizes, its end marker, and its directory of recordings.
        2. Read each block, and compare its samples with their rows of the index.
        3. If all is well so far, compare its digest with the manifest's.
        """
        reader, storage = self.reader, self.reader.storage
        last = blocks.Block(*reader.table[numbers[-1]].item())
        shard = reader.shards[last.shard]
        url, damage, digests = storage.url(shard.path), [], []
        shelf, recording_faults = framing.plain_shelf(storage, shard), dict[object, str]()
        try:
            damage += [
                f"{storage.url(file.path)} has {size:,} bytes, but should have {file.size:,}."
                for file in shard.files
                if (size := storage.size(file.path)) != file.size
            ]
            if not damage and not reader.foreign and shard.patches is None:
                before = shard.recordings.directory if shard.recordings else last
                ending = storage.read(shard.path, before.offset + before.size, 4096)
                if not _is_end_marker(ending, shard.compression):
                    damage.append(f"{url} has a damaged end marker. Copy this shard again.")
            if shard.recordings:
                shelf.check_directory()
        except (NotFoundError, CorruptError) as error:
            for number in numbers.tolist():
                self.intact[self._rows_of(number)] = False
            return [*damage, str(error)]
        samples_in = partial(blocks.samples, foreign=reader.foreign)
        parse = samples_in if self.layout is None else self.layout.decode
        for number in numbers.tolist():
            block_rows = self._rows_of(number)
            try:
                raw, samples = reader.read(number, parse)
                if shard.recordings:
                    samples = [shelf.resolved(sample) for sample in samples]
            except CorruptError as error:
                damage.append(str(error))
                self.intact[block_rows] = False
                continue
            digests.append(manifest.digest(raw))
            span = slice(block_rows[0], block_rows[-1] + 1)
            if self.layout is not None:
                keys = None if self.rows is None else self.rows["key"][span]
                if keys is not None and not keys.equals(self.layout.keys(samples)):
                    damage.append(f"{url}: the index has other keys than block {number:,} has.")
                    self.intact[block_rows] = False
                continue
            indexed: list[dict[str, object]] = [{}] * len(block_rows)
            if self.rows is not None:
                indexed = self.rows[span].take(block_rows - span.start).to_pylist()
            for row, sample, values in zip(block_rows, samples, indexed, strict=True):
                if faults := _faults_of_recordings(sample, recording_faults, self.decode):
                    damage += faults
                    self.intact[row] = False
                for fault in faults_of_sample(sample, values, self.decode):
                    damage.append(f"{url}: sample {sample['__key__']!r}: {fault}.")
                    self.intact[row] = False
        patched = shard.patches is not None
        found = (
            blocks.patched_digest(reader.table[numbers]) if patched else manifest.combine(digests)
        )
        if not damage and found != shard.digest:
            damage.append(f"{url} does not hold what the manifest's digest says.")
        return damage

    def _rows_of(self, block: int) -> np.ndarray:
        rows = np.arange(*self.starts[block : block + 2])
        return rows if self.present is None else rows[self.present[rows]]


def _is_end_marker(stored: bytes, compression: str) -> bool:
    block = blocks.Block(0, 0, len(stored), len(tar.END_MARKER), 0, blocks.checksum(stored))
    try:
        return blocks.expand(stored, block, compression) == tar.END_MARKER
    except CorruptError:
        return False


def _faults_of_recordings(sample: Sample, known: dict[object, str], decode: bool) -> list[str]:
    """Check the recordings that a sample refers to. `known` keeps each one's fault, or ""."""
    found = [value.recording for value in sample.values() if isinstance(value, Excerpt)]
    for recording in (each for each in found if each.identity not in known):
        assert isinstance(recording, framing.StoredRecording)
        known[recording.identity] = ""
        try:
            recording.check()
            if decode:
                Excerpt(recording).check_all()
        except CorruptError as error:
            known[recording.identity] = str(error)
        except SampleError as error:
            known[recording.identity] = f"{recording.url} cannot be decoded: {error}."
        except OptionError as error:
            warn_once(f"Sounds or videos are not decoded. {error}")
    return [fault for recording in found if (fault := known[recording.identity])]


def faults_of_sample(sample: Sample, row: dict[str, object], decode: bool) -> Iterator[str]:
    """Yield how a sample differs from its row of the index, if given, or fails to decode."""
    if row and row["key"] != sample["__key__"]:
        yield f"the index has the key {row['key']!r} in its place"
    main = media.IMAGE.main_field(sample)
    for field, data in sample.items() if decode else ():
        try:
            size = _decoded_size(field, data) if isinstance(data, bytes) else None
        except OptionError as error:
            if media.of_field(field):  # Or else it is a pickle.
                warn_once(f"Sounds or videos are not decoded. {error}")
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
        return images.check_all(data)
    if media.AUDIO.holds(field):
        sounds.check_all(data)
    elif media.VIDEO.holds(field):
        videos.check_all(data)
    codecs.decode(field, data)
    return None
