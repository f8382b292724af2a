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
_ZSTD_LEVEL = 3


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
    compressor = zstandard.ZstdCompressor(level=_ZSTD_LEVEL, write_content_size=True)
    view = memoryview(raw)
    starts = range(0, len(raw), _FRAME_BYTES)
    return b"".join(compressor.compress(view[start : start + _FRAME_BYTES]) for start in starts)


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
    names, starts, ends = tar.members(raw)
    contents = [raw[start:end] for start, end in zip(starts, ends, strict=True)]
    found = None if foreign else _uniform(names, contents, count)
    if found is None:
        found = _mixed(names, contents, foreign)
    if len(found) != count:
        raise CorruptError(f"it holds {len(found)} samples where the index says {count}")
    return found


def _uniform(names: list[bytes], contents: list[bytes], count: int) -> list[Sample] | None:
    """The samples, a field at a time, if all have the same fields. Else None."""
    width, rest = divmod(len(names), count)
    if rest or not width:
        return None
    endings = ["." + _text(name).partition(".")[2] + "\0" for name in names[:width]]
    first, *others = (_text(b"\0".join(names[n::width])) + "\0" for n in range(width))
    stems = first.split(endings[0])[:-1]
    if len(stems) != count or first.count(".") != count * endings[0].count("."):
        return None
    if any(e.join(stems) + e != text for e, text in zip(endings[1:], others, strict=True)):
        return None
    field = endings[0][1:-1]
    found_keys = map(keys.unescape, stems) if "%" in first else stems
    pairs = zip(found_keys, contents[::width], strict=True)
    found: list[Sample] = [{"__key__": key, field: data} for key, data in pairs]
    for n in range(1, width):
        field = endings[n][1:-1]
        for sample, data in zip(found, contents[n::width], strict=True):
            sample[field] = data
    return found


def _mixed(names: list[bytes], contents: list[bytes], foreign: bool) -> list[Sample]:
    found: list[Sample] = []
    last = None
    for name, data in zip(map(_text, names), contents, strict=True):
        parts = keys.split_foreign(name) if foreign else name.partition(".")[::2]
        if parts is None:
            continue
        stem, field = parts
        if stem != last or field in found[-1]:
            found.append({"__key__": stem if foreign else keys.unescape(stem)})
            last = stem
        found[-1][field] = data
    return found


def _text(name: bytes) -> str:
    return name.decode(errors="replace")
