"""Telling which format some files are in."""

import posixpath
from contextlib import suppress
from typing import NamedTuple

from shards.checks import choice
from shards.errors import OptionError, SourceError
from shards.format import media

from . import formats
from .annotations import companions, imagenet, metadata_rows
from .files import archives, extras, names
from .files.source_files import Files
from .formats import Format
from .options import COLUMN_OPTIONS, Options
from .tables import media_columns, table_files

FORMATS = formats.by_name()

_TABLE = FORMATS["table"]
_RECORDINGS = [each for each in FORMATS.values() if each.medium not in (None, media.IMAGE)]
_FOR_ALL = (
    *("format", "split", "splits", "default_split", "exclude", "shuffle", "seed"),
    *("encoding", "storage_options", "max_side", "quality", "packing"),
)


class Recognised(NamedTuple):
    format: Format
    files: Files  # As the format reads them, with any archives opened that it needs.
    why: str


def recognise(files: Files, options: Options) -> Recognised:
    """Find the format of some files, and open nested archives where the data is inside them."""
    files = _without_submissions(files)
    found = _matching_formats(files.sealed, options)
    while files.has_archives and (not found or _data_is_in_archives(found, files, options)):
        files = _without_submissions(files.unpacked)
        found = _matching_formats(files.sealed, options)
    if options.format:
        return Recognised(FORMATS[options.format], files, "--format names it")
    if _column_options_given(options) and found in ([], [_TABLE]):
        return Recognised(_TABLE, files, "an option names a column")
    if not found and table_files.holds_json_records(files):
        return Recognised(_TABLE, files, "a JSON file is a list of records")
    if not found:
        raise SourceError(
            f"{files.storage.url()}: no images, sounds, videos, tables or annotations were "
            f"recognised among {names.some([entry.name for entry in files.entries])}. "
            f"Check the path, or give --format ({', '.join(sorted(FORMATS))})."
        )
    if len(found) > 1 and _images_are_illustrations(files):
        found = [each for each in found if each.medium is not media.IMAGE]
    if len(found) > 1:
        hint = " If a table names the images, give its --image-column." * (_TABLE in found)
        raise SourceError(
            f"{files.storage.url()} could be read as {' or as '.join(f.name for f in found)}. "
            f"Choose with {' or '.join(f'--format {f.name}' for f in found)}.{hint}"
        )
    return Recognised(found[0], files, found[0].evidence)


def check_options(name: str, options: Options) -> None:
    """Refuse an option that a format does not take."""
    taken = FORMATS[choice("format", name, sorted(FORMATS))].options
    for option in options.given():
        if option not in _FOR_ALL and option not in taken:
            flag = option.replace("_", "-")
            takers = sorted(other.name for other in FORMATS.values() if option in other.options)
            raise OptionError(
                f"--{flag} is an option of {', '.join(takers)}, but the source is read as "
                f"{name}. Leave it out, or check the source and --format."
            )


def _without_submissions(files: Files) -> Files:
    """Leave out Kaggle's sample submission, which would be taken for a table."""
    found = {e.name for e in files.entries if "ubmission" in e.name and names.is_paperwork(e.name)}
    return files.without(found) if 0 < len(found) < len(files.entries) else files


def _images_are_illustrations(files: Files) -> bool:
    """Whether all the images are illustrations, such as a repository's README shows."""
    if len(files.entries) - len(files.non_images) > extras.MOST_ILLUSTRATIONS:
        return False
    pictures = [files.storage.url(name) for name in companions.paths_of(media.IMAGE, files)]
    return extras.illustrations(files, pictures) == pictures


def _column_options_given(options: Options) -> set[str]:
    return set(options.given()).intersection(
        [*COLUMN_OPTIONS, "columnar", "tokenizer", "end_token"]
    )


def _matching_formats(files: Files, options: Options) -> list[Format]:
    """Return the formats that recognise the files, among those that the options allow."""
    if options.format:
        return [each for each in [FORMATS[options.format]] if each.recognise(files, options)]
    if columns := _column_options_given(options):
        allowed = [each for each in FORMATS.values() if columns.issubset(each.options)] or [_TABLE]
        fitting = [each for each in allowed if each.recognise(files, options)]
        # A few text files beside a table are its notes, and a table among many texts lists them.
        mostly = (
            each for each in fitting if 2 * len(each.claimed(files, options)) >= len(files.entries)
        )
        return [next(mostly, fitting[0])] if fitting else []
    # ImageNet's boxes cover few of its images, which are converted by class.
    boxes = imagenet.companions(files)
    found, rest = [], files.without(boxes) if boxes else files
    for each in FORMATS.values():
        if each not in _RECORDINGS and rest.entries and each.recognise(rest, options):
            found.append(each)
            rest = rest.without(each.claimed(rest, options))
    if any(each is not _TABLE and each.medium is None for each in found):
        return found
    if not boxes and media_columns.records_name_media(files):
        return [_TABLE]
    return _recording_formats(files, options) or found


def _recording_formats(files: Files, options: Options) -> list[Format]:
    """Return the format of the sounds or videos, whichever are more, if they are the data.

    They are not if images are nearly as many, as in a folder of photos with a few videos. A table
    that names them takes their place.
    """
    paths = {each: companions.paths_of(each.medium, files) for each in _RECORDINGS if each.medium}
    most = max(map(len, paths.values()))
    if not most or most < 2 * (len(files.entries) - len(files.non_images)):
        return []
    found = [each for each in _RECORDINGS if len(paths[each]) == most]
    unclaimed = files.without(found[0].claimed(files, options))
    if table_files.named_as_tables(unclaimed) or metadata_rows.lists_segments(files, options):
        return [_TABLE]
    return found


def _data_is_in_archives(found: list[Format], files: Files, options: Options) -> bool:
    """Whether archives hold the media, and the files beside them are only a part or a table."""
    if found == [_TABLE]:
        if options.format or _column_options_given(options):  # The table then finds its own files.
            return False
    elif not any(each.media_only for each in found):
        return False
    loose = [entry for entry in files.entries if names.medium_of(entry.name)]
    packed = sum(entry.size for entry in files.entries if archives.SUFFIX.search(entry.name))
    if packed <= sum(entry.size for entry in loose):
        return False
    with suppress(SourceError):  # The account reports an archive that cannot be opened.
        known = {(posixpath.basename(entry.name), entry.size) for entry in loose}
        inside = [e for e in files.unpacked.entries if names.medium_of(e.name)]
        new = sum((posixpath.basename(entry.name), entry.size) not in known for entry in inside)
        # Otherwise they are copies of what has been unpacked already.
        if 2 * new > len(inside) - len(loose) or (not new and files.unpacked.has_archives):
            return True
        _leave_out_copies(files)
    return False


def _leave_out_copies(files: Files) -> None:
    """Account for the members of opened archives that are only copies of loose files."""
    known = {(posixpath.basename(entry.name), entry.size) for entry in files.entries}
    members = set(files.unpacked.entries).difference(files.entries)
    copies = sorted(e.name for e in members if (posixpath.basename(e.name), e.size) in known)
    files.account.leave_out("that lie unpacked beside it", files.unpacked.storage, copies, "")
