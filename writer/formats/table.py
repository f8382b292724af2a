"""Tables: CSV, TSV, JSON, Parquet and Arrow. Each row becomes a sample, in order."""

from functools import partial

from shards.errors import SourceError
from shards.storage import Storage

from ..files import names
from ..files.division import Division
from ..files.source_files import Files
from ..files.splitting import by_split
from ..options import COLUMN_OPTIONS, Options
from ..source import Source
from ..tables import (
    common_voice,
    delimited,
    media_columns,
    partitions,
    samples,
    table_files,
    table_splits,
)
from ..tables.base import Table, format_names
from . import Format

_CSV_OPTIONS = ("delimiter", "decimal", "header", "totals")
_TOKEN_OPTIONS = ("tokenizer", "processor", "chat", "chat_template", "end_token")


def read(files: Files, options: Options) -> Source:
    """Inspect the tables. All splits get one schema and one list of classes."""
    survey, paths = table_files.tables_among(files)
    groups, notes = common_voice.by_split(files, paths) or (by_split(files, paths, "rows"), [])
    read_as = survey
    if survey is delimited.survey and media_columns.cells_name_recordings(files, paths[0]):
        read_as = partial(delimited.survey, is_text=media_columns.is_transcript_column)
    table = read_as(Division.of(files, groups), options)
    table = partitions.with_partition_columns(table)
    table.notes[:] = notes + table.notes + _check_same_columns(table, groups, files.storage)
    if not table.typed and not table.schema.names:
        raise SourceError(f"{files.storage.url(paths[0])} is empty. Check the file.")
    if samples.CHATS.intersection(table.schema.names):
        # Chats draw on a pool of images, such as all of COCO.
        pool = (entry.name for entry in files.entries if names.medium_of(entry.name))
        files.account.leave_out("that no conversation names", files.storage, pool, "")
    if survey is not delimited.survey:
        unused = [name for name in _CSV_OPTIONS if getattr(options, name) is not None]
        table.notes.extend(f"--{name} is for CSV files, and was not used." for name in unused)
    return Source(
        format="table",
        splits=table_splits.splits_of(table, files, options),
        notes=table.notes,
    )


def _check_same_columns(table: Table, groups: dict[str, list[str]], storage: Storage) -> list[str]:
    """Refuse different tables in one split. A split may lack columns, as tests lack labels."""
    notes = []
    for split, group in groups.items():
        if not (known := [name for name in group if name in table.columns]):
            continue  # Other parts of the job read them.
        first, *others = known
        for name in others:
            if odd := sorted(set(table.columns[first]) ^ set(table.columns[name])):
                raise SourceError(
                    f"{storage.url(first)} and {storage.url(name)} are different tables: only "
                    f"one has {format_names(odd, 4)}. Convert each by itself, or name the files "
                    "to join."
                )
        if absent := [c for c in table.schema.names if c not in table.columns[first]]:
            notes.append(f"The split {split!r} lacks {format_names(absent)}: null in its rows.")
    return notes


FORMAT = Format(
    name="table",
    priority=80,
    evidence="files are named as tables",
    recognise=lambda files, options: table_files.named_as_tables(files),
    read=read,
    options=("images", "columnar", "segments", *_TOKEN_OPTIONS, *COLUMN_OPTIONS, *_CSV_OPTIONS),
)
