"""The table of codecs: for each extension, how a value is stored, decoded and indexed.

The extensions follow webdataset's conventions. To add a kind of field, add a row to `CODECS`.
"""

import gzip
import json
import operator
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import msgspec

from shards import native
from shards.checks import from_extra
from shards.errors import OptionError, SampleError
from shards.format import arrays, images, limits, media, sounds, tensors

_WHOLE_NUMBER = re.compile(rb"0|-?[1-9][0-9]{0,39}")

BatchDecoder = Callable[[list[bytes]], list[Any]]


@dataclass(frozen=True)
class Codec:
    """How the fields with one extension are handled."""

    encode: Callable[[Any], bytes]
    # None leaves the bytes as they are. For images, sounds and videos, the user chooses a decoder.
    decode_batch: BatchDecoder | None = None
    # Takes the place of `decode_batch` when the user allows pickles, which can run code.
    unpickle_batch: BatchDecoder | None = None
    # The index columns that a stored value gives. It raises SampleError if it cannot be read.
    index_columns: Callable[[bytes], dict[str, Any]] | None = None
    # A Python type whose values are stored as their text, which a writer may do by itself.
    plain_type: type | None = None
    # Whether a decoded value can be many times as large as its bytes.
    compressed: bool = False


@lru_cache(maxsize=1024)
def codec_of(field: str) -> Codec:
    """The codec of a field's name. One with an unknown extension takes bytes and text."""
    stem, _, extension = field.lower().rpartition(".")
    if extension == "gz" and stem:
        return Codec(partial(_encode_gzipped, codec_of(stem)), compressed=True)
    return CODECS.get(extension, _UNKNOWN)


def has_codec(name: str) -> bool:
    """Whether a name is, or ends in, a known extension."""
    return codec_of(name) is not _UNKNOWN


def encode(field: str, value: Any) -> bytes:
    """The bytes that store `value`. Bytes are stored as they are, and text as UTF-8."""
    try:
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        return codec_of(field).encode(value)
    except Exception as error:  # Whatever the value's own methods raise.
        kind = type(value).__name__
        raise SampleError(f"field {field!r} cannot hold this {kind}: {error}") from error


def decode_batch(field: str, values: list[bytes], allow_pickle: bool = False) -> list[Any]:
    """The values that a field's bytes stand for, or the bytes if its extension says nothing."""
    codec = codec_of(field)
    decoder = (codec.unpickle_batch if allow_pickle else None) or codec.decode_batch
    if decoder and native.core and (plain := native.core.decode_plain(values, codec.plain_type)):
        return plain
    try:
        return values if decoder is None else decoder(values)
    except arrays.PickledError:
        raise OptionError(
            f"Field {field.lstrip('.')!r} holds a pickle, which can run any code when it is "
            "decoded. Leave it out with fields= or only=, or pass allow_pickle=True to decode if "
            "you trust the dataset."
        ) from None


def decode(field: str, data: bytes, allow_pickle: bool = False) -> Any:
    """`decode_batch` for one value."""
    return decode_batch(field, [data], allow_pickle)[0]


def index_columns(field: str, data: bytes) -> dict[str, Any]:
    """The index columns that a field gives, such as an image's width and height."""
    columns = codec_of(field).index_columns
    return columns(data) if columns else {}


def _each(decode: Callable[[bytes], Any], values: list[bytes]) -> list[Any]:
    return list(map(decode, values))


def _batched(decode: Callable[[bytes], Any]) -> BatchDecoder:
    return partial(_each, decode)


def _encode_gzipped(inner: Codec, value: Any) -> bytes:
    return gzip.compress(inner.encode(value), mtime=0)


def _encode_text(value: Any) -> bytes:
    if not isinstance(value, str):
        raise TypeError("give bytes or text, or use an extension such as json, npy, cls or png")
    return value.encode()


def _encode_integer(value: Any) -> bytes:
    return b"%d" % (int(value) if isinstance(value, str) else operator.index(value))


def _encode_id(value: Any) -> bytes:
    return _encode_text(value) if isinstance(value, str) else _encode_integer(value)


