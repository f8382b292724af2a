"""Running a source's tasks, and publishing what they wrote."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from shards.checks import choice, whole
from shards.errors import ConflictError, OptionError, SourceError
from shards.format import index, labels, manifest
from shards.secrecy import without_secrets
from shards.storage import Location, Storage, open_storage, within

from .dry_run import Outline
from .execution import Cut, Execution
from .files.account import FileGroup
from .jobs import engines, fingerprints, tasks
from .jobs.receipts import Receipt
from .notes import JOB
from .output import earlier
from .output.publish import MODES, Publication, checked_metadata, existing
from .output.shard import Packing
from .source import Source, Split
from .transaction import listed


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `convert`, `write`, `compute` or `commit` did.

    Attributes:
        format: The format that the source was read as.
        datasets: The number of samples in each published dataset, by URL. A dry run has none.
        skipped: A `where` and a `reason` for each thing that was left out.
        notes: What was found, assumed or passed over.
        why: Why `convert` chose the format.
        files: A FileGroup for each end that the source's files met.
        outlines: After a dry run, an Outline of each dataset that would be written.

    Example:
        >>> done = shards.convert("photos/", "data/copy", on_error="skip")
        >>> [problem.where for problem in done.skipped]
    """

    format: str
    datasets: dict[str, int]
    skipped: list[tasks.Problem]
    notes: list[str]
    why: str = ""
    files: list[FileGroup] = field(default_factory=list)
    outlines: list[Outline] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.notes[:] = map(without_secrets, self.notes)
        self.skipped[:] = [tasks.Problem(*map(without_secrets, each)) for each in self.skipped]

    @property
    def warnings(self) -> list[str]:
        """After a dry run, the data that would stop the conversion, and what to do about it."""
        return [group.warning for group in self.files if group.remedy]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options that `convert` and `write` share."""

    dst: Location
    mode: str
    packing: Packing
    metadata: Mapping[str, Any] | None
    workers: int | None
    engine: str
    part: Sequence[int] | None
    on_error: str
    progress: bool | None
    storage_options: Mapping[str, Any] | None

    def __post_init__(self) -> None:
        choice("mode", self.mode, MODES)
        choice("engine", self.engine, engines.ENGINES)
        choice("on_error", self.on_error, ("raise", "skip"))
        if self.workers is not None:
            whole("workers", self.workers)
        check_part(self.part)

    def check_destination(self) -> Storage:
        """Refuse an existing dataset before a long look at the source."""
        root = open_storage(self.dst, self.storage_options)
        if self.mode == "create" and manifest.NAME in listed(root):
            raise existing(root)
        return root


def check_part(part: Sequence[int] | None) -> None:
    if part is not None:
        if not isinstance(part, Sequence) or len(part) != 2:
            raise OptionError(f"part must be (i, n), with i from 0; got {part!r}.")
        whole("The n of part i of n", part[1], whole("The i of part", part[0], 0) + 1)


@dataclass(kw_only=True)
class Target:
    """One dataset that is being written."""

    name: str  # The name of its split.
    folder: str  # Within the destination; "" for the destination itself.
    identity: str
    may_be_empty: bool
    publication: Publication
    unreadable: str | None = None  # As in Source. If it is set, no earlier work is kept.
    execution: Execution | None = None
    added: int = 0
    skipped: list[tasks.Problem] = field(default_factory=list)

    @property
    def kept(self) -> int:
        """How many shards an earlier run had written."""
        return self.execution.kept if self.execution else 0

    def add(self, receipt: Receipt) -> None:
        self.skipped += map(tasks.Problem._make, receipt.skipped)
        for written in receipt.written:
            self.publication.add(written)
            self.publication.add_keys(written.samples["key"])
            self.added += written.shard.samples


def open_targets(source: Source, identity: str, settings: Settings) -> list[Target]:
    """Open a publication for each split, and give it the metadata and the columns."""
    root, several = settings.check_destination(), len(source.splits) > 1
    if several and manifest.stored_if_present(root) is not None:
        raise ConflictError(
            f"{root.url()} holds one dataset, but the source has several splits. "
            "Pick one with --split, or choose another destination."
        )
    targets = []
    for split in source.splits:
        folder = split.name if several else ""
        split_identity = fingerprints.of_values(
            (
                identity,
                source.format,
                source.stamp + split.stamp,
                split.name,
                repr(settings.packing),
            )
        )
        storage = storage_of(settings.dst, folder, settings.storage_options)
        columnar = split.layout.stored if split.layout else None
        publication = Publication(
            storage, settings.mode, split_identity, columnar, settings.part is not None
        )
        _set_metadata_and_schema(publication, split, settings.metadata)
        if split.unique is not None:
            split.unique.reserve(publication.keys)
        targets.append(
            Target(
                name=split.name,
                folder=folder,
                identity=split_identity,
                may_be_empty=split.may_be_empty,
                publication=publication,
                unreadable=source.unreadable,
            )
        )
    return targets


def storage_of(dst: Location, folder: str, options: Mapping[str, Any] | None) -> Storage:
    return open_storage(within(dst, folder) if folder else dst, options)


def _set_metadata_and_schema(
    publication: Publication, split: Split, metadata: Mapping[str, Any] | None
) -> None:
    for name, value in split.metadata.items():
        if name not in (labels.CLASSES, labels.CATEGORIES):
            stored = checked_metadata({name: value})[name]
            if publication.metadata.get(name, stored) != stored:
                raise OptionError(
                    f"The source and {publication.storage.url()} differ in {name!r}, so appending "
                    "would give their samples different meanings. Convert to a new destination."
                )
    publication.describe({**split.metadata, **checked_metadata(metadata)})
    publication.expect(_schema(split))


def _schema(split: Split) -> pa.Schema:
    return index.SAMPLE_SCHEMA if split.schema is None else split.schema


def basis_digest(split: Split) -> str:
    """Digest the metadata and types that a split's samples depend on, without the classes."""
    metadata = checked_metadata({**split.metadata, labels.CLASSES: None})
    columnar = split.layout.stored if split.layout else None
    return fingerprints.of_values(
        (split.basis, metadata, str(_schema(split).types), _schema(split).names, repr(columnar))
    )


