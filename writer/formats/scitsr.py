"""The `scitsr` format: a JSON file for each image, with each cell's rows and columns."""

import posixpath
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from shards.errors import SourceError
from shards.format import splits
from shards.storage import Entry, Storage

from ..annotations import companions, grids, structure
from ..files import names
from ..files.gallery import Gallery
from ..files.source_files import Files, head_of, text_of
from ..options import Options
from ..source import Source
from . import Format

_FOLDERS = ("structure", "json")  # Where both exist, the first is read.
_EDGES = ("start_col", "start_row", "end_col", "end_row")
_SNIFFED_FILES, _SNIFFED_BYTES = 4, 1 << 14


class _Contents(msgspec.Struct):
    cells: list[dict[str, Any]]


def recognise(files: Files, options: Options) -> bool:
    """Whether a folder of structures has files that give their cells' rows."""
    return any(
        '"start_row"' in head_of(files.storage, entry.name, _SNIFFED_BYTES, options.encoding)
        for entries in _folders(files).values()
        for entry in entries[:_SNIFFED_FILES]
    )


def claimed(files: Files, options: Options) -> set[str]:
    """The JSON files and the images."""
    return {*names.ending_in(files.non_images, "json"), *companions.with_descriptions(files)}


def _folders(files: Files) -> dict[str, list[Entry]]:
    """Find the JSON files in each folder of structures, which may be SRC itself."""
    grouped = defaultdict(list)
    for entry in files.non_images:
        if names.extension(entry.name) == "json":
            grouped[posixpath.dirname(entry.name)].append(entry)
    best = {}
    for wanted in reversed(_FOLDERS):
        for folder in grouped:
            if posixpath.basename(files.storage.url(folder).rstrip("/")).lower() == wanted:
                best[posixpath.dirname(folder)] = folder
    if not best and files.options.format == "scitsr":
        return grouped
    return {folder: grouped[folder] for folder in sorted(best.values())}


def read(files: Files, options: Options) -> Source:
    """A sample for each structure."""
    folders = _folders(files)
    if not folders:
        raise SourceError(f"{files.storage.url()} has no structure/*.json. Check the path.")
    above = files.place.parent if "" in folders and files.place else files.place  # Holds img/.
    gallery = Gallery(replace(files, place=above))
    parts = defaultdict(list)
    for split, grouped in splits.group(
        [f"{folder}/" for folder in folders], options.answer
    ).items():
        for folder in grouped:
            entries = folders[folder[:-1]]
            files.account.use("annotations", files.storage, (e.name for e in entries), split)
            paths = [f"{names.stem(posixpath.basename(entry.name))}.png" for entry in entries]
            records = [structure.RawRecord(files.storage.url(n), size, n) for n, size, _ in entries]
            parts[split].append(structure.Part(folder.lstrip("/"), paths, records, stems=True))
    parse = partial(_parse, files.storage, options.encoding)
    source = structure.source("scitsr", files, gallery, parts, parse)
    source.notes.append("SciTSR does not say where on the image a cell lies, so none has a bbox.")
    return source


def _parse(storage: Storage, encoding: str | None, name: str) -> grids.Table:
    listed = msgspec.json.decode(text_of(storage, name, encoding), type=_Contents).cells
    spans, cells = [], []
    for place, cell in enumerate(listed):
        try:
            spans.append(
                [msgspec.convert(cell.pop(edge, None), int, strict=False) for edge in _EDGES]
            )
        except msgspec.ValidationError:
            raise SourceError(
                f"cells[{place}] needs a number for each of {', '.join(_EDGES)}"
            ) from None
        cells.append({"transcript": cell.pop("content", None), **cell})
    depth = max((bottom + 1 for _, top, _, bottom in spans if top == 0), default=0)
    return grids.table(spans, cells, range(depth))


FORMAT = Format(
    name="scitsr",
    priority=31,
    evidence="JSON files give the rows and columns of cells",
    recognise=recognise,
    read=read,
    options=("images",),
    claimed=claimed,
)
