"""The keys written so far, in about 16 bytes each."""

from collections.abc import Collection

import numpy as np
from xxhash import xxh3_128_digest

from shards.errors import SampleError


class KeySet:
    """Refuses a key that it has seen. Recent keys are kept whole, older ones as sorted hashes."""

    def __init__(self) -> None:
        self._recent: set[str] = set()
        self._older = np.empty(0, "S16")
        self._limit = 1 << 17

    def add(self, key: str) -> None:
        if key in self._recent or (len(self._older) and self._is_older(key)):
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
        self._recent |= fresh
        if len(self._recent) > self._limit:
            self._age()

    def _is_older(self, key: str) -> bool:
        hashed = xxh3_128_digest(key.encode()).rstrip(b"\0")  # As NumPy gives its strings back.
        at = self._older.searchsorted(hashed)
        return bool(at < len(self._older) and self._older[at] == hashed)

    def _any_older(self, keys: Collection[str]) -> bool:
        if not len(self._older):
            return False
        hashes = _sorted_hashes(keys)
        return bool(
            (self._older.take(self._older.searchsorted(hashes), mode="clip") == hashes).any()
        )

    def _age(self) -> None:
        hashes = _sorted_hashes(self._recent)
        self._older = np.insert(self._older, self._older.searchsorted(hashes), hashes)
        self._recent = set()
        # A limit that grows keeps the cost of these merges linear.
        self._limit = max(self._limit, len(self._older) // 16)


def _sorted_hashes(keys: Collection[str]) -> np.ndarray:
    return np.sort(np.frombuffer(b"".join(map(xxh3_128_digest, map(str.encode, keys))), "S16"))


def _repeated(key: str) -> SampleError:
    return SampleError(f"The key {key!r} is repeated. Give each sample a key of its own.")
