"""Reading the lines of a text file, which may be compressed."""

import io
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import pyarrow as pa

from shards.errors import OptionError, SourceError
from shards.storage import Storage

from ..options import Options
from . import compression, names


def read(
    storage: Storage,
    name: str,
    options: Options,
    most: int = -1,
    at: range | None = None,
    count: int = 0,
    sniffing: bool = False,
) -> Iterator[str]:
    """Yield each line with its ending, or else pieces of `most` characters.

    With `at`, yield only the lines that start within those bytes. `count` lines precede them.
    `sniffing` means that the caller takes only the first few.
    """
    with (storage.open_start if sniffing else storage.open)(name) as file:
        data: Any = file if name == names.uncompressed(name) else compression.decompressed(file)
        if at is not None:
            start, stop = _line_start(file, at.start), _line_start(file, at.stop)
            data = pa.PythonFile(file, "r").get_stream(start, stop - start)
        try:
            text = io.TextIOWrapper(data, options.encoding or "utf-8-sig", newline="")
        except LookupError:
            raise OptionError(
                f"--encoding {options.encoding!r} is unknown. Give one such as cp1252 or utf-16."
            ) from None
        try:
            for line in text if most < 0 else iter(partial(text.read, most), ""):
                count += 1 if most < 0 else line.count("\n")
                yield line
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):  # Text is decoded ahead of the lines.
                count += error.object[: error.start].count(b"\n")
            raise SourceError(
                f"{storage.url(name)}, line {count + 1}: this is not {options.encoding or 'UTF-8'} "
                "text. Name its encoding with --encoding, such as cp1252 or utf-16."
            ) from None
        except compression.DAMAGE as error:
            raise SourceError(
                f"{storage.url(name)}, line {count + 1}: the compressed data is cut or damaged "
                f"({error}). Copy the file again."
            ) from None


def _line_start(file: IO[bytes], offset: int) -> int:
    """Find the first line that starts at or after an offset."""
    if offset:
        file.seek(offset - 1)
        return offset - 1 + len(file.readline())
    return 0
