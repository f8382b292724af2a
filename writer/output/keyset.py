"""The keys written so far, in about 20 bytes each."""

from bisect import bisect_left
from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from shards.errors import SampleError

_SCANS = 32  # So many scans of the earlier keys take about as long as hashing them.
_AT_ONCE = 1 << 17


class KeySet:
    """Refuses a key that it has seen. Recent keys are kept whole, older ones as two 64-bit hashes.

    The first is Python's own, which a key already carries. So a KeySet must stay in its process.
    The `earlier` keys, of a dataset that is appended to, are hashed only if many new ones come.
    """

    def __init__(self, earlier: pa.ChunkedArray | None = None) -> None:
        self._earlier, self._scans = earlier, 0
        self._recent: set[str] = set()
        self._limit = 1 << 17
        self._first = np.empty(0, np.int64)  # Sorted.
        self._second = np.empty(0, np.uint64)
        # A bit for each value of the first hash's low bits, which spares most keys the search.
        self._sieve = bytes(1)
        self._mask = 0

    def add(self, key: str) -> None:
        if self._earlier is not None:
            self._scan(self._earlier, [key])
        bit = hash(key) & self._mask
        if key in self._recent or (self._sieve[bit >> 3] >> (bit & 7) & 1 and self._is_older(key)):
            raise _repeated(key)
        self._recent.add(key)
        if len(self._recent) > self._limit:
            self._age()

    def add_all(self, keys: list[str]) -> None:
        """The same as `add` for each, faster."""
        if self._earlier is not None:
            self._scan(self._earlier, keys)
        fresh = set(keys)
        if len(fresh) < len(keys) or not self._recent.isdisjoint(fresh) or self._any_older(fresh):
            for key in keys:
                self.add(key)
            return
        self._recent |= fresh
        if len(self._recent) > self._limit:
            self._age()

    def lookups(self) -> tuple[set[str], bytes, Callable[[str], bool]] | None:
        """What the core needs to add keys until the next `add`, or None while each needs a scan.

        These are the recent keys, the sieve, and the search for a key whose bit is set there.
        """
        return (self._recent, self._sieve, self._is_older) if self._earlier is None else None

    def _scan(self, earlier: pa.ChunkedArray, keys: list[str]) -> None:
        self._scans += 1
        if self._scans > _SCANS:
            self._earlier = None
            for start in range(0, len(earlier), _AT_ONCE):
                self.add_all(earlier[start : start + _AT_ONCE].to_pylist())
        elif len(found := earlier.filter(pc.is_in(earlier, pa.array(keys, pa.string())))):
            raise _repeated(found[0].as_py())

    def _is_older(self, key: str) -> bool:
        first = self._first.data  # Its items are plain ints, which NumPy's are not.
        at = bisect_left(first, hash(key))
        while at < len(first) and first[at] == hash(key):
            if self._second.item(at) == xxh3_64_intdigest(key.encode()):
                return True
            at += 1
        return False

    def _any_older(self, keys: Collection[str]) -> bool:
        """False only if none is."""
        if not len(self._first):
            return False
        first = np.sort(np.fromiter(map(hash, keys), np.int64))
        return bool((self._first.take(self._first.searchsorted(first), mode="clip") == first).any())

    def _age(self) -> None:
        keys, self._recent = list(self._recent), set()
        first = np.fromiter(map(hash, keys), np.int64)
        second = np.fromiter(map(xxh3_64_intdigest, map(str.encode, keys)), np.uint64)
        order = first.argsort()
        at = self._first.searchsorted(first[order])
        self._first = np.insert(self._first, at, first[order])
        self._second = np.insert(self._second, at, second[order])
        self._limit = max(self._limit, len(self._first) // 16)  # Keeps these merges linear in all.
        bits = 1 << len(self._first).bit_length() + 4
        if self._mask != bits - 1:
            self._mask, self._sieve, first = bits - 1, bytes(bits // 8), self._first
        sieve, places = np.frombuffer(self._sieve, np.uint8).copy(), first & self._mask
        np.bitwise_or.at(sieve, places >> 3, (1 << (places & 7)).astype(np.uint8))
        self._sieve = sieve.tobytes()


class RowNumbers:
    """Keys of nine digits from `first` on, as the rows of a table have them, in a byte each."""

    def __init__(self, first: int) -> None:
        self._first, self._seen = first, np.zeros(0, bool)

    def add_all(self, keys: pa.ChunkedArray) -> pa.ChunkedArray:
        """Refuse any such key that has come before, and give the keys of other kinds."""
        is_number = pc.match_substring_regex(keys, r"^[0-9]{9}$")
        numbers = pc.if_else(is_number, keys, "-1").cast(pa.int64()).to_numpy()
        is_own = numbers >= self._first
        places, counts = np.unique(numbers[is_own], return_counts=True)
        places -= self._first
        if len(places) and places[-1] >= len(self._seen):
            known, self._seen = self._seen, np.zeros(2 * places[-1] + 1, bool)
            self._seen[: len(known)] = known
        for place in places[self._seen[places] | (counts > 1)]:
            raise _repeated(f"{place + self._first:09d}")
        self._seen[places] = True
        return keys.filter(~is_own)


def _repeated(key: str) -> SampleError:
    return SampleError(f"The key {key!r} is repeated. Give each sample a key of its own.")
