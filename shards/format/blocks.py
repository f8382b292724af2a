"""A block: whole samples as tar bytes, compressed and checked by itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import xxhash
import zstandard

from shards.errors import CorruptError
from shards.format import keys, tar

Sample = dict[str, Any]

SUFFIXES = {"zstd": ".tar.zst", "none": ".tar"}
_FRAME_BYTES = 16 << 20


class Block(NamedTuple):
    """A row of the block table."""

    shard: int  # A position in the manifest's list of shards.
    offset: int
    size: int
    raw_size: int
    samples: int
    checksum: int


def checksum(data: bytes) -> int:
    """The checksum of a block as it is stored."""
    return xxhash.xxh3_64_intdigest(data)


def compress(raw: bytes, compression: str) -> bytes:
    """The stored form of some tar bytes."""
    if compression == "none":
        return raw
    compressor = zstandard.ZstdCompressor(level=_level_for(raw), write_content_size=True)
    view = memoryview(raw)
    starts = range(0, len(raw), _FRAME_BYTES)
    return b"".join(compressor.compress(view[start : start + _FRAME_BYTES]) for start in starts)


def _level_for(raw: bytes) -> int:
    """On JPEGs and the like, zstd's usual level takes five times as long to save 2%."""
    step = len(raw) // 8 + 1
    probe = b"".join(raw[at : at + 2048] for at in range(step // 2, len(raw), step))
    return 3 if len(zstandard.compress(probe, 1)) < 0.85 * len(probe) else -1


def expand(stored: bytes, block: Block, compression: str) -> bytes:
    """Check a stored block against its row in the block table, and return its tar bytes."""
    if len(stored) != block.size:
        raise CorruptError(f"it is cut short: {len(stored)} of {block.size} bytes")
    if checksum(stored) != block.checksum:
        raise CorruptError("it fails its checksum")
    raw = stored
    if compression == "zstd":
        # A stream with a limit, since `decompress` believes whatever size a frame declares.
        # A decompressor of its own, since one that threads share reports false corruption.
        stream = zstandard.ZstdDecompressor().stream_reader(stored, read_across_frames=True)
        try:
            raw = stream.read(block.raw_size + 1)
        except zstandard.ZstdError as error:
            raise CorruptError(f"it cannot be decompressed ({error})") from None
    if len(raw) != block.raw_size:
        raise CorruptError(f"it does not expand to the {block.raw_size} bytes in the index")
    return raw


@contextmanager
def naming(url: str, block: Block, foreign: bool) -> Iterator[None]:
    """Say which shard and block a fault lies in."""
    try:
        yield
    except CorruptError as error:
        advice = "Copy it again, or index the tars anew" if foreign else "Copy this shard again"
        raise CorruptError(
            f"{url}: the block at byte {block.offset} is damaged: {error}. {advice}."
        ) from None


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
