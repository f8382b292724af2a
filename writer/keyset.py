"""The keys written so far, in about 20 bytes each."""

from bisect import bisect_left
from collections.abc import Collection

import numpy as np
from xxhash import xxh3_64_intdigest

from shards.errors import SampleError


class KeySet:
    """Refuses a key that it has seen. Recent keys are kept whole, older ones as two 64-bit hashes.

    The first is Python's own, which a key already carries. So a KeySet must stay in its process.
    """

    def __init__(self) -> None:
        self._recent: set[str] = set()
        self._limit = 1 << 17
        self._first = np.empty(0, np.int64)  # Sorted.
        self._second = np.empty(0, np.uint64)
        # A bit for each value of the first hash's low bits, which spares most keys the search.
        self._sieve = bytes(1)
        self._mask = 0

    def add(self, key: str) -> None:
        bit = hash(key) & self._mask
        if key in self._recent or (self._sieve[bit >> 3] >> (bit & 7) & 1 and self._is_older(key)):
            raise _repeated(key)
        self._recent.add(key)
        if len(self._recent) > self._limit:
            self._age()

    def add_all(self, keys: list[str]) -> None:
        """The same as `add` for each, faster."""
        fresh = set(keys)
        if len(fresh) < len(keys) or not self._recent.isdisjoint(fresh) or self._any_older(fresh):
            for key in keys:
                self.add(key)
            return
        self._recent |= fresh
        if len(self._recent) > self._limit:
            self._age()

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


def _repeated(key: str) -> SampleError:
    return SampleError(f"The key {key!r} is repeated. Give each sample a key of its own.")
