"""Recordings as they lie in a shard: outside its blocks, as many frames with a checksum each.

In the place of such a field, a block has a small *reference*. The shard's *directory* leads from
that to the recording's *outline*, which lists the frames. docs/format.md has the details.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, NamedTuple, TypeVar, cast

import msgspec
import numpy as np
import xxhash

from shards.errors import CorruptError
from shards.format import blocks, index, keys, limits, manifest, media, tar
from shards.format.blocks import Block, Sample
from shards.format.lazy_bytes import PAGE_BYTES, LazyBytes
from shards.format.manifest import Count, Extent, Shard
from shards.lazy import cached_property
from shards.storage import Storage

from .excerpt import Excerpt, Recording, Span, among
from .outline import Outline

T = TypeVar("T")
# Takes a shard, a block table, a run of its rows and a usage meter. Gives those rows' stored bytes,
# checked.
Fetch = Callable[[Shard, np.ndarray, slice, Any], bytes]

MARK = "__"  # Before a field's name, it names the member with that field's reference.

_FOLDER = "__recordings__"  # Readers of WebDataset pass over such a name.
_RECENT_BYTES = 32 << 20
_recent_members: dict[Extent, Any] = {}  # The latest directories and outlines, the oldest first.


class Reference(msgspec.Struct, frozen=True, omit_defaults=True):
    recording: str  # Its id: a digest of its member's name and bytes.
    start: float | None = None
    end: float | None = None
    channels: tuple[int, ...] | None = None


class _Entry(msgspec.Struct, frozen=True):
    """A recording in the directory."""

    name: str  # Of its member.
    size: Annotated[int, msgspec.Meta(ge=1, le=limits.SAMPLE_BYTES)]
    outline: Extent


class _Frames(msgspec.Struct, frozen=True):
    """A recording's frames, with its outline."""

    offset: Count
    sizes: bytes
    checksums: bytes
    outline: Outline


def field_of(member: str) -> str:
    """The field that a block's member holds, or refers to."""
    return member if member == "__key__" else member.removeprefix(MARK)


def _member_name(key: str, field: str, excerpt: Excerpt) -> str:
    return f"{keys.escaped([excerpt.name or key])[0]}.{field}"


class RecordingWriter:
    """Adds recordings to an open shard. `append` takes stored bytes, and gives their offset."""

    def __init__(self, append: Callable[[bytes], int], compression: str) -> None:
        self._append, self._compression = append, compression
        self._directory: dict[str, _Entry] = {}
        self._ids: dict[tuple[str, object], str] = {}
        self._has_segments = False
        self.raw_size = 0

    def reference(self, key: str, field: str, excerpt: Excerpt) -> bytes:
        """Write a field's recording unless it is there, and return the block's reference to it."""
        id = self._write_once(_member_name(key, field, excerpt), excerpt.recording)
        self._has_segments |= excerpt.span is not None
        return msgspec.json.encode(Reference(id, *excerpt.span or ()))

    def copy(self, shelf: "Shelf", samples: Iterable[Sample]) -> None:
        """Write the recordings of another shard to which some of a block's samples refer."""
        for sample in map(shelf.resolved, samples):
            for value in among(sample.values()):
                self._write_once(cast(StoredRecording, value.recording).name, value.recording)
                self._has_segments |= value.span is not None

    def has(self, key: str, field: str, excerpt: Excerpt) -> bool:
        """Whether the recording of a sample's field has been written."""
        return (_member_name(key, field, excerpt), excerpt.recording.identity) in self._ids

    def _write_once(self, name: str, recording: Recording) -> str:
        """Write a recording as a member of this name, unless it is there, and give its id."""
        if (known := self._ids.get((name, recording.identity))) is not None:
            return known
        outline, hashed = recording.outline, _id_hasher(name)
        header = self._add(tar.header(name.encode(), recording.size))
        sizes, checksums = [], []
        for page in recording.lazy_bytes().pages():
            hashed.update(page)
            frame = self._add(page.ljust(tar.padded(len(page)), b"\0"))
            sizes.append(frame.size)
            checksums.append(int(frame.checksum, 16))
        packed = np.array(sizes, "<u4").tobytes(), np.array(checksums, "<u8").tobytes()
        id = self._ids[name, recording.identity] = hashed.hexdigest()
        frames = _Frames(header.offset + header.size, *packed, outline)
        self._directory[id] = _Entry(name, recording.size, self._add_member(id, frames))
        return id

    def finish(self) -> manifest.Recordings | None:
        """Write the directory, if there is any recording, and give the manifest's entry."""
        if not self._directory:
            return None
        size = sum(entry.size for entry in self._directory.values())
        directory = self._add_member("directory", self._directory)
        return manifest.Recordings(size, self._has_segments, directory)

    def _add_member(self, name: str, value: Any) -> Extent:
        return self._add(tar.pack([f"{_FOLDER}/{name}".encode()], [msgspec.msgpack.encode(value)]))

    def _add(self, raw: bytes) -> Extent:
        stored = blocks.compress(raw, self._compression)
        self.raw_size += len(raw)
        return Extent(self._append(stored), len(stored), len(raw), xxhash.xxh3_64_hexdigest(stored))