def _decode_id(data: bytes) -> int | str:
    """A number only if it was stored as one could be, so that "007" stays text."""
    return int(data) if _WHOLE_NUMBER.fullmatch(data) else data.decode()


def _label_columns(data: bytes) -> dict[str, Any]:
    try:
        if -(2**63) <= (number := int(data)) < 2**63:
            return {"cls": number}
    except ValueError:
        pass
    raise SampleError(f"field 'cls' must be a whole number, got {data[:40]!r}")


def _file_columns(medium: media.Medium, data: bytes) -> dict[str, Any]:
    return medium.columns_of(medium.read_header(data))


def _encode_sound(extension: str, value: Any) -> bytes:
    return value.encode() if isinstance(value, str) else sounds.encode(extension, value)


def _encode_video(extension: str, value: Any) -> bytes:
    if not isinstance(value, str):
        raise TypeError("give the file's bytes")
    return value.encode()


def _file_rows(medium: media.Medium, encode: Callable[[str, Any], bytes]) -> dict[str, Codec]:
    columns = partial(_file_columns, medium)
    return {
        name: Codec(partial(encode, name), index_columns=columns, compressed=True)
        for name in (medium.name, *medium.extensions)
    }


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"JSON has no spelling for {type(value).__name__}")
    return value.tolist()


# The standard library's encoder, since msgspec would turn NaN into null.
_JSON = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_as_list)


def _encode_json(value: Any) -> bytes:
    if isinstance(value, str):  # As in webdataset, text is JSON that is already encoded.
        json.loads(value)
        return value.encode()
    return _JSON.encode(value).encode()


def _decode_json(data: bytes) -> Any:
    limits.check_nesting(data)
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:  # NaN is no JSON, but Python's encoder and so webdataset write it.
        return json.loads(data)


def _encode_cbor(value: Any) -> bytes:
    return from_extra("cbor2", "formats").dumps(value)


def _decode_cbor(data: bytes) -> Any:
    return from_extra("cbor2", "formats").loads(data)


def _refuse_pickles(values: list[bytes]) -> list[Any]:
    raise arrays.PickledError


def _rows(extensions: str, codec: Codec) -> dict[str, Codec]:
    return dict.fromkeys(extensions.split(), codec)


_UNKNOWN = Codec(_encode_text, plain_type=str)
_NUMPY = _batched(arrays.decode_numpy), _batched(partial(arrays.decode_numpy, allow_pickle=True))

CODECS: dict[str, Codec] = {
    **_rows("txt text transcript", Codec(_encode_text, _batched(bytes.decode), plain_type=str)),
    "cls": Codec(_encode_integer, _batched(int), index_columns=_label_columns, plain_type=int),
    **_rows("cls2 class count index inx", Codec(_encode_integer, _batched(int), plain_type=int)),
    "id": Codec(_encode_id, _batched(_decode_id)),
    **_rows("json jsn", Codec(_encode_json, _batched(_decode_json))),
    **_rows("mp msg msgpack", Codec(msgspec.msgpack.encode, _batched(msgspec.msgpack.decode))),
    "npy": Codec(arrays.encode_npy, *_NUMPY),
    "npz": Codec(arrays.encode_npz, *_NUMPY, compressed=True),
    **_rows("ten tb", Codec(arrays.encode_ten, _batched(arrays.decode_ten))),
    **_rows(
        "pkl pickle pyd", Codec(tensors.encode_pickle, _refuse_pickles, _batched(pickle.loads))
    ),
    **_rows("pth pt", Codec(tensors.encode_pth, _refuse_pickles, _batched(tensors.decode_pth))),
    "safetensors": Codec(tensors.encode_safetensors, _batched(tensors.decode_safetensors)),
    "cbor": Codec(_encode_cbor, _batched(_decode_cbor)),
    **_file_rows(media.IMAGE, images.encode),
    **_file_rows(media.AUDIO, _encode_sound),
    **_file_rows(media.VIDEO, _encode_video),
}
