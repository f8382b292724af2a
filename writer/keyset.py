"""The keys written so far, in about 20 bytes each."""

from collections.abc import Collection

import numpy as np
from xxhash import xxh3_128_digest, xxh3_128_intdigest

from shards.errors import SampleError


class KeySet:
    """Refuses a key that it has seen. Recent keys are kept whole, older ones as 128-bit hashes."""

    def __init__(self) -> None:
        self._recent: set[str] = set()
        self._limit = 1 << 17
        self._high = np.empty(0, np.uint64)  # The hashes' first halves, sorted.
        self._low = np.empty(0, np.uint64)
        # A bit for each value of the hashes' first bits, which spares most keys the search.
        self._sieve = b""
        self._shift = 0

    def add(self, key: str) -> None:
        if key in self._recent:
            raise _repeated(key)
        if self._sieve:
            hashed = xxh3_128_intdigest(key.encode())
            bit = hashed >> self._shift
            if self._sieve[bit >> 3] >> (bit & 7) & 1 and self._is_older(hashed):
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

    def _is_older(self, hashed: int) -> bool:
        high, low = divmod(hashed, 1 << 64)
        at = int(self._high.searchsorted(np.uint64(high)))
        while at < len(self._high) and self._high.item(at) == high:
            if self._low.item(at) == low:
                return True
            at += 1
        return False

    def _any_older(self, keys: Collection[str]) -> bool:
        """False only if none is."""
        if not len(self._high):
            return False
        high, _ = _sorted_hashes(keys)
        return bool((self._high.take(self._high.searchsorted(high), mode="clip") == high).any())

    def _age(self) -> None:
        high, low = _sorted_hashes(self._recent)
        at = self._high.searchsorted(high)
        self._high, self._low = np.insert(self._high, at, high), np.insert(self._low, at, low)
        self._recent = set()
        self._limit = max(self._limit, len(self._high) // 16)  # Keeps these merges linear in all.
        bits = len(self._high).bit_length() + 4
        if self._shift != 128 - bits:
            self._shift, self._sieve, high = 128 - bits, bytes(1 << bits - 3), self._high
        sieve, places = np.frombuffer(self._sieve, np.uint8).copy(), high >> np.uint64(64 - bits)
        np.bitwise_or.at(sieve, places >> 3, (1 << (places & 7)).astype(np.uint8))
        self._sieve = sieve.tobytes()


def _sorted_hashes(keys: Collection[str]) -> tuple[np.ndarray, np.ndarray]:
    digests = b"".join(map(xxh3_128_digest, map(str.encode, keys)))
    high, low = np.frombuffer(digests, ">u8").astype(np.uint64).reshape(-1, 2).T
    order = high.argsort()
    return high[order], low[order]


def _repeated(key: str) -> SampleError:
    return SampleError(f"The key {key!r} is repeated. Give each sample a key of its own.")
