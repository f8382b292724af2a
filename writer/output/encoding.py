"""A sample, checked and turned into tar members and an index row."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple

import pyarrow as pa
from msgspec import Struct

from shards import native
from shards.errors import SampleError
from shards.format import codecs, index, media, tar
from shards.format.labels import Renumbering
from shards.format.limits import KEY_BYTES, SAMPLE_BYTES, check_depth, check_nesting
from shards.format.recordings import excerpt

from . import long_files, media_fields

_NOTHING_KNOWN = media_fields.Stored({}, {}, {})
_FIELD_NAME = re.compile(r"[^./\\\x00-\x1f\ud800-\udfff][^/\\\x00-\x1f\ud800-\udfff]{0,99}")


class Shape(Struct, frozen=True, eq=False):
    """What follows from the names of a sample's fields."""

    fields: tuple[str, ...]
    plain_types: tuple[type | None, ...]  # Of each field's codec.
    json: list[int]
    files: dict[media.Medium, dict[str, int]]  # The place of each field that fills the index.
    cls: int | None
    is_recorded: bool = False  # Whether it has a sound or a video.


class Encoded(Struct, gc=False):
    """A Struct, which is made in a fifth of a named tuple's time."""

    key: str
    shape: Shape
    contents: list[Any]  # Bytes, or an Excerpt for a long recording or a segment.
    cls: int | None
    columns: dict[str, Any] | None  # The others.
    size: int  # In a tar, not counting a PAX header.


class ColumnTypes(NamedTuple):
    """What the samples so far say of the index's columns."""

    schema: pa.Schema
    fitting: frozenset[tuple[str, type]] = frozenset()  # Known to fit the schema.


