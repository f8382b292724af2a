"""A table of segments cut into items, so that all the rows of one recording go to one shard."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from shards.format import tar

from ..files.division import Span
from ..jobs import tasks
from ..jobs.tasks import Item, Problem
from .items import ITEM_BYTES, Piece, RowItems, batch_to_ipc, batches
from .samples import RecordingRows

_ROW_BYTES = 6 * tar.RECORD  # A reference, a text and a row.


@dataclass(frozen=True)
class SegmentItems:
    """Holds all of a split's rows, and yields them by recording, in order of first mention."""

    rows: RowItems
    column: str  # The column that names the recordings.

    def __call__(self, spans: Sequence[Span], number: int) -> Iterator[Item]:
        linked, held = self.rows.linked, list[tuple[pa.RecordBatch, str, str, Sequence[int], int]]()
        named: dict[str, list[tuple[int, int]]] = defaultdict(list)  # Each row's batch and place.
        sizes: dict[str, int] = {}
        for span in spans:
            urls: dict[str, str] = {}
            for batch in batches(self.rows.read, span, self.rows.columns):
                if isinstance(batch, Problem):
                    yield Item(batch.where, 0, batch, 0)
                    number += 1
                    continue
                for at, path in enumerate(map(str, batch.rows[self.column].to_pylist())):
                    if (url := urls.get(path)) is None:
                        url = urls[path] = next(linked.urls(span.name, [path]), path)
                        sizes[url] = linked.size(span.name, path) or 0
                    named[url].append((len(held), at))
                held.append((batch.rows, span.name, batch.unit, batch.places, number))
                number += len(batch.rows)

        def piece(source: int, start: int, stop: int) -> Piece:
            rows, name, unit, places, first = held[source]
            paths = dict.fromkeys(map(str, rows[self.column][start:stop].to_pylist()))
            stamps = [linked.stamp(name, path) for path in paths]
            data = batch_to_ipc(rows[start:stop])
            return Piece(data, name, first + start, unit, places[start:stop], stamps)

        for urls_at_once in _group_recordings(
            {url: sizes[url] + _ROW_BYTES * len(named[url]) for url in named}
        ):
            rows = [row for url in urls_at_once for row in named[url]]
            pieces = [piece(*run) for run in _consecutive_runs(rows)]
            where = f"{linked.where(pieces[0].file)}, {pieces[0].unit} {pieces[0].places[0]}"
            shared = [url for url in urls_at_once if len(named[url]) > 1]
            size = sum(sizes[url] for url in urls_at_once) + _ROW_BYTES * len(rows)
            yield Item(where, size, RecordingRows(pieces, shared), len(rows))


def _group_recordings(sizes: dict[str, int]) -> Iterator[list[str]]:
    """Group neighbouring recordings, up to the usual size of an item."""
    items = (Item(url, size, url) for url, size in sizes.items())
    return ([item.value for item in group] for group in tasks.cut(items, ITEM_BYTES))


def _consecutive_runs(rows: list[tuple[int, int]]) -> list[list[int]]:
    """Return the batch, the start and the stop of each run of rows that follow one another."""
    runs: list[list[int]] = []
    for source, at in rows:
        if runs and (runs[-1][0], runs[-1][2]) == (source, at):
            runs[-1][2] += 1
        else:
            runs.append([source, at, at + 1])
    return runs
