"""What each column of a table is for: the key, a field, or the index."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import pyarrow as pa
from pyarrow import types

from shards.errors import OptionError, SampleError
from shards.format import images, index, media, rows
from shards.format.features import IMAGE_NAME, USUAL_NAMES, features_of, is_file, text_column
from shards.format.recordings import excerpt

from ..files import names
from ..options import Options
from ..output.encoding import Encoder
from . import indexing, labels, media_columns, times
from .base import Batch, Table, find_column, format_names
from .times import Times

# Text in a column that fills a field of one of these kinds is the path of a file.
_MEDIA = {
    *media.BY_NAME,
    *media.BY_EXTENSION,
    *("npy", "npz", "pt", "pth", "safetensors", "pdf", "bin"),
}
_FLAGS = {images.MAIN: "image_column", "cls": "label_column", "txt": "text_column"}

# "file" is Hugging Face's struct of bytes and path. Bytes leave `json`; the others stay in it too.
# "files" and "paths" are lists of those two.
Holding = Literal["bytes", "file", "path", "files", "paths", "label", "text", "json", "array"]


class FieldSource(NamedTuple):
    """The column that fills a field, and what its cells hold."""

    column: str
    holding: Holding


@dataclass(frozen=True, kw_only=True)
class Roles:
    key: str | None
    fields: dict[str, FieldSource]
    index: dict[str, indexing.Indexed]
    classes: list[str] | None
    class_numbers: dict[str, int] | None  # If the labels are text.
    any_json: list[str]  # The columns that hold JSON of no one type.
    assumed: list[str]  # The fields of sounds, videos and lists that were inferred, not asked for.
    times: Times | None = None  # If a row may mean only a part of its sound or video.

    @property
    def file_columns(self) -> list[FieldSource]:
        """The columns whose cells may name files."""
        return [
            filled for filled in self.fields.values() if filled.holding.startswith(("file", "path"))
        ]

    @property
    def recording_fields(self) -> list[str]:
        """The fields that hold one sound or video each."""
        return [field for field in self.fields if media.of_field(field) in media.RECORDED]

    @property
    def index_schema(self) -> pa.Schema:
        types = {field.name: field.type for field in index.SAMPLE_SCHEMA}
        return pa.schema(types | {name: entry.type for name, entry in self.index.items()})

    def key_of(self, row: Mapping[str, Any], number: int) -> str:
        """Return the key of a row in its JSON form. `number` is its number in the split."""
        if self.key is None:
            return f"{number:09d}"
        key = row[self.key]
        if key is None or not str(key).strip():
            raise SampleError(f"it has no key in column {self.key!r}")
        return rows.key_text(key)

    def to_batch(self, arrays: Mapping[str, pa.Array]) -> pa.RecordBatch:
        """Make a batch of some columns, and restore the metadata of those that hold any JSON."""
        marks = dict.fromkeys(self.any_json, rows.ANY_JSON)
        schema = pa.schema(pa.field(n, a.type, metadata=marks.get(n)) for n, a in arrays.items())
        return pa.record_batch(list(arrays.values()), schema)

    def describe(self, schema: pa.Schema) -> dict[str, Any]:
        fields = {field: filled.column for field, filled in self.fields.items()}
        return rows.describe(schema, self.key, fields, {n: e.column for n, e in self.index.items()})


def assign(table: Table, options: Options, notes: list[str], finds_media: bool = True) -> Roles:
    """Assign the roles from the options, from Hugging Face's features, and from the cells."""
    schema = table.schema
    features = features_of(schema)
    columns = _asked_fields(options, schema)
    if images.MAIN in columns and _holds_several(schema.field(columns[images.MAIN])):
        columns[media.IMAGE.plural] = columns.pop(images.MAIN)
    assumed = media_columns.infer_fields(table, features, columns, notes) if finds_media else {}
    columns |= assumed
    if assumed.keys() & media.BY_NAME and "txt" not in columns:
        texts = [f.name for f in schema if rows.is_text(f.type) and f.metadata != rows.ANY_JSON]
        _fill_by_default(columns, "txt", filter(None, [text_column(texts)]), notes)
    if not any(field.lower() in images.EXTENSIONS for field in columns):
        pictures = (f.name for f in schema if _is_picture(table, f, features.get(f.name, {})))
        _fill_by_default(columns, images.MAIN, pictures, notes)
    elif images.MAIN in columns:
        raise OptionError(
            "A --field named after an image format would be taken for the main image. "
            "Give it a longer name, such as --field mask.png=COLUMN."
        )
    classed = (name for name in schema.names if features.get(name, {}).get("names"))
    _fill_by_default(columns, "cls", classed, notes)
    notes += _notes_on_unused_images(table, columns)
    fields = {f: FieldSource(c, _holding_of(f, schema.field(c))) for f, c in columns.items()}
    classes = numbers = None
    if (label := columns.get("cls")) is not None:
        classes = labels.class_names(table, label, features.get(label, {}), notes)
        if rows.is_text(labels.value_type(schema.field(label).type)):
            numbers = {name: n for n, name in enumerate(classes or ())}
    key = None if options.key_column is None else _key_column(options.key_column, schema)
    asked = [_require_column("--index", name, schema) for name in _as_list(options.index)]
    taken = {"json", images.MAIN, *images.EXTENSIONS, *fields}
    if media.IMAGE.main_field(fields):
        taken |= {"width", "height"}
    for medium in media.MEDIA:
        if medium.name in assumed or _is_list(medium.plural, fields):
            taken |= {*medium.columns, medium.count_column, medium.name}
    timed = None
    if options.segments and any(medium.main_field(fields) for medium in media.RECORDED):
        timed = times.find_columns(schema.names)
    if timed and timed.start:
        taken |= {*excerpt.COLUMNS, "duration"}
        notes.append(f"Each row is the part of its file that {' and '.join(timed.names)} name.")
    return Roles(
        key=key,
        fields=fields,
        index=indexing.choose(schema, asked, taken, notes),
        classes=classes,
        class_numbers=numbers,
        any_json=[field.name for field in schema if field.metadata == rows.ANY_JSON],
        assumed=list(assumed),
        times=timed,
    )


