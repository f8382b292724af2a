"""Counting where a loader's bytes and time go."""

import threading
import time
from dataclasses import dataclass
from operator import add
from typing import NamedTuple

_NOTICEABLE_WAIT = 0.05


class Usage(NamedTuple):
    """What a worker spent on some steps."""

    bytes_fetched: int = 0
    cache_hits: int = 0
    retries: int = 0
    fetch_seconds: float = 0.0  # Waiting for blocks.
    busy_seconds: float = 0.0  # All told.

    def plus(self, other: "Usage") -> "Usage":
        return Usage._make(map(add, self, other))


class UsageMeter:
    """A worker's usage since it was last taken. Its fetching threads count too."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bytes = self._hits = self._retries = 0
        self.fetch_seconds = 0.0

    def count_block(self, fetched: int, retries: int) -> None:
        with self._lock:
            self._bytes += fetched
            self._hits += not fetched
            self._retries += retries

    def take(self, since: float) -> Usage:
        with self._lock:
            busy = time.perf_counter() - since
            usage = Usage(self._bytes, self._hits, self._retries, self.fetch_seconds, busy)
            self._bytes = self._hits = self._retries = 0
            self.fetch_seconds = 0.0
        return usage


@dataclass(frozen=True, kw_only=True)
class Stats:
    """This rank's figures since its Loader was made. Time counts only within an epoch.

    Attributes:
        samples: How many were delivered.
        samples_per_second: Over the time of both waiting and training.
        bytes_fetched: The bytes of blocks that came from storage.
        cache_hits: The blocks that came from the disk cache.
        retries: The requests that were tried again.
        wait_share: The share of the time that the trainer spent waiting for a batch.
        held_up_by: "fetching" or "decoding" if that share is over a twentieth, and else None.

    Example:
        >>> loader = shards.Loader(shards.Stream("data/photos", batch_size=8))
        >>> batches = list(loader)
        >>> loader.stats.held_up_by
    """

    samples: int
    samples_per_second: float
    bytes_fetched: int
    cache_hits: int
    retries: int
    wait_share: float
    held_up_by: str | None


class StatsRecorder:
    """What a Loader has seen of its workers and its trainer."""

    def __init__(self) -> None:
        self.samples = 0
        self.usage = Usage()
        self.waiting_seconds = self.training_seconds = 0.0

    def stats(self) -> Stats:
        seconds = self.waiting_seconds + self.training_seconds or 1.0
        share = self.waiting_seconds / seconds
        fetching = 2 * self.usage.fetch_seconds > self.usage.busy_seconds
        return Stats(
            samples=self.samples,
            samples_per_second=self.samples / seconds,
            bytes_fetched=self.usage.bytes_fetched,
            cache_hits=self.usage.cache_hits,
            retries=self.usage.retries,
            wait_share=share,
            held_up_by=("fetching" if fetching else "decoding")
            if share > _NOTICEABLE_WAIT
            else None,
        )