class Encoder:
    """Encodes samples, and refuses one whose columns do not fit those before it.

    The columns in `omitted` are not filled from the samples' files. With a `renumbering`, labels
    get the numbers that their names have in the dataset.
    """

    def __init__(
        self,
        schema: pa.Schema = index.SAMPLE_SCHEMA,
        omitted: Collection[str] = (),
        renumbering: Renumbering | None = None,
    ) -> None:
        self._omitted, self._renumbering = omitted, renumbering or None
        self.types = ColumnTypes(schema)  # Put the earlier value back if a sample is refused.
        self._shapes: dict[tuple[str, ...], Shape] = {}
        self._last_shape = Shape(("__key__",), (None,), [], {}, None)  # Which no sample has.

    def encode(self, sample: Mapping[str, Any], given: Mapping[str, Any] | None) -> Encoded:
        """Check a sample, and encode its fields and the index columns `given` with it."""
        try:
            key = sample["__key__"]
        except (KeyError, TypeError, IndexError):
            raise SampleError('A sample must be a dict with a "__key__" and its fields.') from None
        types = self.types
        try:
            if type(key) is not str or not key.isascii() or not 0 < len(key) <= KEY_BYTES:
                key = _checked_key(key)
            stored, shape, core = _NOTHING_KNOWN, self._last_shape, native.core
            plain = core and core.encode_plain(sample, shape.fields, shape.plain_types)
            if plain and not (shape.is_recorded and plain[1] >= excerpt.LONG_BYTES):
                contents, size = plain
            else:
                if not media_fields.NAMES.isdisjoint(sample):
                    stored = media_fields.as_stored(sample)
                    sample = stored.sample
                shape = self._shapes.get(tuple(sample)) or self._learn(tuple(sample))
                self._last_shape = shape
                encode: Any = long_files.encoded if shape.is_recorded else codecs.encode
                contents = [encode(field, sample[field]) for field in shape.fields]
                size = sum(map(long_files.tar_size, contents))
            if size > SAMPLE_BYTES:
                raise SampleError(f"it is larger than the limit of {SAMPLE_BYTES >> 30} GiB")
            for place in shape.json:
                _check_nesting(contents[place])
            cls = None
            if shape.cls is not None:
                cls = sample["cls"]
                if type(cls) is not int or not -(2**63) <= cls < 2**63:
                    cls = codecs.index_columns("cls", contents[shape.cls])["cls"]
            encoded = Encoded(key, shape, contents, cls, None, size)
            if given or shape.files or stored.counts:
                self._add_columns(encoded, stored, given or {})
            if self._renumbering is not None:
                _renumber(encoded, self._renumbering)
            return encoded
        except SampleError as error:
            self.types = types
            raise SampleError(f"Sample {key!r:.200}: {error}.") from error.__cause__

    def is_plain(self, shape: Shape) -> bool:
        """Whether `encode` only spells out the text and numbers of such samples without columns."""
        needs_more = shape.json or shape.files or shape.is_recorded or self._renumbering
        return not needs_more and None not in shape.plain_types

    def _learn(self, names: tuple[str, ...]) -> Shape:
        for name in names:
            if not isinstance(name, str) or not _FIELD_NAME.fullmatch(name):
                raise SampleError(
                    f"{name!r:.200} cannot name a field. Use up to 100 characters, "
                    "without slashes, control characters or a leading dot"
                )
        stored = tuple(sorted(name for name in names if not name.startswith("__")))
        if not stored:
            raise SampleError("it has no field")
        if len({name.lower() for name in stored}) < len(stored):
            raise SampleError("two of its fields differ only in letter case")
        indexed = media_fields.indexed_fields(stored)
        shape = Shape(
            stored,
            tuple(codecs.codec_of(name).plain_type for name in stored),
            [n for n, name in enumerate(stored) if name.rpartition(".")[2] in ("json", "jsn")],
            {medium: {f: stored.index(f) for f in own} for medium, own in indexed.items()},
            stored.index("cls") if "cls" in stored else None,
            any(media.of_field(name) in media.RECORDED for name in stored),
        )
        if len(self._shapes) < 1024:
            self._shapes[names] = shape
        return shape

    def _add_columns(
        self, sample: Encoded, stored: media_fields.Stored, given: Mapping[str, Any]
    ) -> None:
        columns: dict[str, Any] = {} if sample.cls is None else {"cls": sample.cls}
        recorded: dict[str, Any] = {}
        for medium, places in sample.shape.files.items():
            files = {field: sample.contents[place] for field, place in places.items()}
            found = media_fields.columns_of(files, stored.known)
            (columns if medium is media.IMAGE else recorded).update(found)
        recorded |= stored.counts
        if recorded.get("recording", "") is None:  # A segment of a file that is only its sample's.
            recorded["recording"] = sample.key
        for name, value in given.items():
            if hasattr(value, "tolist"):
                value = value.tolist()
            if (name, type(value)) not in self.types.fitting:
                self._check_column(name, value)
            if type(value) is int and not -(2**63) <= value < 2**63 and not self._unsigned(name):
                raise SampleError(f"column {name!r} holds {value}, which needs more than 64 bits")
            if name not in columns:
                columns[name] = value
            elif value is not None and value != columns[name]:
                raise SampleError(f"its {name} is {columns[name]}, but the column says {value}")
        # The user's own `duration` may be in another unit, and is left as it is.
        for name, value in recorded.items():
            if name in self._omitted:
                continue
            if name not in columns or (columns[name] is None and name in ("width", "height")):
                with suppress(SampleError):
                    if (name, type(value)) not in self.types.fitting:
                        self._check_column(name, value)
                    columns[name] = value
        sample.cls, sample.columns = columns.pop("cls", None), columns

    def _unsigned(self, name: str) -> bool:
        return self.types.schema.field(name).type == pa.uint64()

    def _check_column(self, name: Any, value: Any) -> None:
        if not isinstance(name, str) or name in ("", "key") or name.startswith("__"):
            raise SampleError(f"{name!r} cannot name a column: 'key' and '__...' are reserved")
        try:
            check_depth([value])
        except ValueError as error:
            raise SampleError(f"column {name!r} cannot be stored: {error}") from None
        if name in index.SAMPLE_SCHEMA.names and not (value is None or type(value) is int):
            raise SampleError(f"column {name!r} must be a whole number, got {value!r:.80}")
        try:
            kind = pa.scalar(0 if type(value) is int else value).type
            if type(value) is int and name in self.types.schema.names and self._unsigned(name):
                kind = pa.uint64()
            schema = index.unify([self.types.schema, pa.schema({name: kind})])
        except (pa.ArrowException, SampleError, OverflowError) as error:
            raise SampleError(f"column {name!r} cannot hold {value!r:.80} ({error})") from None
        fitting = self.types.fitting
        if not isinstance(value, list | tuple | dict):  # Their type depends on what they hold.
            fitting |= {(name, type(value))}
        self.types = ColumnTypes(schema, fitting)


def _renumber(sample: Encoded, renumbering: Renumbering) -> None:
    fields, changed = sample.shape.fields, {}
    if sample.cls is not None and sample.cls in renumbering.classes:
        sample.cls = renumbering.classes[sample.cls]
        changed = {"cls": b"%d" % sample.cls} if "cls" in fields else {}
    if renumbering.categories and "json" in fields:
        changed["json"] = renumbering.of_json(sample.contents[fields.index("json")])
    for name, data in changed.items():
        place = fields.index(name)
        sample.size += tar.padded(len(data)) - tar.padded(len(sample.contents[place]))
        sample.contents[place] = data


def _checked_key(key: Any) -> str:
    if not isinstance(key, str) or not key:
        hint = f", such as {str(key)!r}" if isinstance(key, Integral) else ""
        raise SampleError(f"a key must be text that is not empty{hint}")
    try:
        data = key.encode()
    except UnicodeEncodeError:
        raise SampleError("its key is not valid Unicode. Rename its file") from None
    if len(data) > KEY_BYTES:
        raise SampleError(f"its key is longer than the limit of {KEY_BYTES:,} bytes")
    return data.decode()


def _check_nesting(text: bytes) -> None:
    try:
        check_nesting(text)
    except ValueError as error:
        raise SampleError(str(error)) from None
