"""Reading a compressed file forwards, whichever of the usual compressions it has."""

import bz2
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable
from typing import IO, Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DAMAGE = (EOFError, OSError, lzma.LZMAError, zlib.error, zstd.ZstdError)

# As `zstd --long=31` writes.
_LONG_WINDOWS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}


def _zstd(file: IO[bytes]) -> Any:
    return zstd.open(file, options=_LONG_WINDOWS)


_BY_MAGIC: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _zstd,
    b"\x50\x2a\x4d\x18": _zstd,  # A skippable frame, with which pzstd begins.
}


def decompressed(file: IO[bytes]) -> IO[bytes]:
    """Decompress a file according to its magic bytes. An uncompressed `file` is returned as is."""
    head = file.read(8)
    file.seek(0)
    return next((opener(file) for m, opener in _BY_MAGIC.items() if head.startswith(m)), file)