def new_execution(
    split: Split, target: Target, cut: Cut, sized: bool, settings: Settings
) -> Execution:
    """Make the Execution that runs a split's tasks, and attach it to the target."""
    numbered_rows = split.layout is not None or earlier.numbers_rows(split.metadata or {})
    job = tasks.Job(
        storage=target.publication.storage,
        name=target.publication.job,
        first=target.publication.first,
        token=target.publication.begin().token,
        condemned=target.publication.condemned,
        excludes_rivals=target.publication.excludes_rivals,
        packing=settings.packing,
        make=split.make,
        skip=settings.on_error == "skip",
        schema=_schema(split),
        omitted=target.publication.omitted,
        renumbering=target.publication.renumbering,
        basis=fingerprints.of_values((basis_digest(split), split.metadata.get(labels.CLASSES))),
        sized=sized,
        keeps_earlier_work=target.unreadable is None,
        layout=split.layout,
        first_number=target.publication.first_number * numbered_rows,
    )
    target.execution = Execution(
        split, job, cut, settings.engine, settings.workers, settings.progress
    )
    return target.execution


def run_whole(
    source: Source, targets: list[Target], cut: Cut, sized: bool, settings: Settings
) -> Result:
    """Run every task, and publish."""
    with _stop_on_failure(targets):
        for split, target in zip(source.splits, targets, strict=True):
            execution = new_execution(split, target, cut, sized, settings)
            with closing(execution.write_all()) as outcomes:
                for outcome in outcomes:
                    target.add(outcome.receipt)
        return publish(source.format, targets, source.notes + notes_on_earlier_runs(targets))


@contextmanager
def _stop_on_failure(targets: list[Target]) -> Iterator[None]:
    """On an error, keep the shards for a rerun, unless the job was short or gave no samples."""
    try:
        yield
    except BaseException as error:
        for target in targets:
            publication = target.publication
            task_count = target.execution.task_count if target.execution else 0
            short = task_count < 2 and publication.job not in publication.found
            if isinstance(error, ConflictError):
                publication.give_way()
            elif short or isinstance(error, _NoSamplesError):
                publication.abandon()
            else:
                publication.stop("failed")
        raise


class _NoSamplesError(SourceError):
    """The source gave no samples."""


def publish(format: str, targets: list[Target], notes: list[str]) -> Result:
    for target in targets:
        if not target.added and (target.skipped or not target.may_be_empty):
            first = "".join(f" The first to be left out: {w}: {r}" for w, r in target.skipped[:1])
            what = f"The split {target.name!r}" if target.name else "The source"
            raise _NoSamplesError(f"{what} gave no samples, so nothing was published.{first}")
        target.publication.prepare()
    return Result(
        format=format,
        datasets={t.publication.storage.url(): t.publication.commit().samples for t in targets},
        skipped=[problem for target in targets for problem in target.skipped],
        notes=notes,
    )


def notes_on_earlier_runs(targets: list[Target]) -> list[str]:
    """Say whether the unfinished work that was found in the destination was reused."""
    notes = []
    for target in targets:
        url, found = target.publication.storage.url(), target.publication.found
        if target.kept:
            notes.append(f"Kept {target.kept:,} shards that an earlier run wrote to {url}.")
        elif any(name.startswith(JOB) and "-task-" in name for name in found):
            notes.append(
                f"{url} held unfinished work. It was not used, since the source uses a "
                f"{target.unreadable}, which may have changed. To keep the work of write, give "
                "the same fn_version to every run."
                if target.unreadable
                else f"{url} held unfinished work on other input or options. It was not used."
            )
    return notes
