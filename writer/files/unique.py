"""New keys for samples whose key an earlier one has."""

import copy
from collections import Counter

from shards.errors import SampleError

from ..output.keyset import KeySet
from .names import Tally


class UniqueKeys:
    """The first sample keeps its key. A later one gets `prefix/key`, or else `key#2`, `key#3`..."""

    def __init__(self) -> None:
        self._seen = KeySet()
        self._numbers: Counter[str] = Counter()
        self._changed = Tally()

    def reserve(self, taken: KeySet) -> None:
        """Reserve the keys of the dataset that is appended to.

        Call it before any key is assigned.
        """
        self._seen = copy.deepcopy(taken)

    def of(self, keys: list[str], prefix: str = "") -> list[str]:
        return [key if self._claim(key) else self._new_key(key, prefix) for key in keys]

    def notes(self) -> list[str]:
        if not self._changed.count:
            return []
        return [
            f"Keys repeat. All samples are kept, {self._changed.count:,} under a new key made "
            f"unique by the tar's name or a number: {self._changed}."
        ]

    def _new_key(self, key: str, prefix: str) -> str:
        new = base = f"{prefix}/{key}" if prefix else key
        while not self._claim(new):
            self._numbers[base] += 1
            new = f"{base}#{self._numbers[base] + 1}"
        self._changed.add(f"{key!r:.80} is now {new!r:.160}")
        return new

    def _claim(self, key: str) -> bool:
        try:
            self._seen.add(key)
        except SampleError:
            return False
        return True
