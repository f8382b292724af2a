"""The types of the compiled core. `help()` on each function, or module.c, says what it does."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, final

import numpy as np

_Buffer: TypeAlias = Any  # Whatever has the buffer protocol, which Python 3.11 has no name for.
_Box: TypeAlias = tuple[float, float, float, float]
_Selector: TypeAlias = Callable[[tuple[str, ...]], tuple[tuple[str, ...], tuple[int, ...]]]

LIBJPEG_TURBO: str
INSTRUCTIONS: str

@final
class ScannedBlock: ...

def scan_block(
    tar: _Buffer, count: int, rows: np.ndarray, select: _Selector
) -> ScannedBlock | None: ...
def gather(
    blocks: list[Any], rows: np.ndarray, missing: object, release: bool
) -> tuple[dict[str, list[Any]], bool]: ...
def find_pages(
    parquet: _Buffer, rows: int, leaves: int, wanted: tuple[int, ...]
) -> tuple[bytes, bytes, int, bytes] | None: ...
def decode_pages(
    parquet: _Buffer, decompressed: _Buffer, places: bytes, forms: bytes, rows: int, out: _Buffer
) -> bool: ...
def write_records(columns: Sequence[_Buffer], rows: int, out: _Buffer, at: int) -> bool: ...
def gather_records(
    blocks: Sequence[_Buffer],
    starts: bytes,
    sizes: bytes | None,
    outputs: Sequence[_Buffer],
    owners: bytes | None = None,
) -> bool: ...
def shuffled_rows(
    indices: np.ndarray,
    edges: np.ndarray,
    firsts: np.ndarray,
    starts: np.ndarray,
    key: int,
    out: np.ndarray,
) -> bool: ...
def group_by_block(
    ids: np.ndarray, starts: np.ndarray, owners: np.ndarray, places: np.ndarray, groups: np.ndarray
) -> int | None: ...
def best_fit(sizes: np.ndarray, length: int, places: np.ndarray) -> bool: ...
def fill_sequences(rows: Sequence[Any], out: np.ndarray) -> bool: ...
def scan_row_groups(data: _Buffer, groups: int, leaves: int, out: np.ndarray) -> int | None: ...
def encode_plain(
    sample: object, fields: tuple[str, ...], plain_types: tuple[type | None, ...]
) -> tuple[list[bytes], int] | None: ...
def pack_block(
    stems: Sequence[str],
    fields: Sequence[tuple[str, ...]],
    values: Sequence[bytes],
    blank_header: bytes,
) -> bytes | None: ...
def jpeg_header(data: bytes) -> tuple[int, int, bool] | None: ...
def decode_jpeg(data: bytes, out: np.ndarray) -> bool: ...
def crop_jpeg(
    data: bytes,
    shrink: int,
    box: _Box,
    out: np.ndarray,
    sees_around: bool = False,
    bicubic: bool = False,
) -> bool: ...
def resize(
    pixels: np.ndarray, box: _Box, out: np.ndarray, vectors: bool = True, bicubic: bool = False
) -> None: ...
def adjust(pixels: np.ndarray, name: str, amount: float, vectors: bool = True) -> bool: ...
def look_up(pixels: np.ndarray, tables: np.ndarray, out: np.ndarray) -> bool: ...
def mirror(pixels: np.ndarray, vectors: bool = True) -> bool: ...
def sharpen(pixels: np.ndarray, factor: float, vectors: bool = True) -> bool: ...
def blur(
    pixels: np.ndarray, across: int, down: int, sigma: float, vectors: bool = True
) -> bool: ...
def warp(
    pixels: np.ndarray, matrix: Sequence[float], bilinear: bool, fill: bytes, vectors: bool = True
) -> bool: ...
