"""Reading a view's samples by position, for `dataset[row]` and for iterating a Dataset."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from shards import native
from shards.format import columns, manifest
from shards.format.blocks import Sample
from shards.format.columns import Columns, ScannedBlock

from . import recordings
from .view import View

_ALL_FIELDS = partial(columns.select, None)
_KEPT_BYTES = 256 << 20  # As much as a Stream's worker holds by default.
_RUN_SAMPLES = 1 << 16
_LARGEST_SMALL_SAMPLE = 16 << 10  # In the tar.


class RowReader:
    """Gives single samples, without decompressing a whole block for each small one.

    The last whole block is kept, which is enough for reading in order. Blocks of small samples that
    are asked for out of order are kept too, up to a limit. Past it, such a block is decompressed
    only as far as the sample.
    """

    def __init__(self, view: View) -> None:
        self._view = view
        self._kept: dict[int, ScannedBlock] = {}
        self._kept_bytes = self._next_position = 0
        self._last: tuple[int, ScannedBlock | None] = (-1, None)

    def sample(self, position: int) -> Sample:
        """Read the sample at a position. A long recording or a segment is an Excerpt."""
        view = self._view
        row = position if view.rows is None else view.rows[position]
        block = int(view.block_starts.searchsorted(row, "right")) - 1
        place = np.array([row - view.block_starts[block]], np.int64)
        in_order, self._next_position = position == self._next_position, position + 1
        scanned = self._whole_block(block, in_order)
        if scanned is None:
            store, number = view.home_of(block)
            scanned, place = store.scan(number, place, _ALL_FIELDS), np.zeros(1, np.int64)
        found, _ = columns.gather([scanned], place, release=False)
        found = self._cut_segments(found, position, 1)
        return {name: values[0] for name, values in found.items()}

    def samples(self) -> Iterator[Sample]:
        """Yield every sample in the view's order, with one read for each run of rows in a block."""
        view = self._view
        for start in range(0, len(view), _RUN_SAMPLES):
            rows = view.rows_at(np.arange(start, min(start + _RUN_SAMPLES, len(view))))
            blocks = view.block_starts.searchsorted(rows, "right") - 1
            cuts = np.flatnonzero(np.diff(blocks)) + 1
            for run, block in zip(np.split(rows, cuts), blocks[np.append(0, cuts)], strict=True):
                wanted, places = np.unique(run - view.block_starts[block], return_inverse=True)
                store, number = view.home_of(int(block))
                if store.block(number).samples > _RUN_SAMPLES:  # It would be read for each run.
                    scanned, places = self._whole_block(int(block), True), wanted[places]
                else:
                    scanned = store.scan(number, wanted, _ALL_FIELDS)
                blocks_of_run: list[Any] = [scanned] * len(run)
                found, has_gaps = columns.gather(blocks_of_run, places, release=False)
                yield from columns.samples_of(self._cut_segments(found, start, len(run)), has_gaps)
                start += len(run)

    def _cut_segments(self, found: Columns, start: int, count: int) -> Columns:
        """Cut the columns of some consecutive positions to their segments, if the view has any."""
        segments = self._view.segments
        return (
            found
            if segments is None
            else recordings.as_segments(found, segments.slice(start, count))
        )

    def _whole_block(self, block: int, in_order: bool) -> ScannedBlock | None:
        """Return all of a block if it is kept or worth reading, and else None."""
        last, scanned = self._last
        if block in self._kept or (block == last and scanned is not None):
            return self._kept.get(block, scanned)
        store, number = self._view.home_of(block)
        stored = store.block(number)
        has_small_samples = stored.raw_size <= stored.samples * _LARGEST_SMALL_SAMPLE
        has_room = self._kept_bytes + stored.raw_size <= _KEPT_BYTES
        scanned = None
        can_stop_early = native.core and manifest.FOREIGN not in store.manifest.requires
        if in_order or not has_small_samples or has_room or block == last or not can_stop_early:
            scanned = store.scan(number, np.arange(stored.samples), _ALL_FIELDS)
            if has_small_samples and has_room and not in_order:
                self._kept[block] = scanned
                self._kept_bytes += sys.getsizeof(scanned)
        self._last = block, scanned
        return scanned