@dataclass(frozen=True)
class PlainFetch:
    """A Fetch without a cache."""

    storage: Storage

    def __call__(self, shard: Shard, table: np.ndarray, run: slice, meter: Any) -> bytes:
        rows = list(map(Block._make, table[run].tolist()))
        stored = self.storage.read(shard.path, rows[0].offset, sum(row.size for row in rows))
        for row in rows:
            with blocks.naming(self.storage, shard, row):
                blocks.check(memoryview(stored)[row.offset - rows[0].offset :][: row.size], row)
        return stored


class Shelf(NamedTuple):
    """The recordings of one shard."""

    shard: Shard
    url: str  # Of the shard, for messages.
    fetch: Fetch

    def resolved(self, sample: Sample, meter: Any = None) -> Sample:
        """Replace each reference in a block's sample by an Excerpt, and sort its fields."""
        found = {"__key__": sample["__key__"]}
        for member in sorted(sample.keys() - found.keys(), key=field_of):
            value, field = sample[member], field_of(member)
            found[field] = value if field == member else self.excerpt(field, value, meter)
        return found

    def excerpt(self, field: str, data: bytes, meter: Any = None) -> Excerpt:
        """Return the Excerpt that a field's reference stands for."""
        try:
            id, start, end, channels = msgspec.structs.astuple(_REFERENCE.decode(data))
            entry, medium = self.directory(meter)[id], media.of_field(field)
        except (msgspec.MsgspecError, KeyError):
            medium = None
        if medium not in media.RECORDED or (start is None) != (end is None):
            raise self.damaged(f"the field {field!r} refers to no recording in it")
        recording = StoredRecording(medium, self, id, entry)
        if start is None:
            return Excerpt(recording)
        name = keys.unescape(entry.name.partition(".")[0])
        return Excerpt(recording, Span(start, end, channels), name)

    def directory(self, meter: Any = None) -> dict[str, _Entry]:
        return self.cached_member(self._extent, dict[str, _Entry], meter)

    def check_directory(self) -> None:
        """Read it anew, and raise CorruptError if it is damaged."""
        self.read_member(self._extent, dict[str, _Entry])

    @property
    def _extent(self) -> Extent:
        assert self.shard.recordings is not None
        return self.shard.recordings.directory

    def cached_member(self, extent: Extent, kind: type[T], meter: Any) -> T:
        """Read a directory or an outline, unless the process still has it."""
        if (value := _recent_members.pop(extent, None)) is None:
            value = self.read_member(extent, kind, meter)
            room = _RECENT_BYTES - extent.raw_size
            for earlier in reversed(list(_recent_members)):
                if (room := room - earlier.raw_size) < 0:
                    _recent_members.pop(earlier, None)
        _recent_members[extent] = value
        return value

    def read_member(self, extent: Extent, kind: type[T], meter: Any = None) -> T:
        offset, size, raw_size, checksum = msgspec.structs.astuple(extent)
        table = np.array([(0, offset, size, raw_size, 1, int(checksum, 16))], index.BLOCK_ROW)
        raw = self.read(table, slice(None), meter)
        try:
            _, (start,), (end,) = tar.members(raw, 0)
            return msgspec.msgpack.decode(memoryview(raw)[start:end], type=kind)
        except (CorruptError, ValueError, msgspec.MsgspecError) as error:
            raise self.damaged(f"byte {offset:,} starts no list of recordings ({error})") from None

    def read(self, table: np.ndarray, run: slice, meter: Any) -> bytes:
        """Read the tar bytes of a run of frames."""
        stored, size = self.fetch(self.shard, table, run, meter), int(table["raw_size"][run].sum())
        try:
            return bytes(blocks.decompress_briefly(stored, size, self.shard.compression))
        except CorruptError as error:
            raise self.damaged(f"at byte {table['offset'][run][0]:,}, {error}") from None

    def damaged(self, fault: str) -> CorruptError:
        return CorruptError(f"{self.url} is damaged: {fault}. Copy this shard again.")


