"""Blocks on a local disk, shared by all the processes that are given the same folder.

A file is named by its block's checksum and is checked whenever it is read. So one that is cut,
damaged, or removed at any moment is only a miss, and a killed process leaves nothing to repair.
"""

import fcntl
import logging
import os
import re
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from shards import processes
from shards.format import blocks
from shards.format.blocks import Block

_NAME = re.compile(r"[0-9a-f]{16}-\d+\.block")
_TEMPORARY = re.compile(r"shards-cache-(\d{1,9})-[0-9a-f]{32}")
_KEPT_SHARE = 0.9  # Of the limit, after room has been made.
_LOCKS = 64
_CHECKSUM_BYTES = 16

_log = logging.getLogger("shards")


class Cache:
    """A folder of blocks. Without a limit, it takes up to half of the room on the disk."""

    def __init__(self, folder: str | os.PathLike[str], limit: int | None) -> None:
        self._folder, self._limit = Path(folder).expanduser().absolute(), limit
        self._warned = False

    @classmethod
    def temporary(cls) -> "Cache":
        """Make a cache that lasts as long as this process needs it.

        This also removes those that dead processes have left.
        """
        for other in Path(tempfile.gettempdir()).glob("shards-cache-*"):
            if (owner := _TEMPORARY.fullmatch(other.name)) and not processes.exists(int(owner[1])):
                shutil.rmtree(other, ignore_errors=True)
        name = f"shards-cache-{os.getpid()}-{uuid.uuid4().hex}"
        cache = cls(Path(tempfile.gettempdir(), name), None)
        with suppress(OSError):
            cache._folder.mkdir(0o700)
        weakref.finalize(cache, _remove, cache._folder, os.getpid())
        return cache

    def get(self, block: Block) -> bytes | None:
        data = self._read(block)
        return data if data is not None and blocks.checksum(data) == block.checksum else None

    def put(self, block: Block, data: bytes) -> None:
        """Keep a block, if it is sound and fits. Reading goes on whatever the disk does."""
        if len(data) == block.size and blocks.checksum(data) == block.checksum:
            self._write(block, data)

    def get_named(self, name: str, size: int) -> bytes | None:
        """Return the bytes kept under a name, or None.

        Their checksum is not known beforehand, so it is stored after them.
        """
        stored = self._read(_block_for_name(name, size)) or b""
        return stored[:size] if stored[size:] == _checksum_text(memoryview(stored)[:size]) else None

    def put_named(self, name: str, data: bytes) -> None:
        self._write(_block_for_name(name, len(data)), data + _checksum_text(data))

    def _read(self, block: Block) -> bytes | None:
        path = self._path(block)
        try:
            with path.open("rb") as file:
                data = file.read(block.size)
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)  # Those that have gone unused for longest are removed first.
        return data

    def _write(self, block: Block, data: bytes) -> None:
        try:
            if self._reserve(self._path(block), len(data)):
                # Two processes may do this at once: they write the same bytes.
                with suppress(FileNotFoundError), self._path(block).open("r+b") as file:
                    file.write(data)
        except OSError as error:
            if not self._warned:
                _log.warning("The cache in %s cannot be written: %s.", self._folder, error.strerror)
            self._warned = True

    @contextmanager
    def alone_with(self, digest: str) -> Iterator[None]:
        """Wait until no other thread or process is fetching the shard with this digest."""
        with ExitStack() as stack:
            with suppress(OSError):
                number = blocks.checksum(digest.encode()) % _LOCKS
                stack.enter_context(self._locked(f"shard-{number}.lock"))
            yield

    def _path(self, block: Block) -> Path:
        name = f"{block.checksum:016x}-{block.size}.block"
        return self._folder / name[:2] / name

    def _reserve(self, path: Path, size: int) -> bool:
        """Make room for a file, and create it at its full size so that others count it."""
        with self._locked("used.lock") as ledger:
            recorded = os.pread(ledger, 20, 0)
            used = (
                int(recorded) if recorded.isdigit() else sum(size for _, size, _ in self._files())
            )
            limit = self._limit or (used + shutil.disk_usage(self._folder).free) // 2
            if size > limit:
                return False
            if used + size > limit:
                used = self._shrink(int(limit * _KEPT_SHARE) - size)
            # Counted first: a kill then leaves the count too high, which `_shrink` corrects.
            os.pwrite(ledger, b"%020d" % (used + size), 0)
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                file.truncate(size)
        return True

    def _shrink(self, room: int) -> int:
        """Remove the least recently used files until `room` holds the rest. Return their bytes."""
        files = sorted(self._files(), reverse=True)
        used = sum(size for _, size, _ in files)
        while files and used > room:
            _, size, path = files.pop()
            path.unlink(missing_ok=True)
            used -= size
        return used

    def _files(self) -> Iterator[tuple[float, int, Path]]:
        for path in self._folder.glob("??/*.block"):
            with suppress(FileNotFoundError):
                if _NAME.fullmatch(path.name):
                    status = path.stat()
                    yield status.st_mtime, status.st_size, path

    @contextmanager
    def _locked(self, name: str) -> Iterator[int]:
        """Hold a lock file, and yield its descriptor. The system frees it if the holder dies."""
        self._folder.mkdir(parents=True, exist_ok=True)
        file = os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield file
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough after a fork.
        finally:
            os.close(file)


def _block_for_name(name: str, size: int) -> Block:
    return Block(0, 0, size + _CHECKSUM_BYTES, 0, 0, blocks.checksum(name.encode()))


def _checksum_text(data: blocks.Bytes) -> bytes:
    return b"%016x" % blocks.checksum(data)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not a forked worker.
        shutil.rmtree(folder, ignore_errors=True)
