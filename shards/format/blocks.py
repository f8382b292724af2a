"""A block: whole samples as tar bytes, compressed and checked by itself."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import xxhash
import zstandard

from shards.errors import CorruptError
from shards.format import keys, tar
from shards.format.manifest import Shard, digest
from shards.storage import Storage

Sample = dict[str, Any]
Bytes = bytes | memoryview

SUFFIXES = {"zstd": ".tar.zst", "none": ".tar"}
_FRAME_BYTES = 16 << 20
_SCRATCH_BYTES = 4 << 20


class _Scratch(threading.local):
    """What a thread uses again for each block, since new memory costs a fault for every page."""

    def __init__(self) -> None:
        # A decompressor that threads share would report false corruption.
        self.decompressor = zstandard.ZstdDecompressor()
        self.memory = memoryview(np.empty(_SCRATCH_BYTES, np.uint8).data)


_scratch = _Scratch()


class Block(NamedTuple):
    """A row of the block table."""

    shard: int  # A position in the manifest's list of shards.
    offset: int
    size: int
    raw_size: int
    samples: int
    checksum: int


def checksum(data: Bytes) -> int:
    """The checksum of a block as it is stored."""
    return xxhash.xxh3_64_intdigest(data)


def compress(raw: bytes, compression: str) -> bytes:
    """The stored form of some tar bytes."""
    return compression_of(raw, compression)()


def compression_of(raw: bytes, compression: str) -> Callable[[], bytes]:
    """Choose the settings for some tar bytes now, and give the call that compresses them."""
    if compression == "none":
        return lambda: raw
    settings, view = _settings_for(raw), memoryview(raw)

    def compressed() -> bytes:
        compressor = zstandard.ZstdCompressor(compression_params=settings)
        starts = range(0, len(raw), _FRAME_BYTES)
        return b"".join(compressor.compress(view[at : at + _FRAME_BYTES]) for at in starts)

    return compressed


def pack(samples: Sequence[Sample]) -> bytes:
    """The tar bytes of samples that have "__key__" and bytes by field. `samples` reads them."""
    fields = [tuple(sorted(sample.keys() - {"__key__"})) for sample in samples]
    contents = [sample[name] for sample, own in zip(samples, fields, strict=True) for name in own]
    return tar.pack_samples(keys.escaped([s["__key__"] for s in samples]), fields, contents)


def _settings_for(raw: bytes) -> zstandard.ZstdCompressionParameters:
    """zstd's usual level, unless a probe shows that the bytes are compressed already."""
    step = len(raw) // 8 + 1
    probe = b"".join(raw[at : at + 2048] for at in range(step // 2, len(raw), step))
    level, tuning = 3, {}
    if len(zstandard.compress(probe, 1)) >= 0.85 * len(probe):
        level = -1  # On JPEGs and the like, level 3 takes five times as long to save 2%.
    elif len(raw) <= 1 << 20:
        # Tables that fit the processor's cache save a fifth of the time, for 3% more bytes.
        tuning = {"hash_log": 15, "chain_log": 14, "min_match": 6}
    return zstandard.ZstdCompressionParameters.from_level(
        level, source_size=min(len(raw), _FRAME_BYTES), write_content_size=1, **tuning
    )


def expand(stored: bytes, block: Block, compression: str) -> bytes:
    """Check a stored block against its row in the block table, and return its tar bytes."""
    check(stored, block)
    return bytes(decompress_briefly(stored, block.raw_size, compression))


def check(stored: Bytes, block: Block) -> None:
    """Raise CorruptError unless these are the bytes that a row of the block table describes."""
    if len(stored) != block.size:
        raise CorruptError(f"it is cut short: {len(stored)} of {block.size} bytes")
    if checksum(stored) != block.checksum:
        raise CorruptError("it fails its checksum")


def decompress_briefly(stored: bytes, raw_size: int, compression: str, limit: int = 0) -> Bytes:
    """The tar bytes of consecutive checked blocks, which last until this thread's next call.

    With a `limit`, the result may hold only that many bytes from the start.
    """
    raw: Bytes = stored
    if compression == "zstd":
        # A stream with a limit, since `decompress` believes whatever size a frame declares.
        size = limit if 0 < limit < raw_size else raw_size + 1
        stream = _scratch.decompressor.stream_reader(stored, read_across_frames=True)
        try:
            if size <= _SCRATCH_BYTES:
                raw = _scratch.memory[: stream.readinto(_scratch.memory[:size])]
            else:
                raw = stream.read(size)
        except zstandard.ZstdError as error:
            raise CorruptError(f"it cannot be decompressed ({error})") from None
        if len(raw) == size < raw_size:
            return raw
    if len(raw) != raw_size:
        raise CorruptError(f"it does not expand to the {raw_size} bytes in the index")
    return raw


@contextmanager
def naming(storage: Storage, shard: Shard, block: Block, foreign: bool = False) -> Iterator[None]:
    """Say which shard and block a fault lies in."""
    try:
        yield
    except CorruptError as error:
        advice = "Copy it again, or index the tars anew" if foreign else "Copy this shard again"
        path, offset = place_of(shard, block.offset)
        raise CorruptError(
            f"{storage.url(path)}: the block at byte {offset} is damaged: {error}. {advice}."
        ) from None


def read(
    storage: Storage, shard: Shard, block: Block, foreign: bool = False
) -> tuple[bytes, bytes]:
    """Fetch and check one block, and give it as it is stored and as tar bytes."""
    stored = storage.read(*place_of(shard, block.offset), block.size)
    with naming(storage, shard, block, foreign):
        return stored, expand(stored, block, shard.compression)


def place_of(shard: Shard, offset: int) -> tuple[str, int]:
    """The file in which an offset of the block table lies, and the offset there."""
    *earlier, last = shard.files
    for file in earlier:
        if offset < file.size:
            return file.path, offset
        offset -= file.size
    return last.path, offset


def patched_digest(table: np.ndarray) -> str:
    """The digest of a patched shard with these blocks, which takes no reading of them."""
    return digest(table["checksum"].astype("<u8").tobytes())


def samples(raw: bytes, count: int, *, foreign: bool = False) -> list[Sample]:
    """The `count` samples in a block's tar bytes, each with "__key__" and bytes by field."""
    found: list[Sample] = []
    last = None
    for name, start, end in zip(*tar.members(raw, count), strict=True):
        text = name.decode(errors="replace")
        parts = keys.split_foreign(text) if foreign else text.partition(".")[::2]
        if parts is None:
            continue
        stem, field = parts
        if stem != last or field in found[-1]:
            found.append({"__key__": stem if foreign or "%" not in stem else keys.unescape(stem)})
            last = stem
        found[-1][field] = raw[start:end]
    if len(found) != count:
        raise CorruptError(f"it holds {len(found)} samples where the index says {count}")
    return found
