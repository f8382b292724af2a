"""The bytes of a field back to a value, for the extensions that are not images."""

import io
import json
import math
import pickle
import struct
from collections.abc import Callable
from importlib import import_module
from typing import Any

import msgspec
import numpy as np

from shards.errors import OptionError
from shards.format import limits
from shards.format.fields import INTEGERS, MESSAGE_PACKS, PICKLES


def decode(field: str, data: bytes, allow_pickle: bool = False) -> Any:
    """The value that a field stands for, or its bytes if its extension says nothing."""
    extension = field.rpartition(".")[2].lower()
    if extension in PICKLES and not allow_pickle:
        raise _refused(field)
    if extension in ("npy", "npz"):
        try:
            loaded = np.load(io.BytesIO(data), allow_pickle=allow_pickle)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        except ValueError as error:
            if str(error).startswith("Object arrays"):
                raise _refused(field) from None
            raise
    decoder = _DECODERS.get(extension)
    return data if decoder is None else decoder(data)


def plain_decoder(field: str) -> Callable[[bytes], Any] | None:
    """The decoder of a field that holds text, a number or JSON."""
    return _PLAIN.get(field.rpartition(".")[2].lower())


def is_special(field: str) -> bool:
    """Whether a field is compressed, or has a decoder that is not plain."""
    extension = field.rpartition(".")[2].lower()
    return extension in ("gz", "npy", "npz", *_DECODERS) and extension not in _PLAIN


def _refused(field: str) -> OptionError:
    return OptionError(
        f"Field {field.lstrip('.')!r} holds a pickle, which can run any code when it is decoded. "
        "Leave it out with fields= or only=, or pass allow_pickle=True to decode if you trust "
        "the dataset."
    )


def _identifier(data: bytes) -> int | str:
    return int(data) if data.lstrip(b"-").isdigit() else data.decode()


def _json(data: bytes) -> Any:
    limits.check_nesting(data)
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:  # NaN is no JSON, but Python's encoder and so webdataset write it.
        return json.loads(data)


def _tenbin(data: bytes) -> list[np.ndarray]:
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


def _tensors(data: bytes) -> Any:
    return import_module("torch").load(io.BytesIO(data), weights_only=False)


_PLAIN: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(INTEGERS, int),
    "id": _identifier,
    **dict.fromkeys(("json", "jsn"), _json),
}
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **_PLAIN,
    **dict.fromkeys(("ten", "tb"), _tenbin),
    **dict.fromkeys(MESSAGE_PACKS, msgspec.msgpack.decode),
    **dict.fromkeys(("pkl", "pickle", "pyd"), pickle.loads),
    **dict.fromkeys(("pth", "pt"), _tensors),
}
