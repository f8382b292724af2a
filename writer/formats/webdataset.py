"""The `webdataset` format: other writers' tars of adjacent `key.field` members, or our datasets."""

import posixpath

from shards.errors import OptionError, SourceError
from shards.format import manifest
from shards.storage import listing

from .. import repacking, tar_sections
from ..files import archives, names, sniffing, splitting
from ..files.division import Division
from ..files.source_files import Files
from ..options import Options
from ..source import Source
from . import Format


def recognise(files: Files, options: Options) -> bool:
    """Whether there is a dataset of ours, or tars that start like shards."""
    if _datasets(files):
        return True
    tars = _tars(files)
    return bool(tars) and (options.format is not None or sniffing.are_shards(files.storage, tars))


def claimed(files: Files, options: Options) -> set[str]:
    """Claim a dataset's files, or the tars and the files named after them, as img2dataset's are."""
    paths = [entry.name for entry in files.entries]
    if folders := tuple(_datasets(files)):
        return {path for path in paths if path.startswith(folders)}
    stems = {archives.SUFFIX.sub("", name) for name in _tars(files)}
    beside = {path for path in paths if names.stem(path).removesuffix("_stats") in stems}
    indexes = tuple(folder for folder in _manifests(files) if folder)
    return beside | set(_tars(files)) | {path for path in paths if path.startswith(indexes)}


def read(files: Files, options: Options) -> Source:
    """Read every sample as it is stored."""
    notes: list[str] = []
    if folders := _datasets(files):
        if options.index:
            raise OptionError("--index cannot add a column to a dataset of ours. Leave it out.")
        for folder in folders:
            inside = (entry.name for entry in files.entries if entry.name.startswith(folder))
            files.account.use("parts of a dataset", files.storage, inside, folder.rstrip("/"))
        found = [
            repacking.of_dataset(files.storage, folder, folder.rstrip("/"), notes)
            for folder in folders
        ]
        return Source(format="webdataset", splits=found, notes=notes)
    tars = _tars(files)
    paths = [entry.name for entry in files.entries]
    if not tars:
        raise SourceError(
            f"{files.storage.url()} has no tar and no dataset among {names.some(paths)}. "
            "Check the path."
        )
    groups = splitting.by_split(files, tars, "shards")
    files.account.leave_out(
        "beside the tars", files.storage, sorted(claimed(files, options) - set(tars)), ""
    )
    if options.format is None and len(tars) > 1:
        notes.append("Read the tars as shards. If each is a class, give --format images.")
    indexed = [options.index] if isinstance(options.index, str) else list(options.index or ())
    found = tar_sections.splits_of(
        Division.of(files, groups), indexed, notes, files.account.exclusions
    )
    return Source(format="webdataset", splits=found, notes=notes)


def _tars(files: Files) -> list[str]:
    paths = (entry.name for entry in files.non_images)
    return sorted(filter(archives.is_tar, paths), key=listing.natural)


def _datasets(files: Files) -> list[str]:
    """Find our datasets: the source itself, or else the folders in it.

    Datasets that lie beside tars are only the indexes that `shards index` has made, and do not
    count.
    """
    folders = _manifests(files)
    if "" in folders:
        return [""]
    return (
        folders if folders and all(tar.startswith(tuple(folders)) for tar in _tars(files)) else []
    )


def _manifests(files: Files) -> list[str]:
    return [
        entry.name.removesuffix(manifest.NAME)
        for entry in files.non_images
        if posixpath.basename(entry.name) == manifest.NAME
        and b'"shardstream"' in files.storage.read(entry.name, 0, 256)
    ]


FORMAT = Format(
    name="webdataset",
    priority=50,
    evidence="tars start like shards, or there is a dataset",
    recognise=recognise,
    read=read,
    options=("index",),
    claimed=claimed,
)
