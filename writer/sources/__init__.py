"""Source formats, one module each, and telling which one a source is.

A format's module has `recognise(files, options) -> bool`, `read(files, options) -> Source`, and
`OPTIONS`, the names of the options that it takes besides those that all do. It may have
`claimed(files, options)`, the names of the files that then say nothing for a later format, and
`scaled(described, x_factor, y_factor, size)`, a sample's `json` for its image at another size.
"""

import codecs
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from shards.checks import choice
from shards.errors import OptionError, SourceError
from shards.writer import fingerprints
from shards.writer.sources import names, scaling, splits
from shards.writer.sources.base import COLUMN_OPTIONS, Options, Source, Split
from shards.writer.sources.files import Files, open_files

# Annotations come before the images and tables that they claim.
FORMATS = (
    "mnist",
    "cifar",
    "svhn",
    "stl10",
    "lsun",
    "tfrecord",
    "pubtabnet",
    "scitsr",
    "lrc",
    "coco",
    "voc",
    "yolo",
    "webdataset",
    "images",
    "table",
)

_FOR_ALL = ("format", "split", "encoding", "storage_options", "max_side", "quality")


@contextmanager
def read(src: Any, options: Options, dst: str) -> Iterator[Source]:
    """Understand a source: files, or a Dataset. The URL `dst` is no part of it."""
    _check_encoding(options.encoding)
    if options.format is not None:
        _check_options(choice("format", options.format, FORMATS), options)
    if hasattr(src, "index") and hasattr(src, "metadata"):  # The writer cannot import Dataset.
        choice("The format of a Dataset", options.format or "webdataset", ["webdataset"])
        _check_options("webdataset", options)
        yield _as_asked(_module("webdataset").read_view(src, options), options, src.content_id)
        return
    with open_files(src, options, dst) as files:
        name, files = _recognise(files, options)
        _check_options(name, options)
        source = _module(name).read(files, options)
        # Each item of an image folder shows its own file, so mending one keeps the other shards.
        seen = [e for e in files.seen if name != "images" or not names.is_image(e.name)]
        yield _as_asked(source, options, fingerprints.of_values(seen))


def _as_asked(source: Source, options: Options, stamp: str) -> Source:
    chosen = splits.select([split.name for split in source.splits], options.split)
    kept = [split for split in source.splits if split.name in chosen]
    scaled = [scaling.applied(split, options, _scales(source.format, split)) for split in kept]
    return dataclasses.replace(source, splits=scaled, stamp=stamp)


def _scales(name: str, split: Split) -> dict[str, scaling.Scale]:
    """What scales `json`, by the member that marks its layout. A repacked dataset keeps its own."""
    makers = {"annotations": name, "cells": name}
    if name == "webdataset":
        makers = {"cells": "pubtabnet"}
        makers |= {"annotations": "coco"} if "categories" in split.metadata else {}
    modules = {marker: _module(maker) for marker, maker in makers.items()}
    return {marker: m.scaled for marker, m in modules.items() if hasattr(m, "scaled")}


def _module(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}")


def _recognise(files: Files, options: Options) -> tuple[str, Files]:
    """The format, and the files as it reads them: archives are opened only if nothing else fits."""
    implied = None
    if not options.format and set(_given(options)) & set(COLUMN_OPTIONS):
        implied = _with_columns(files.sealed, options) or _with_columns(files.unpacked, options)
        implied = implied or "table"
    if name := options.format or implied:
        return name, files if _module(name).recognise(files.sealed, options) else files.unpacked
    found = _candidates(files.sealed, options)
    if not found:
        files = files.unpacked
        found = _candidates(files, options)
    if not found:
        raise SourceError(
            f"{files.storage.url()}: no images, tables or annotations were recognised among "
            f"{names.some([entry.name for entry in files.entries])}. "
            f"Check the path, or give --format ({', '.join(FORMATS)})."
        )
    if len(found) > 1:
        flags = " or ".join(f"--format {name}" for name in found)
        hint = " If a table names the images, give its --image-column." * ("table" in found)
        raise SourceError(
            f"{files.storage.url()} could be read as {' or as '.join(found)}. "
            f"Choose with {flags}.{hint}"
        )
    return found[0], files


def _with_columns(files: Files, options: Options) -> str | None:
    return next((n for n in ("table", "tfrecord") if _module(n).recognise(files, options)), None)


def _candidates(files: Files, options: Options) -> list[str]:
    found = []
    for name in FORMATS:
        module = _module(name)
        if files.entries and module.recognise(files, options):
            found.append(name)
            if hasattr(module, "claimed"):
                files = files.without(module.claimed(files, options))
    return found


def _given(options: Options) -> list[str]:
    return [
        option.name
        for option in dataclasses.fields(options)
        if getattr(options, option.name) not in (option.default, [], (), {})
    ]


def _check_options(name: str, options: Options) -> None:
    for option in _given(options):
        if option not in _FOR_ALL and option not in _module(name).OPTIONS:
            flag = "no-shuffle" if option == "shuffle" else option.replace("_", "-")
            takers = [other for other in FORMATS if option in _module(other).OPTIONS]
            raise OptionError(
                f"--{flag} is an option of {', '.join(takers)}, but the source is read as "
                f"{name}. Leave it out, or check the source and --format."
            )


def _check_encoding(encoding: str | None) -> None:
    try:
        codecs.lookup(encoding or "utf-8")
    except (LookupError, TypeError):
        raise OptionError(
            f"--encoding must name an encoding, such as cp1252 or utf-16; got {encoding!r}."
        ) from None
