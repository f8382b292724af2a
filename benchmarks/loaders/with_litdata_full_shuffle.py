"""litdata shuffling a whole chunk. By default it keeps runs of 256 neighbours together."""

from collections.abc import Iterator

from litdata import StreamingDataset


def small(url: str) -> Iterator[int]:
    return (1 for _ in StreamingDataset(url, shuffle=True, item_shuffle_window="full"))
