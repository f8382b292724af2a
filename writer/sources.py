"""Opening what is to be converted: files in one of the formats, or data in Python."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shards.checks import choice
from shards.errors import OptionError
from shards.format import splits

from . import in_memory, recognition
from .files import extras, names, splitting
from .files.exclusions import Exclusions
from .files.source_files import open_files
from .jobs import fingerprints
from .jobs.team import Team
from .options import Options
from .source import Source
from .transforms import scaling


@contextmanager
def read(src: Any, options: Options, dst: str, team: Team | None = None) -> Iterator[Source]:
    """Recognise and inspect a source. Files under the URL `dst` are left out of it."""
    if options.format is not None:
        recognition.check_options(options.format, options)
    if kind := in_memory.kind_of(src):
        choice(f"The format of {kind.title}", options.format or kind.like, [kind.like])
        recognition.check_options(kind.like, options)
        Exclusions(options.exclude).check()
        with kind.read(src, options) as source:
            yield _apply_options(source, options, why=f"the source is {kind.title}")
        return
    with open_files(src, options, dst) as files:
        found, files, why = recognition.recognise(
            dataclasses.replace(files, team=team or Team()), options
        )
        recognition.check_options(found.name, options)
        with splitting.explaining_doubts():
            source = found.read(files, options)
        files.account.exclusions.check()
        extras.review(files, has_splits=any(split.name for split in source.splits))
        # Loose files' items carry their own stamps, so mending one file keeps the other shards.
        medium = found.medium
        seen = [e for e in files.seen if medium is None or names.medium_of(e.name) is not medium]
        stamp = fingerprints.of_values(seen)
        yield _apply_options(source, options, why=why, stamp=stamp, account=files.account)


def _apply_options(source: Source, options: Options, **more: Any) -> Source:
    """Apply the options that all formats share: the choice of split, scaling and shuffling."""
    if not options.splits and len(source.splits) > 1:
        raise OptionError(
            f"--no-splits does not join the splits that a source states, as this {source.format} "
            "does. Convert one with --split, and add the others with --mode append."
        )
    chosen = splits.select([split.name for split in source.splits], options.split)
    kept = [split for split in source.splits if split.name in chosen]
    scaled = [scaling.with_scaling(split, options) for split in kept]
    if options.shuffle and not source.is_shuffled:
        scaled = [dataclasses.replace(split, seed=options.seed) for split in scaled]
    elif "seed" in options.given() and not source.is_shuffled:
        raise OptionError("--seed is that of a shuffle. Give --shuffle too, or leave it out.")
    return dataclasses.replace(source, splits=scaled, is_whole=options.split is None, **more)
