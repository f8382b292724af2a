"""The names of the shards and index files that we write, and telling them from anybody else's."""

import re
import secrets
from collections.abc import Iterable, Iterator
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from shards.errors import NotFoundError
from shards.format import index, tar
from shards.storage import Storage

_NUMBERED = re.compile(
    r"^(?:shard|field|index|blocks|origins|extents)-(\d{6,18})(?:_\d+)*(?:-\d+)?\.(?:tar|tar\.zst|parquet)$",
    re.MULTILINE,
)


def attempts(plain: bool) -> Iterator[int]:
    """Yield suffixes to try on a file's name until one is free. 0 stands for no suffix.

    If `plain`, they count up from 0. Otherwise they are random, so that no rival can pick the same
    name.
    """
    return count() if plain else iter(lambda: secrets.randbelow(10**15) + 1, None)


def number_of(name: str) -> int:
    """Return the number in the name of a shard or an index file, or -1 for any other name."""
    match = _NUMBERED.fullmatch(name)
    return int(match[1]) if match else -1


def numbers_of(names: Iterable[str]) -> list[int]:
    """Return the numbers of the shards and index files among some names."""
    return [number for number in map(number_of, names) if number >= 0]


def next_number(names: Iterable[str]) -> int:
    """Return the lowest number that is above those of all these names."""
    return max(map(int, _NUMBERED.findall("\n".join(names))), default=-1) + 1


def is_ours(storage: Storage, name: str) -> bool:
    """Whether we wrote a file, by its contents, since other programs use the same names."""
    try:
        with storage.open(name) as file:
            if name.endswith(".parquet"):
                return index.MARK.items() <= (pq.read_schema(file).metadata or {}).items()
            unpacked = zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
            start = (unpacked if name.endswith(".zst") else file).read(tar.RECORD)
            return tar.is_ours(start)
    except (NotFoundError, pa.ArrowException, zstandard.ZstdError):
        return False