def _is_list(field: str, fields: Mapping[str, FieldSource]) -> bool:
    return field in fields and fields[field].holding in ("files", "paths")


def _holds_several(column: pa.Field) -> bool:
    """Whether a column holds lists of files or of paths, perhaps among single paths."""
    inner = column.type.value_type if rows.is_list(column.type) else pa.null()
    return is_file(inner) or rows.is_text(inner) or column.metadata == rows.ANY_JSON


def only_asked(roles: Roles, options: Options, notes: list[str]) -> Roles:
    """Drop the image and the index columns that nobody asked for, and the notes on them."""
    copied = {name: entry for name, entry in roles.index.items() if not entry.length}
    columns = list(dict.fromkeys(entry.column for entry in copied.values()))
    asked = {find_column(str(name), columns) for name in _as_list(options.index)}
    kept = {name: entry for name, entry in copied.items() if entry.column in asked}
    stale = [f"as {name!r}, since that name is taken." for name in roles.index.keys() - kept]
    stale += [f"fills {images.MAIN}.", "stays in json"]
    notes[:] = [note for note in notes if not any(words in note for words in stale)]
    unasked = images.MAIN if options.processor is None else None
    fields = {field: filled for field, filled in roles.fields.items() if field != unasked}
    return replace(roles, fields=fields, index=kept)


