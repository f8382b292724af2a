"""A file that is too large to hold, with as much of the interface of `bytes` as its parsers use."""

import io
import os
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby, takewhile
from typing import IO, Any

from shards.errors import SourceError

PAGE_BYTES = 64 << 10

_HELD_PAGES = 512
_PAGES_AHEAD = 32  # Reading on from page to page fetches more each time, up to this many.


class LazyBytes(ABC):
    """Fetches the pages that are asked for, and keeps the latest 32 MiB. It serves one thread."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._pages: OrderedDict[int, bytes] = OrderedDict()
        self._next_page, self._pages_ahead = -1, 1
        self._used: set[int] | None = None
        self._failure: BaseException | None = None

    @abstractmethod
    def _fetch(self, pages: range) -> list[bytes]:
        """Fetch the bytes of some consecutive pages."""

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, item: Any) -> Any:
        if not isinstance(item, slice):
            return self[item : item + 1][0]
        start, stop, _ = item.indices(self._size)
        if start >= stop:
            return b""
        first, last = start // PAGE_BYTES, (stop - 1) // PAGE_BYTES
        if first == last:
            return self._page(first, last)[start - first * PAGE_BYTES : stop - first * PAGE_BYTES]
        pieces = [self._page(number, last) for number in range(first, last + 1)]
        pieces[0], pieces[-1] = (
            pieces[0][start % PAGE_BYTES :],
            pieces[-1][: stop - last * PAGE_BYTES],
        )
        return b"".join(pieces)

    def __bytes__(self) -> bytes:
        whole = io.BytesIO()  # Unlike a join, this never holds the file twice.
        whole.writelines(self.pages())
        return whole.getvalue()

    def startswith(self, prefix: bytes | tuple[bytes, ...], start: int = 0) -> bool:
        longest = len(prefix) if isinstance(prefix, bytes) else max(map(len, prefix))
        return bool(self[start : start + longest].startswith(prefix))

    def find(self, part: bytes, start: int = 0, stop: int | None = None) -> int:
        stop = self._size if stop is None else min(stop, self._size)
        while start < stop:
            number, within = divmod(start, PAGE_BYTES)
            base, end = start - within, start - within + PAGE_BYTES
            if (at := self._page(number, number).find(part, within, stop - base)) >= 0:
                return base + at
            edge = max(end - len(part) + 1, start)
            if (at := self[edge : min(end + len(part) - 1, stop)].find(part)) >= 0:
                return edge + at
            start = end
        return -1

    def rfind(self, part: bytes, start: int = 0, stop: int | None = None) -> int:
        stop = self._size if stop is None else stop
        for end in range(stop, start, -PAGE_BYTES):
            first = max(end - PAGE_BYTES, start)
            if (at := self[first : min(end + len(part) - 1, stop)].rfind(part)) >= 0:
                return first + at
        return -1

    def count(self, byte: int, start: int = 0) -> int:
        starts = range(start, self._size, PAGE_BYTES)
        return sum(self[at : at + PAGE_BYTES].count(byte) for at in starts)

    def pages(self) -> Iterator[bytes]:
        """Yield the whole file, a page at a time."""
        count = -(-self._size // PAGE_BYTES)
        return (self._page(number, count - 1) for number in range(count))

    def load(self, pages: Sequence[int]) -> None:
        """Fetch some ascending pages that will be read soon, as many as there is room for."""
        self.put(self.take([page for page in pages[: _HELD_PAGES // 2] if page not in self._pages]))

    def take(self, pages: Iterable[int]) -> dict[int, bytes]:
        """Fetch those of some ascending pages that exist, with a request for each run."""
        found: dict[int, bytes] = {}
        existing = (page for page in pages if 0 <= page * PAGE_BYTES < self._size)
        for _, pairs in groupby(enumerate(existing), lambda pair: pair[1] - pair[0]):
            run = [page for _, page in pairs]
            found.update(zip(run, self._fetch(range(run[0], run[-1] + 1)), strict=True))
        return found

    def put(self, pages: Mapping[int, bytes]) -> None:
        """Keep some pages that have been fetched."""
        self._pages.update(pages)
        self._next_page = max(pages, default=self._next_page - 1) + 1
        while len(self._pages) > _HELD_PAGES:
            self._pages.popitem(last=False)

    @contextmanager
    def recording_reads(self) -> Iterator[set[int]]:
        """Collect the numbers of the pages that are read within the `with` block."""
        self._used = used = set[int]()
        try:
            yield used
        finally:
            self._used = None

    def open(self, head: bytes = b"", changes: Mapping[int, bytes] = {}) -> IO[bytes]:
        """Return a file for a library to read within `guarded`.

        `head` is a copy of its first bytes, and `changes` has other bytes to show at some offsets.
        """
        file: Any = _File(self, head, changes)
        return file

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Raise, after the `with` block, any failure to fetch that a library's read has met.

        The library itself takes such a failure for the end of the file.
        """
        try:
            yield
        finally:
            failure, self._failure = self._failure, None
            if failure is not None:
                raise failure

    def _page(self, number: int, last: int) -> bytes:
        """Return one page. If it must be fetched, so are those up to `last`."""
        if self._used is not None:
            self._used.add(number)
        if number in self._pages:
            self._pages.move_to_end(number)
            return self._pages[number]
        self._pages_ahead = (
            min(2 * self._pages_ahead, _PAGES_AHEAD) if number == self._next_page else 1
        )
        stop = number + min(max(last + 1 - number, self._pages_ahead), _HELD_PAGES // 4)
        self.put(self.take(takewhile(lambda page: page not in self._pages, range(number, stop))))
        return self._pages[number]


AnyBytes = bytes | LazyBytes


class FileBytes(LazyBytes):
    """The bytes of an open file, which it closes in the end. `url` is for messages."""

    def __init__(self, file: IO[bytes], url: str = "") -> None:
        super().__init__(file.seek(0, os.SEEK_END))
        self._file, self._url = file, url
        weakref.finalize(self, file.close)

    def _fetch(self, pages: range) -> list[bytes]:
        self._file.seek(start := pages.start * PAGE_BYTES)
        found = [self._file.read(PAGE_BYTES) for _ in pages]
        if start + sum(map(len, found)) != min(pages.stop * PAGE_BYTES, len(self)):
            raise SourceError(f"{self._url} has changed while it was being read. Try again.")
        return found


def as_file(data: AnyBytes) -> IO[bytes]:
    """A file with these bytes."""
    return data.open() if isinstance(data, LazyBytes) else io.BytesIO(data)


def pages_between(start: int, stop: int) -> range:
    """The pages that hold some bytes."""
    return range(start // PAGE_BYTES, -(-stop // PAGE_BYTES))


class _File:
    """A file over LazyBytes. It never raises, since libsndfile and FFmpeg call it from C."""

    def __init__(self, data: LazyBytes, head: bytes, changes: Mapping[int, bytes]) -> None:
        self._data, self._head, self._at = data, head, 0
        self._changes = [each for at, new in changes.items() for each in enumerate(new, at)]

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, len(self._data))[whence], 0)
        return self._at

    def read(self, size: int) -> bytes:
        data, stop = self._data, self._at + size
        if data._failure is not None:
            return b""
        try:
            found: bytes = (self._head if stop <= len(self._head) else data)[self._at : stop]
        except BaseException as error:
            data._failure = error
            return b""
        for at, byte in self._changes:
            if 0 <= (place := at - self._at) < len(found):
                found = found[:place] + bytes([byte]) + found[place + 1 :]
        self._at += len(found)
        return found
