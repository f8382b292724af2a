"""A medium's files, and the files that describe them."""

from collections import defaultdict
from contextlib import suppress

from shards.errors import OptionError, SampleError
from shards.format import containers, media
from shards.storage import Entry

from ..files import names
from ..files.source_files import Files
from . import corpora, metadata_rows


def paths_of(medium: media.Medium, files: Files) -> list[str]:
    """Return the files of one medium. A file that is named as a video but has none is a sound."""
    if medium is media.IMAGE:
        return [entry.name for entry in files.entries if names.medium_of(entry.name) is medium]
    media_of = {entry: names.medium_of(entry.name) for entry in files.non_images}
    alike = defaultdict(list)
    for entry in (entry for entry, named_medium in media_of.items() if named_medium is media.VIDEO):
        alike[names.extension(entry.name)].append(entry)
    for group in alike.values():
        # If there are videos among them, the largest file is likely one.
        probes = dict.fromkeys((group[0], group[-1], max(group, key=lambda entry: entry.size)))
        if all(_is_only_sound(files, entry) for entry in probes):
            media_of |= dict.fromkeys(group, media.AUDIO)
    return [entry.name for entry, named_medium in media_of.items() if named_medium is medium]


def _is_only_sound(files: Files, entry: Entry) -> bool:
    # Whatever goes wrong here is reported when the file's sample is made.
    with (
        suppress(SampleError, OptionError),
        containers.reading("video"),
        files.storage.open(entry.name) as file,
        containers.opened(file) as container,
    ):
        return bool(container.streams.audio) and not containers.moving_pictures(container)
    return False


def with_descriptions(files: Files, medium: media.Medium = media.IMAGE) -> set[str]:
    """Return the medium's files, the texts beside them, and the tables and lists that name them."""
    paths = paths_of(medium, files)
    beside = names.side_files([entry.name for entry in files.non_images], medium, paths)
    sides = {side for found in beside.values() for side in found.values()}
    tables = (entry.name for entry in files.non_images if metadata_rows.is_table(entry.name))
    return {*sides, *paths, *tables, *corpora.lists_of(medium, files, paths)}