def _as_list(value: Sequence[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def _require_column(option: str, name: Any, schema: pa.Schema) -> str:
    if (column := find_column(str(name), schema.names)) is None:
        raise OptionError(
            f"{option}: the table has no column {name!r}. "
            f"Name one of {format_names(schema.names, 30)}."
        )
    return column


def _key_column(name: str, schema: pa.Schema) -> str:
    column = _require_column("--key-column", name, schema)
    kind = schema.field(column).type
    if types.is_nested(kind) or (rows.is_bytes(kind) and not types.is_fixed_size_binary(kind)):
        raise OptionError(f"--key-column takes text or numbers, but {column!r} holds {kind}.")
    return column


def _asked_fields(options: Options, schema: pa.Schema) -> dict[str, str]:
    """Return the column for each field that the options name."""
    columns = {
        field: _require_column(f"--{flag.replace('_', '-')}", getattr(options, flag), schema)
        for field, flag in _FLAGS.items()
        if getattr(options, flag) is not None
    }
    given = options.field
    pairs = (
        [f"{f}={c}" for f, c in given.items()] if isinstance(given, Mapping) else _as_list(given)
    )
    for pair in pairs:
        field, equals, name = pair.partition("=")
        if not equals:
            raise OptionError(f"--field takes FIELD=COLUMN, such as flac=audio; got {pair!r}.")
        if field.lower() in ("json", *map(str.lower, columns)) or field.startswith("__"):
            raise OptionError(f"--field {pair}: the name {field!r} is taken. Choose another.")
        try:
            Encoder().encode({"__key__": "k", field: b"0"}, None)
        except SampleError:
            raise OptionError(
                f"--field {pair}: a field's name has up to 100 characters, without slashes, "
                "control characters or a leading dot."
            ) from None
        columns[field] = _require_column("--field", name, schema)
    return columns


def _fill_by_default(columns: dict[str, str], field: str, fitting: Any, notes: list[str]) -> None:
    """Fill a field that no option fills, from the column of the usual name or else the first."""
    free = [] if field in columns else [name for name in fitting if name not in columns.values()]
    if free:
        usual = (name for name in free if name.lower() in USUAL_NAMES)
        columns[field] = next(usual, free[0])
        others = [name for name in free if name != columns[field]]
        choose = f" --{_FLAGS[field].replace('_', '-')} can name {format_names(others)} instead."
        notes.append(f"Column {columns[field]!r} fills {field}.{choose if others else ''}")


def _is_picture(table: Table, field: pa.Field, feature: Mapping[str, Any]) -> bool:
    """Whether a column holds images. Audio has the same struct, so the first value may decide."""
    if rows.is_bytes(field.type) and IMAGE_NAME.fullmatch(field.name):
        return _holds_image(_first_values(table, [field.name]).get(field.name))
    if not is_file(field.type):
        return False
    if "_type" in feature:
        return bool(feature["_type"] == "Image")
    for name in table.sampled:
        for batch in table.read(name, [field.name]):
            if isinstance(batch, Batch) and len(files := batch.rows[0].drop_null()):
                file = files[0].as_py()
                if file["bytes"] is None:
                    return images.is_image(file["path"] or "")
                with suppress(SampleError):
                    return bool(images.read_header(file["bytes"]))
                return False
    return False


def _first_values(table: Table, columns: list[str]) -> dict[str, Any]:
    first = table.first_rows(next(iter(table.sampled)), columns) if columns else None
    values = {
        column: rows.plain(first[column]).drop_null() for column in columns if first is not None
    }
    return {column: own[0].as_py() for column, own in values.items() if len(own)}


def _holds_image(value: Any) -> bool:
    with suppress(SampleError):
        return isinstance(value, bytes) and bool(images.read_header(value))
    return False


def _notes_on_unused_images(table: Table, columns: Mapping[str, str]) -> list[str]:
    """Return a note on each column that holds or names images, but stays in `json`."""
    if media.IMAGE.main_field(columns) or media.IMAGE.plural in columns:
        return []
    plain = (f for f in table.schema if rows.is_bytes(f.type) or rows.is_text(f.type))
    firsts = _first_values(table, [f.name for f in plain if f.name not in columns.values()])
    return [
        f"Column {column!r} holds or names images, but stays in json. To store them, give "
        f"--image-column {column}."
        for column, value in firsts.items()
        if _holds_image(value)
        or (isinstance(value, str) and names.is_image(value) and "://" not in value)
    ]


def _holding_of(field: str, column: pa.Field) -> Holding:
    kind = labels.value_type(column.type)
    extension = field.rpartition(".")[2].lower()
    if field == "cls":
        return "label"
    if field in media.BY_PLURAL and _holds_several(column):
        return "files" if rows.is_list(kind) and is_file(kind.value_type) else "paths"
    if rows.is_bytes(kind):
        return "bytes"
    if is_file(kind):
        return "file"
    if rows.is_text(kind) and extension in _MEDIA:
        return "path"
    if extension == "json":
        return "json"
    if extension == "npy" and rows.is_list(kind):
        while rows.is_list(kind):
            kind = kind.value_type
        if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
            return "array"
    elif extension not in _MEDIA and not types.is_nested(kind):
        return "text"
    takes = "paths or bytes" if extension in _MEDIA else "text, numbers or bytes"
    raise OptionError(
        f"The field {field!r} takes {takes}, but column {column.name!r} holds {column.type}. "
        "Name another column, or a field that ends in .json."
    )
