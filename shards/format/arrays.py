"""Arrays as the bytes of a field and back: NumPy's `npy` and `npz`, and webdataset's `ten`."""

import io
import math
import struct
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib import format as npy

from shards.format import limits

_NPY_VERSION_1 = b"\x93NUMPY\x01\x00"


class PickledError(ValueError):
    """The bytes hold a pickle, which the caller has not allowed."""


def check_size(value: Any) -> None:
    """Refuse an array or a tensor that no sample can hold, before it is copied."""
    if getattr(value, "nbytes", 0) > limits.SAMPLE_BYTES:
        raise ValueError(f"it is larger than the limit of {limits.SAMPLE_BYTES >> 30} GiB")


def as_array(value: Any) -> np.ndarray:
    """A tensor, an array or nested lists as an array that can be stored without a pickle."""
    check_size(value)
    if str(getattr(value, "dtype", "")) == "torch.bfloat16":
        raise TypeError("NumPy has no bfloat16. Store it in a field that ends in .safetensors")
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if array.dtype.hasobject:
        raise TypeError("an array of objects could only be stored as a pickle")
    return array


def encode_npy(value: Any) -> bytes:
    """One array, as `np.save` writes it."""
    array = as_array(value)
    if array.flags.c_contiguous and array.dtype.kind in "biufc":
        return _npy_start(array.shape, array.dtype.str) + array.tobytes()
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@lru_cache(maxsize=1024)
def _npy_start(shape: tuple[int, ...], dtype: str) -> bytes:
    """The header of an `npy` file, on which `np.save` spends nearly all its time."""
    members = {"descr": dtype, "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(file := io.BytesIO(), members)
    return file.getvalue()


def encode_npz(value: Any) -> bytes:
    """A dict of arrays, as `np.savez_compressed` writes it."""
    arrays: dict[str, Any] = {name: as_array(array) for name, array in value.items()}
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def decode_numpy(data: bytes, allow_pickle: bool = False) -> np.ndarray | dict[str, np.ndarray]:
    """The array of an `npy` file, or the arrays of an `npz` file."""
    if data.startswith(_NPY_VERSION_1):
        # `np.load` spends nearly all its time on the header, which most samples share.
        start = 10 + int.from_bytes(data[8:10], "little")
        shape, by_column, dtype = _npy_header(data[8:start])
        size = math.prod(shape) * dtype.itemsize
        if 0 < size == len(data) - start and not (dtype.hasobject or dtype.subdtype):
            order: Any = "F" if by_column else "C"
            return np.ndarray(shape, dtype, data, start, order=order).copy(order)
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=allow_pickle)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except ValueError as error:
        if str(error).startswith("Object arrays"):
            raise PickledError from None
        raise


@lru_cache(maxsize=1024)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    return npy.read_array_header_1_0(io.BytesIO(header))


def encode_ten(value: Any) -> bytes:
    """For each array a header chunk and a data chunk, padded to 64 bytes."""
    chunks = []
    for array in map(as_array, value if isinstance(value, list) else [value]):
        if array.dtype.kind not in "iuf" or not array.dtype.isnative:
            raise TypeError(f"it takes integers and floats, not {array.dtype}")
        code = array.dtype.str[1:].encode()
        chunks += [struct.pack(f"<8s8x{array.ndim + 1}q", code, array.ndim, *array.shape)]
        chunks += [array.tobytes()]
    return b"".join(
        struct.pack("<8sq", b"~TenBin~", len(c)) + c + bytes(-len(c) % 64) for c in chunks
    )


def decode_ten(data: bytes) -> list[np.ndarray]:
    """The inverse of `encode_ten`."""
    chunks, at = [], 0
    while at < len(data):
        magic, size = struct.unpack_from("<8sQ", data, at)
        if magic != b"~TenBin~" or at + 16 + size > len(data):
            raise ValueError(f"there is no whole chunk at byte {at}")
        chunks.append(data[at + 16 : at + 16 + size])
        at += 16 + size + -size % 64
    arrays = []
    for header, body in zip(chunks[::2], chunks[1::2], strict=True):
        code, axes = struct.unpack_from("<8s8xQ", header)
        shape = np.frombuffer(header, "<i8", axes, 24).tolist()
        flat = np.frombuffer(body, code.rstrip(b"\0").decode(), math.prod(shape))
        arrays.append(flat.reshape(shape).copy())
    return arrays
