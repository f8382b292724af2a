"""Values to the bytes of a field, by its extension, following webdataset's conventions."""

import gzip
import io
import json
import operator
import pickle
import struct
from collections.abc import Callable
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from shards.errors import SampleError
from shards.format import images

INTEGERS = ("cls", "cls2", "class", "count", "index", "inx")
MESSAGE_PACKS = ("mp", "msg", "msgpack")
PICKLES = ("pkl", "pickle", "pyd", "pth", "pt")

_SAVE_OPTIONS: dict[str, dict[str, Any]] = {"JPEG": {"quality": 100}, "WEBP": {"lossless": True}}


def encode(field: str, value: Any) -> bytes:
    """The bytes that store `value`. Bytes are stored as they are, and text as UTF-8."""
    try:
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        return _encoder(field)(value)
    except Exception as error:  # Whatever the value's own methods raise.
        kind = type(value).__name__
        raise SampleError(f"field {field!r} cannot hold this {kind}: {error}") from error


def plain_type(field: str) -> type | None:
    """`str` for a field that stores text as UTF-8, and `int` for one that stores digits."""
    encoder = _encoder(field)
    return str if encoder is _text else int if encoder is _integer else None


@lru_cache(maxsize=1024)
def _encoder(field: str) -> Callable[[Any], bytes]:
    stem, _, extension = field.lower().rpartition(".")
    if extension == "gz" and stem:
        return lambda value: gzip.compress(_encoder(stem)(value), mtime=0)
    if images.is_image(extension):
        return partial(_image, extension)
    return _ENCODERS.get(extension, _text)


def _text(value: Any) -> bytes:
    if not isinstance(value, str):
        raise TypeError("give bytes or text, or use an extension such as json, npy, cls or png")
    return value.encode()


def _integer(value: Any) -> bytes:
    return b"%d" % (int(value) if isinstance(value, str) else operator.index(value))


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"JSON has no spelling for {type(value).__name__}")
    return value.tolist()


# The standard library's encoder, since msgspec would turn NaN into null.
_JSON = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain)


def _json(value: Any) -> bytes:
    if isinstance(value, str):  # As in webdataset, text is JSON that is already encoded.
        json.loads(value)
        return value.encode()
    return _JSON.encode(value).encode()


def _array(value: Any) -> np.ndarray:
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if array.dtype.hasobject:
        raise TypeError("an array of objects could only be stored as a pickle")
    return array


def _saved(save: Callable[[io.BytesIO], object]) -> bytes:
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def _npz(value: Any) -> bytes:
    arrays: dict[str, Any] = {name: _array(array) for name, array in value.items()}
    return _saved(lambda file: np.savez_compressed(file, **arrays))


def _tenbin(value: Any) -> bytes:
    """webdataset's `ten`: for each array a header chunk and a data chunk, padded to 64 bytes."""
    chunks = []
    for array in map(_array, value if isinstance(value, list) else [value]):
        if array.dtype.kind not in "iuf" or not array.dtype.isnative:
            raise TypeError(f"it takes integers and floats, not {array.dtype}")
        code = array.dtype.str[1:].encode()
        chunks += [struct.pack(f"<8s8x{array.ndim + 1}q", code, array.ndim, *array.shape)]
        chunks += [array.tobytes()]
    return b"".join(
        struct.pack("<8sq", b"~TenBin~", len(c)) + c + bytes(-len(c) % 64) for c in chunks
    )


def _image(extension: str, value: Any) -> bytes:
    if isinstance(value, str):
        raise TypeError("give the file's bytes, not its name")
    if not isinstance(value, Image.Image):
        pixels = _array(value)
        if hasattr(value, "detach") and pixels.ndim == 3 and len(pixels) in (1, 3, 4):
            pixels = pixels.transpose(1, 2, 0)  # Tensors have their channels first.
        if pixels.dtype.kind == "f":
            if not (pixels.min() > -0.001 and pixels.max() < 1.001):
                raise ValueError("float pixels must lie between 0 and 1")
            pixels = (pixels.clip(0, 1) * 255).round().astype(np.uint8)
        value = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    name = images.EXTENSIONS.get(extension, "PNG")
    return _saved(lambda file: value.save(file, name, **_SAVE_OPTIONS.get(name, {})))


def _tensors(value: Any) -> bytes:
    return _saved(lambda file: import_module("torch").save(value, file))


_ENCODERS: dict[str, Callable[[Any], bytes]] = {
    **dict.fromkeys(INTEGERS, _integer),
    "id": lambda value: _text(value) if isinstance(value, str) else _integer(value),
    **dict.fromkeys(("json", "jsn"), _json),
    "npy": lambda value: _saved(lambda file: np.save(file, _array(value))),
    "npz": _npz,
    **dict.fromkeys(("ten", "tb"), _tenbin),
    **dict.fromkeys(MESSAGE_PACKS, msgspec.msgpack.encode),
    **dict.fromkeys(("pkl", "pickle", "pyd"), pickle.dumps),
    **dict.fromkeys(("pth", "pt"), _tensors),
}
