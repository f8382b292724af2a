"""Decoding a JPEG with Pillow so that damage in its coded data is an error.

libjpeg only warns of such damage and paints grey or garbage, and Pillow drops the warning. What
gives it away is that a segment of coded data, which runs up to the next marker, no longer ends with
its last block. So the decoder is fed each segment in pieces:

1. Shortly before the segment's end, it must still be decoding. Otherwise data is left over.
2. At the end, it must have finished. Otherwise data is missing.

A decoder that has finished a segment looks for the next marker, and takes every byte that it is
given. One that is decoding takes six or more at a time. That tells the two apart.
"""

import re
from typing import Any

from PIL import Image

_MARKER = re.compile(rb"\xff[^\x00\xff]")
_RESTARTS = range(0xD0, 0xD8)
_WITHOUT_LENGTH = (0x01, *_RESTARTS, 0xD8)
_END, _SCAN = 0xD9, 0xDA
_HUFFMAN_FRAMES, _PROGRESSIVE = range(0xC0, 0xC4), 0xC2
_SPARE_BYTES = 16  # Some encoders leave a few after the last block.
# The decoder fills its buffer even for the last bits of a segment. Ones are no code, so a decoder
# that still lacks blocks uses them up quickly. Two more bytes show whether it has finished.
_READ_AHEAD = b"\xff\0" * 7 + bytes(2)
_LEFT_OVER = "it is damaged: its data goes on after its last pixel"
_MISSING = "it is damaged or cut short: its data ends before its last pixel"


def load(image: Any, data: bytes) -> None:
    """Do `image.load()` for a JPEG that was opened from `data`. Raise ValueError for damage."""
    _, extents, _, arguments = image.tile[0]
    decoder = Image._getdecoder(image.mode, "jpeg", arguments, image.decoderconfig)
    try:
        image.load_prepare()
        decoder.setimage(image.im, extents)
        _Feed(decoder, data).run(len(image.getbands()))
    finally:
        decoder.cleanup()
    image.tile, image.readonly, image.fp = [], 0, None


class _Feed:
    """Hands a file to Pillow's decoder, and sees how much of it the decoder has taken."""

    def __init__(self, decoder: Any, data: bytes) -> None:
        self._decoder, self._data = decoder, data
        self._given = 0
        self._waiting = b""  # What was given and not yet taken.
        self._finished = False

    def run(self, components: int) -> None:
        """Feed the whole file, going from marker to marker."""
        data, at, frame = self._data, 2, None
        while not self._finished and (found := _MARKER.search(data, at)):
            marker, at = found[0][1], found.end()
            if marker == _END:
                break
            if marker in _WITHOUT_LENGTH:
                continue
            has_all_components = data[at + 2 : at + 3] == bytes([components])
            at += int.from_bytes(data[at : at + 2])
            if marker in _HUFFMAN_FRAMES:
                frame = marker
            elif marker == _SCAN and frame is not None:  # Arithmetic coding cannot be paused.
                at = self._feed_scan(at)
                if has_all_components and frame != _PROGRESSIVE and not self._finished:
                    raise ValueError(_MISSING)
        self._give(data[self._given :])
        if not self._finished:
            raise ValueError(_MISSING)

    def _feed_scan(self, start: int) -> int:
        """Feed the segments of one scan, and return where it ends."""
        data, restarts = self._data, 0
        while True:
            found = _MARKER.search(data, start)
            stop = found.start() if found else len(data)
            self._feed_segment(start, data[start:stop].rstrip(b"\xff"))
            if self._finished or not found or found[0][1] not in _RESTARTS:
                return stop
            if found[0][1] != _RESTARTS[restarts % 8]:
                raise ValueError("it is damaged: its restart markers are out of order")
            start, restarts = found.end(), restarts + 1

    def _feed_segment(self, start: int, coded: bytes) -> None:
        """Feed one segment, and check that the decoder finishes just at its end.

        A run of equal bytes at the end is either all padding, or all blocks of one colour.
        """
        end = start + len(coded)
        run = start + len(coded.rstrip(coded[-1:]))
        if run - start > 2 * _SPARE_BYTES and self._is_done_at(run - _SPARE_BYTES):
            raise ValueError(_LEFT_OVER)
        if (
            end - run > 3 * _SPARE_BYTES
            and not self._is_done_at(run + _SPARE_BYTES)
            and self._is_done_at(end - _SPARE_BYTES)
        ):
            raise ValueError(_LEFT_OVER)
        if not self._is_done_at(end, _READ_AHEAD):
            raise ValueError(_MISSING)

    def _is_done_at(self, stop: int, filler: bytes = b"") -> bool:
        """Feed the file up to `stop`, and tell whether the decoder has finished its segment."""
        piece, self._given = self._data[self._given : stop] + filler, stop
        # It looks at the byte after a 0xFF before it takes that.
        left = self._give(piece[:-2]), self._give(piece[-2:])
        return self._finished or max(left) <= 1

    def _give(self, piece: bytes) -> int:
        """Give the decoder some more bytes, and return how many it has not taken."""
        if not self._finished:
            self._waiting += piece
            taken, error = self._decoder.decode(self._waiting)
            if taken < 0 and error < 0:
                raise ValueError("its data cannot be decoded")
            self._finished = taken < 0
            self._waiting = self._waiting[max(taken, 0) :]
        return len(self._waiting)