_REFERENCE = msgspec.json.Decoder(Reference)


class StoredRecording(Recording):
    """A recording in a shard. It is small, and can be sent to another process."""

    def __init__(self, medium: Any, shelf: Shelf, id: str, entry: _Entry) -> None:
        self.medium, self._shelf, self._entry = medium, shelf, entry
        self.identity, self.name = id, entry.name

    @property
    def url(self) -> str:
        """Its shard and its member, for messages."""
        return f"{self._shelf.url}: {self.name!r}"

    @property
    def size(self) -> int:
        return self._entry.size

    @property
    def outline(self) -> Outline:  # type: ignore[override]
        return self._frames(None).outline

    def fetch_outline(self, meter: Any) -> None:
        self._frames(meter)

    def data(self, meter: Any = None) -> LazyBytes:
        return _FramedBytes(self._shelf, partial(self._frames, meter), self.size, meter)

    def check(self) -> None:
        """Read all of it anew, and raise CorruptError unless it is what its id says."""
        frames = partial(self._shelf.read_member, self._entry.outline, _Frames)
        hashed = _id_hasher(self.name)
        for page in _FramedBytes(self._shelf, frames, self.size, None).pages():
            hashed.update(page)
        if hashed.hexdigest() != self.identity:
            raise self._shelf.damaged(f"the recording {self.name!r} is not what its id says")

    def _frames(self, meter: Any) -> _Frames:
        return self._shelf.cached_member(self._entry.outline, _Frames, meter)


class _FramedBytes(LazyBytes):
    """A stored recording's bytes, with a page for each frame.

    The list of frames is read only when one of them has to be fetched.
    """

    def __init__(self, shelf: Shelf, frames: Callable[[], _Frames], size: int, meter: Any) -> None:
        super().__init__(size)
        self._shelf, self._frames, self._meter = shelf, frames, meter

    @cached_property
    def _table(self) -> np.ndarray:
        frames, count = self._frames(), -(-len(self) // PAGE_BYTES)
        if (len(frames.sizes), len(frames.checksums)) != (4 * count, 8 * count):
            raise self._shelf.damaged("a recording has another number of frames than it needs")
        table = np.zeros(count, index.BLOCK_ROW)
        table["size"] = sizes = np.frombuffer(frames.sizes, "<u4")
        table["offset"] = frames.offset + sizes.cumsum(dtype=np.int64) - sizes
        table["checksum"], table["samples"] = np.frombuffer(frames.checksums, "<u8"), 1
        table["raw_size"] = PAGE_BYTES
        table["raw_size"][-1] = tar.padded(len(self) - (count - 1) * PAGE_BYTES)
        return table

    def _fetch(self, pages: range) -> list[bytes]:
        raw = self._shelf.read(self._table, slice(pages.start, pages.stop), self._meter)
        size = min(len(raw), len(self) - pages.start * PAGE_BYTES)
        return [raw[at : min(at + PAGE_BYTES, size)] for at in range(0, size, PAGE_BYTES)]


def _id_hasher(name: str) -> Any:
    """Start the hash that gives a recording's id, once it has been fed the recording's bytes."""
    return xxhash.xxh3_128(name.encode() + b"\0")


def plain_shelf(storage: Storage, shard: Shard) -> Shelf:
    """Return a shard's recordings without a cache, for code that reads each byte once."""
    return Shelf(shard, storage.url(shard.path), PlainFetch(storage))
