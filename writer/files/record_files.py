"""Files of records that follow a table of their offsets, as Mosaic and litdata lay them out."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import IO

_STEP_BYTES = 16 << 20


@dataclass
class Forwards:
    """A file that is read forwards only. Reading past its end raises ValueError."""

    file: IO[bytes]
    can_seek: bool = True
    at: int = 0

    def read(self, size: int) -> bytes:
        """Read in steps, so that a damaged size takes no more memory than the file has bytes."""
        parts, end = [], self.at + size
        while self.at < end:
            parts.append(self.file.read(min(end - self.at, _STEP_BYTES)))
            if not parts[-1]:
                raise ValueError(f"it ends after {self.at:,} of at least {end:,} bytes")
            self.at += len(parts[-1])
        return b"".join(parts)

    def go_to(self, offset: int) -> None:
        if offset < self.at:
            raise ValueError("its offsets run backwards")
        if self.can_seek:
            self.at = self.file.seek(offset)
        while self.at < offset:
            self.read(min(offset - self.at, _STEP_BYTES))

    def offsets(self, wanted: range) -> tuple[int, ...]:
        """Read the offsets of some records and of their end, from the table that begins here."""
        self.go_to(self.at + 4 * wanted.start)
        return struct.unpack(f"<{len(wanted) + 1}I", self.read(4 * len(wanted) + 4))


def records(file: Forwards, count: int, wanted: range) -> Iterator[bytes]:
    """Yield some of the records in a file that starts with their number and their offsets."""
    if (stated := int.from_bytes(file.read(4), "little")) != count:
        raise ValueError(f"it holds {stated:,} samples, but the index says {count:,}")
    offsets = file.offsets(wanted)
    file.go_to(4 * count + 8)
    for start, stop in pairwise(offsets):
        file.go_to(start)
        if stop < start:
            raise ValueError("its offsets run backwards")
        yield file.read(stop - start)
    if wanted.stop == count and not file.can_seek:
        file.file.read(1)  # A decompressor compares its checksum at the end.
