"""The rows of a table as tokenised documents, chats or preference pairs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from shards.errors import OptionError, SampleError, SourceError
from shards.format import media, rows, tokens

from ..jobs.tasks import Problem, Record
from ..options import Options
from ..transforms.tokens import chat_images, chats, documents, existing
from ..transforms.tokens.records import Draft, Records
from . import indexing, labels
from .base import Table, find_column, format_names
from .items import Piece, batch_from_ipc
from .linked import Linked
from .roles import Roles

_IMAGES = chat_images.COLUMNS[0]


def applies(table: Table, options: Options) -> bool:
    """Whether the rows become tokens: if an option says so, or if they hold only token ids."""
    if options.tokenizer is not None or options.end_token is not None:
        return True
    fields = [field for field in table.schema if field.name in existing.COLUMNS]
    return (
        len(fields) == len(table.schema)
        and existing.IDS in table.schema.names
        and all(rows.is_list(field.type) for field in fields)
        and not {"format", "columnar", "field", "text_column"}.intersection(options.given())
    )


def options_for_roles(table: Table, options: Options) -> Options:
    """Return the options from which the columns get their roles. The text fills no field."""
    filled = [field.name for field in table.schema if not pa.types.is_null(field.type)]
    usual = (
        find_column(name, filled) for name in chat_images.COLUMNS if options.processor is not None
    )
    column = options.image_column or next(filter(None, usual), None)
    return replace(options, text_column=None, image_column=column)


@dataclass(frozen=True, kw_only=True)
class Maker:
    """Gives a sample with the tokens, but not the text, for each row."""

    records: Records
    columns: list[str]  # The columns that a record may be made of.
    image_column: str | None  # The column of images, if it has no usual name.
    roles: Roles
    linked: Linked

    @classmethod
    def of(cls, table: Table, roles: Roles, linked: Linked, options: Options) -> "Maker":
        """Check the options against the table."""
        names = table.schema.names
        _check_columns(table.schema, options)
        for name in {tokens.COLUMN, tokens.FIRST_LABEL}.intersection(roles.index):
            raise OptionError(f"--index {name} would clash with a count of tokens. Leave it out.")
        if not options.chat:
            wanted = {*chats.TEXT_COLUMNS, *existing.COLUMNS, "label"}
            asked = {find_column(options.text_column or "", names), roles.key}
            asked |= {filled.column for filled in roles.fields.values()}
            names = [name for name in names if name in asked or name.strip().lower() in wanted]
        return cls(
            records=Records(options),
            columns=names,
            image_column=options.image_column and find_column(options.image_column, names),
            roles=roles,
            linked=linked,
        )

    @property
    def schema(self) -> pa.Schema:
        return documents.schema_with({name: e.type for name, e in self.roles.index.items()})

    def __call__(self, piece: Piece | Problem) -> Iterator[Record | Problem]:
        if isinstance(piece, Problem):
            yield piece
            return
        batch, roles = batch_from_ipc(piece.data), self.roles
        columns = {n: indexing.values(batch[e.column], e) for n, e in roles.index.items()}
        read, found = partial(self.linked.read, piece.file), self._json_rows(batch)
        drafts: dict[int, Draft] = {}
        errors: dict[int, Exception] = {}
        for at, row in enumerate(found):
            try:
                drafts[at] = self.records.draft(self._record(row), read)
            except (SampleError, SourceError) as error:
                errors[at] = error
            except RecursionError:
                errors[at] = SampleError("it is nested too deeply")
            except OptionError as error:  # This is never skipped.
                raise OptionError(f"{self._where(piece, at)}: {error}") from None
        encoded = dict(zip(drafts, self.records.encode([*drafts.values()]), strict=True))
        for at, row in enumerate(found):
            try:
                if at in errors:
                    raise errors[at]
                fields, counts = documents.fields_and_columns(*encoded[at])
                sample = (
                    {"__key__": roles.key_of(row, piece.first + at)} | fields | self._label(row)
                )
            except (SampleError, SourceError) as error:
                yield Problem(self._where(piece, at), str(error))
            else:
                if pictures := drafts[at].pictures:
                    sample[media.IMAGE.plural] = pictures
                yield sample, {name: values[at] for name, values in columns.items()} | counts

    def _where(self, piece: Piece, at: int) -> str:
        return f"{self.linked.where(piece.file)}, {piece.unit} {piece.places[at]}"

    def _json_rows(self, batch: pa.RecordBatch) -> list[dict[str, Any]]:
        """Return the rows as JSON would hold them, but with images' bytes left as bytes."""
        arrays = {name: batch[name] for name in self.columns}
        files = {
            name: arrays.pop(name).to_pylist()
            for name in self.columns
            if name not in self.roles.any_json
            and (name == self.image_column or name.strip().lower() in chat_images.COLUMNS)
        }
        found = rows.spell(self.roles.to_batch(arrays))
        for name in (name for name, array in arrays.items() if _has_structs(array.type)):
            for row in found:  # Arrow gives every struct the members that any has.
                row[name] = _without_nulls(row[name])
        return [
            row | {name: values[at] for name, values in files.items()}
            for at, row in enumerate(found)
        ]

    def _record(self, row: dict[str, Any]) -> dict[str, Any]:
        return chats.folded(row | {_IMAGES: row[self.image_column]} if self.image_column else row)

    def _label(self, row: dict[str, Any]) -> dict[str, int]:
        label, numbers = self.roles.fields.get("cls"), self.roles.class_numbers
        number = None if label is None else labels.class_number(row[label.column], numbers)
        return {} if number is None else {"cls": number}


def _check_columns(schema: pa.Schema, options: Options) -> None:
    """Refuse a table in which no row can be what the options ask for."""
    names = schema.names
    column = find_column(options.text_column or "text", names)
    if options.chat:
        if column is None if options.text_column else not chats.is_chat(names):
            raise OptionError(
                f"--chat needs a column {options.text_column or chats.LAYOUTS}. The table has "
                f"{format_names(names)}. Name a list of messages with --text-column."
            )
        return
    if options.tokenizer is None:
        if not find_column(options.text_column or existing.IDS, names):
            raise OptionError(
                f"The table has no column {existing.IDS}. For text, give --tokenizer."
            )
        return
    kind = labels.value_type(schema.field(column).type) if column else pa.null()
    has_ids = rows.is_list(kind) and pa.types.is_integer(kind.value_type)
    others = find_column(existing.IDS, names) or chats.answer_columns(
        chats.folded(dict.fromkeys(names, 0))
    )
    if not (rows.is_text(kind) or has_ids or (others and not options.text_column)):
        hint = " These look like chats: give --chat." if chats.is_chat(names) else ""
        raise OptionError(
            f"The table has no column of text named {options.text_column or 'text'!r}. It has "
            f"{format_names(names, 30)}. Name one with --text-column.{hint}"
        )


def _has_structs(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) or (rows.is_list(kind) and _has_structs(kind.value_type))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
