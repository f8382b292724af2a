"""The columns of a table that hold or name sounds, videos, or lists of files."""

import json
import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import pyarrow as pa

from shards.errors import SampleError, ShardsError
from shards.format import media, rows
from shards.format.features import TEXT_NAMES, is_file

from ..files import names, text_lines
from ..files.source_files import Files, head_of
from . import jsonl
from .base import Batch, Table, format_names

_HEAD_BYTES, _CELLS_CHARACTERS = 1 << 16, 8000
_MOST_PROBED = 8  # How many files, and values of a column, are looked at.
_RECORDINGS = "|".join((*media.AUDIO.extensions, *media.VIDEO.extensions))
_NAMES_MEDIA = re.compile(
    rf'\.(?:{_RECORDINGS})"|\[\s*"[^"]+\.(?:{"|".join(media.IMAGE.extensions)})"', re.IGNORECASE
)
_RECORDING_CELL = re.compile(rf'\.(?:{_RECORDINGS})[" ]*(?:[,;|\t\r\n]|\Z)', re.IGNORECASE)


def records_name_media(files: Files) -> bool:
    """Whether JSON records name sounds, videos or lists of images, as manifests and chats do."""
    found = names.ending_in(files.non_images, "json", "jsonl", "ndjson")
    for name in names.one_of_each_series(sorted(found, key=len))[:_MOST_PROBED]:
        head = head_of(files.storage, name, _HEAD_BYTES, files.options.encoding)
        if _NAMES_MEDIA.search(head) and not posixpath.basename(name).lower().startswith(
            "metadata."
        ):
            lines = names.extension(name) != "json" or '"audio_filepath"' in head  # As NeMo's.
            if lines or jsonl.looks_right(files.storage, name, files.options):
                return True
    return False


def is_transcript_column(column: str) -> bool:
    """Whether a column is named like a transcript or a caption, in which "1.50" is text."""
    return column.strip().lower().endswith((*TEXT_NAMES, "translation"))


def cells_name_recordings(files: Files, name: str) -> bool:
    """Whether the first lines of a text file have a cell that names a sound or a video."""
    head = next(
        text_lines.read(files.storage, name, files.options, _CELLS_CHARACTERS, sniffing=True), ""
    )
    return _RECORDING_CELL.search(head) is not None


def paths_in(cell: Any) -> list[Any]:
    """Return the entries of a cell that holds a list of paths, or one, or none."""
    return cell if isinstance(cell, list) else [cell] if cell else []


def infer_fields(
    table: Table, features: Mapping[str, Any], taken: Mapping[str, str], notes: list[str]
) -> dict[str, str]:
    """Find the columns that fill `audio`, `video` and the lists, besides those `taken`."""
    candidates = [f for f in table.schema if f.name not in taken.values() and _may_hold_files(f)]
    fitting: dict[str, list[str]] = {}
    for column, cells in _first_cells(table, candidates).items():
        files = [file for cell in cells for file in paths_in(cell)][:_MOST_PROBED]
        if medium := _medium_of(column, files, features.get(column, {})):
            several = any(isinstance(cell, list) for cell in cells)
            filled = medium.main_field(taken) or medium.plural in taken
            if not filled and (several or medium is not media.IMAGE):
                fitting.setdefault(medium.plural if several else medium.name, []).append(column)
    found = {}
    for field, columns in fitting.items():
        found[field] = next((column for column in columns if column.lower() == field), columns[0])
        notes.append(f"Column {found[field]!r} fills {field}.")
        if others := [column for column in columns if column != found[field]]:
            notes.append(
                f"The files in {format_names(others)} are not stored as fields. To store them, "
                f"give a --field such as other.{field.removesuffix('s')}={others[0]}."
            )
    return found


def _may_hold_files(field: pa.Field) -> bool:
    kind = field.type.value_type if rows.is_list(field.type) else field.type
    named = rows.is_bytes(field.type) and field.name.lower() in media.BY_NAME
    return rows.is_text(kind) or is_file(kind) or named


def _first_cells(table: Table, fields: list[pa.Field]) -> dict[str, list[Any]]:
    """Return a few non-empty cells of each column. In chats, the first file may come late."""
    cells: dict[str, list[Any]] = {field.name: [] for field in fields}
    for name in table.sampled if fields else ():
        wanted = [f for f in fields if not cells[f.name] and f.name in table.columns[name]]
        for batch in table.read(name, [field.name for field in wanted]) if wanted else ():
            if not isinstance(batch, Batch):
                continue
            for field in wanted:
                cells[field.name] = cells[field.name] or _non_empty_cells(
                    batch.rows[field.name], field
                )
            late = (f.name for f in wanted if f.name.lower().removesuffix("s") in media.BY_NAME)
            if all(map(cells.get, late)):
                break
    return {column: values for column, values in cells.items() if values}


def _non_empty_cells(array: pa.Array, field: pa.Field) -> list[Any]:
    values = (value.as_py() for value in rows.plain(array).drop_null())
    if field.metadata == rows.ANY_JSON:  # Only all of them show whether any is a list.
        return list(filter(None, map(json.loads, values)))
    return list(islice(filter(None, values), 2))


def _medium_of(column: str, files: list[Any], feature: Mapping[str, Any]) -> media.Medium | None:
    """Infer the medium of some files from Hugging Face's features, their names or their bytes."""
    if not files:
        return None
    if isinstance(files[0], dict | bytes):
        if medium := media.BY_NAME.get(str(feature.get("feature", feature).get("_type")).lower()):
            return medium
        file = files[0] if isinstance(files[0], dict) else {"bytes": files[0]}
        if medium := names.medium_of(str(file.get("path"))):
            return medium
        for medium in (media.IMAGE, media.VIDEO, media.AUDIO):  # A video has sound too.
            # A missing library matters only if the column's name says that it is needed.
            named = column.lower().removesuffix("s") == medium.name
            with suppress(SampleError if named else ShardsError):
                medium.read_header(file.get("bytes") or b"")
                return medium
        return None
    local = [file.strip() if isinstance(file, str) and "://" not in file else "" for file in files]
    kinds = set(map(names.medium_of, local))
    # MP4 and WebM files may hold only sound.
    if kinds <= {media.AUDIO, media.VIDEO} and (len(kinds) > 1 or "audio" in column.lower()):
        return media.AUDIO
    return kinds.pop() if len(kinds) == 1 else None
