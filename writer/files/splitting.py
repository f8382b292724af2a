"""Putting a source's files into splits, and asking the user where their names leave a doubt."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from shards.errors import SourceError
from shards.format import splits

from .source_files import Files

NO_SPLIT = "Add them to a split's list or folder, or name their split with --default-split."


@contextmanager
def explaining_doubts() -> Iterator[None]:
    """Turn an UnsureError about splits into an error that names the options which settle it."""
    try:
        yield
    except splits.UnsureError as error:
        raise SourceError(
            f"{error} To keep the splits apart, give --default-split train, which takes the rest, "
            "or leave that out with --exclude. For one dataset of all, give --no-splits "
            "(splits=False in Python)."
        ) from None


def by_split(files: Files, paths: Collection[str], what: str) -> dict[str, list[str]]:
    """Group files that each hold many samples by split, and record that they become `what`."""
    groups = splits.group(paths, files.options.answer)
    for split, group in groups.items():
        files.account.use(what, files.storage, group, split)
    check_series(files, splits.missing_parts(paths))
    return groups


def check_series(files: Files, absent: Collection[str]) -> None:
    """Record the missing files of a numbered series, unless the user picked the others."""
    remedy = "" if files.is_choice else "Download them."
    files.account.report_missing("missing from a numbered series", files.storage, absent, remedy)
