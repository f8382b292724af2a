"""Counting the bytes and the time that reading takes."""

import threading
from typing import Any


class UsageMeter:
    """What a rank's reader has spent. Its fetching threads count their blocks here."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.bytes_fetched = self.cache_hits = self.retries = 0
        self.fetch_seconds = 0.0  # Waiting for blocks that were due.

    def count_block(self, fetched: int, retries: int) -> None:
        with self._lock:
            self.bytes_fetched += fetched
            self.cache_hits += not fetched
            self.retries += retries

    def add(self, counts: tuple[int, ...]) -> None:
        """Add the counts that another meter's `give_up` has returned."""
        with self._lock:
            self.bytes_fetched += counts[0]
            self.cache_hits += counts[1]
            self.retries += counts[2]

    def give_up(self) -> tuple[int, ...]:
        """Return the counts so far, and reset them to 0."""
        with self._lock:
            counts = self.bytes_fetched, self.cache_hits, self.retries
            self.bytes_fetched = self.cache_hits = self.retries = 0
        return counts

    def __reduce__(self) -> tuple[Any, ...]:
        counts = {name: value for name, value in vars(self).items() if name != "_lock"}
        return UsageMeter, (), counts
