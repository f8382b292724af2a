"""Common Voice's tables, of which some are splits, some overlap those, and some are no samples."""

import posixpath
from collections.abc import Sequence

from shards.format import splits

from ..files import names
from ..files.source_files import Files, head_of

_SPLITS = ("dev", "test", "train")
_OVERLAPPING = ("validated", "invalidated", "other")  # The splits are drawn from the first.
_NO_SAMPLES = ("clip_durations", "reported", "validated_sentences", "unvalidated_sentences")
_HEAD_BYTES = 4096


def by_split(files: Files, paths: Sequence[str]) -> tuple[dict[str, list[str]], list[str]] | None:
    """Return the tables of each split and notes, or None if these are not Common Voice's."""
    tables: dict[str, list[str]] = {}
    for path in paths:
        tables.setdefault(posixpath.basename(path).lower().removesuffix(".tsv"), []).append(path)
    if len(paths) < 2 or not tables.keys() <= {*_SPLITS, *_OVERLAPPING, *_NO_SAMPLES}:
        return None
    filled = {}
    for name in (*_SPLITS, *_OVERLAPPING):
        if with_clips := [path for path in tables.get(name, ()) if _has_clips(files, path)]:
            filled[name] = with_clips
    if not filled:
        return None
    # Delta releases, which only add to an earlier one, have no splits.
    chosen = [name for name in _SPLITS if name in filled] or list(filled)[:1]
    if files.options.split is not None:
        chosen = splits.select(filled, files.options.split)
    for name in chosen:
        files.account.use("rows", files.storage, filled[name], name)
    files.account.leave_out("that Common Voice keeps beside its splits", files.storage, paths, "")
    clips = (entry.name for entry in files.non_images if "clips/" in entry.name)
    files.account.leave_out("of Common Voice's other tables", files.storage, clips, "")
    others = [name for name in _OVERLAPPING if name in filled and name not in chosen]
    notes = [f"--split can also choose {names.some(others)}."] if others else []
    return {name: filled[name] for name in chosen}, notes


def _has_clips(files: Files, path: str) -> bool:
    header, _, rest = head_of(files.storage, path, _HEAD_BYTES, files.options.encoding).partition(
        "\n"
    )
    return {"client_id", "path", "sentence"} <= set(header.split()) and bool(rest.strip())
