"""Which files are tables, and reading one by itself."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from shards.errors import SourceError
from shards.format import rows
from shards.storage import Storage, listing

from ..files import names
from ..files.division import Division
from ..files.source_files import Files
from ..jobs.tasks import Problem
from ..options import Options
from . import (
    delimited,
    jsonl,
    typed,
)
from .base import Table, format_names

_Survey = Callable[[Division, Options], Table]
_SURVEYS: dict[str, _Survey] = {
    **dict.fromkeys((".csv", ".tsv"), delimited.survey),
    **dict.fromkeys((".jsonl", ".ndjson"), jsonl.survey),
    **dict.fromkeys(typed.SUFFIXES, typed.survey),
}
# Files with these names are often something else, so they count only when there are no others.
_LAST_RESORTS: dict[str, _Survey] = {".json": jsonl.survey, ".txt": delimited.survey}
_MAP_CACHE = re.compile(r"(?:.*/)?cache-[0-9a-f]+(?:_\d+_of_\d+)?\.arrow")  # Hugging Face's.


def named_as_tables(files: Files) -> bool:
    """Whether any file is named like a table."""
    return bool(_surveys_by_file([entry.name for entry in files.entries], _SURVEYS))


def holds_json_records(files: Files) -> bool:
    """Whether a `.json` file is an array of objects, or has one on each line."""
    found = _surveys_by_file([entry.name for entry in files.entries], {".json": jsonl.survey})
    return any(jsonl.looks_right(files.storage, name, files.options) for name in list(found)[:8])


def rows_of(
    storage: Storage,
    name: str,
    options: Options,
    notes: list[str] | None = None,
    is_text: Callable[[str], bool] = lambda column: False,
) -> Iterator[dict[str, Any]]:
    """Yield the rows of one table file, as `json` would hold them. SourceError for a bad row.

    What was assumed about the file is added to `notes`. `is_text` picks untyped CSV columns.
    """
    table = _survey_one_file(storage, name, options, is_text)
    if notes is not None:
        notes += table.notes
    for batch in table.read(name, table.schema.names):
        if isinstance(batch, Problem):
            raise SourceError(f"{batch.where}: {batch.reason}. Mend it.")
        yield from rows.spell(batch.rows)


def read_whole(
    path: str, options: Options, is_text: Callable[[str], bool]
) -> tuple[pa.Table, list[str]]:
    """Read one table file whole, with notes on what was assumed. `is_text` is as in `rows_of`."""
    found = listing.gather(path, options.storage_options)
    if len(found.entries) != 1:
        raise SourceError(f"{path} holds {len(found.entries):,} files. Name one table.")
    storage, name = found.storage, found.entries[0].name
    table, batches = _survey_one_file(storage, name, options, is_text), []
    for batch in table.read(name, table.schema.names):
        if isinstance(batch, Problem):
            raise SourceError(f"{batch.where}: {batch.reason}. Mend it.")
        batches.append(batch.rows)
    return pa.Table.from_batches(
        batches, batches[0].schema if batches else table.schema
    ), table.notes


def _survey_one_file(
    storage: Storage, name: str, options: Options, is_text: Callable[[str], bool]
) -> Table:
    survey = _surveys_by_file([name], _SURVEYS | _LAST_RESORTS).get(name, delimited.survey)
    if survey is delimited.survey:
        survey = partial(delimited.survey, is_text=is_text)
    # Each row here names a file, a sample or a class, and a class may well be called "total".
    return survey(Division.of_one_file(storage, name), replace(options, totals="keep"))


def _surveys_by_file(paths: Sequence[str], surveys: dict[str, _Survey]) -> dict[str, _Survey]:
    suffixes = {name: f".{names.extension(names.uncompressed(name))}" for name in paths}
    return {
        name: surveys[suffix]
        for name, suffix in suffixes.items()
        if suffix in surveys
        and not _MAP_CACHE.fullmatch(name)
        and (suffix not in typed.SUFFIXES or name == names.uncompressed(name))
    }


def tables_among(files: Files) -> tuple[_Survey, list[str]]:
    """Return the function that reads the tables, and their files, with part-2 before part-10."""
    paths = [entry.name for entry in files.entries]
    files.account.leave_out(
        "of Hugging Face's cache", files.storage, filter(_MAP_CACHE.fullmatch, paths), ""
    )
    found = _surveys_by_file(paths, _SURVEYS) or _surveys_by_file(paths, _LAST_RESORTS)
    if not _surveys_by_file(paths, _SURVEYS):
        # A README or a file of settings may lie beside the records.
        found = {
            n: s
            for n, s in found.items()
            if s is jsonl.survey and jsonl.looks_right(files.storage, n, files.options)
        } or found
    if not found:
        raise SourceError(
            f"{files.storage.url()} holds no table: it has {format_names(paths, 3)}. "
            f"A table's name ends in one of {', '.join(_SURVEYS)}."
        )
    examples = {survey: name for name, survey in found.items()}
    if len(examples) > 1:
        raise SourceError(
            f"{files.storage.url()} holds tables of different kinds, such as "
            f"{format_names(list(examples.values()))}. Name those to convert, as in '*.parquet'."
        )
    return next(iter(examples)), sorted(found, key=listing.natural)
