"""What the parts of a job report, and `commit`, which publishes what they wrote."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from shards.errors import ConflictError, NotFoundError, SourceError
from shards.format import manifest
from shards.storage import Location, Storage, open_storage

from . import run as jobs
from .files import names
from .jobs import receipts
from .jobs.tasks import Label
from .notes import JOB
from .output.publish import Publication
from .transaction import listed

PART = "-part-"  # In the name of a report.

FINISH = "-finish"  # Ends the name of the report on the whole job.
_Name = Annotated[str, Meta(pattern=r"\A(?!\.\.\Z)[^/]*\Z")]  # A name in the destination.


class FinishedTask(Struct):
    """A task that a part has run."""

    label: Label
    receipt: _Name
    is_staged: bool
    part: int  # The part that ran it.


class SectionGuess(Struct):
    """What a part assumed about a section, which the last part checks."""

    first: int
    stamp: str
    is_provisional: bool
    cut: list[int]  # The number of samples in each of its tasks that the part has seen.


class Share(Struct):
    """What a part did for one dataset."""

    name: str
    folder: _Name
    identity: str
    base: str  # A digest of the manifest when the part began.
    token: str  # From the job's note, by which `commit` can tell that its work was cleaned away.
    may_be_empty: bool
    metadata: str  # As JSON.
    schema: bytes
    columnar: manifest.Columnar | None
    basis: str
    classes: list[Any] | None  # The source's classes, before any renumbering for an append.
    tasks: list[FinishedTask]
    sections: dict[int, SectionGuess]


class PartReport(Struct):
    """What a finished part of any job reports."""

    number: int
    count: int
    finished: float
    agreement: str  # A digest of all that the parts must share, such as their input.

    def file_name(self, ending: str) -> str:
        return f"{JOB}{self.agreement[:16]}{ending}"


class Report(PartReport):
    """A finished part of a conversion."""

    format: str
    mode: str
    notes: list[str]
    shares: list[Share]
    is_final: bool  # Whether the parts' reports can be published as they are.


R = TypeVar("R", bound=PartReport)


def load_reports(root: Storage, mark: str, kind: type[R]) -> dict[str, R]:
    """Load the undamaged reports that have `mark` in their name, by name."""
    stored = [name for name in listed(root) if name.startswith(JOB) and mark in name]
    return {name: report for name in stored if (report := receipts.get(root, name, kind))}


def commit(
    dst: Location, by_name: dict[str, Report], storage_options: Mapping[str, Any] | None
) -> jobs.Result:
    """Publish what `convert` or `write` wrote with `part=(i, n)`, if all n have reported."""
    root = open_storage(dst, storage_options)
    reports = latest_job_reports(root, list(by_name.values()))
    if not reports[0].is_final:
        reports = [receipts.get(root, reports[0].file_name(FINISH), Report)]
        if reports[0] is None:
            raise SourceError(
                f"All parts of {root.url()} are written, but the last one has not finished the "
                "job. Wait for it, or run any part again: it keeps their work."
            )
    targets = []
    for shares in zip(*(report.shares for report in reports), strict=True):
        storage = jobs.storage_of(dst, shares[0].folder, storage_options)
        targets.append(_target_from_shares(storage, reports[0].mode, shares))
    result = jobs.publish(reports[0].format, targets, reports[0].notes)
    for name in {*by_name, *root.names(reports[0].file_name("-"))}:
        root.delete(name)
    return result


def latest_job_reports(root: Storage, found: list[R]) -> list[R]:
    """Return the reports of the job that was worked on last. Raise if a part is missing."""
    if not found:
        raise NotFoundError(
            f"{root.url()} holds no finished part. Either none has finished, or they have been "
            "committed already."
        )
    last = max(found, key=lambda report: report.finished)
    agreeing = [report for report in found if report.agreement == last.agreement]
    if missing := sorted(set(range(last.count)) - {report.number for report in agreeing}):
        differing = {report.number for report in found}.intersection(missing)
        other = (
            f" Those numbered {names.some(list(map(str, sorted(differing))))} had other input or "
            f"options than part {last.number}: all must see the same items in the same order, and "
            "run the same fn or give the same fn_version."
        )
        raise SourceError(
            f"{root.url()} lacks {len(missing):,} of {last.count:,} parts: "
            f"{names.some(list(map(str, missing)))}.{other if differing else ''} "
            "Run them, and commit again."
        )
    return sorted(agreeing, key=lambda report: report.number)


def _target_from_shares(storage: Storage, mode: str, shares: tuple[Share, ...]) -> jobs.Target:
    """Rebuild one split's publication from the receipts of all parts."""
    first = shares[0]
    publication = Publication(storage, mode, first.identity, first.columnar, in_parts=True)
    if publication.base != first.base:
        raise ConflictError(
            f"{storage.url()} was changed by another writer after the parts began. Run them again: "
            "they keep their shards."
        )
    publication.describe(json.loads(first.metadata))
    publication.expect(receipts.table_from_ipc(first.schema).schema)
    target = jobs.Target(
        name=first.name,
        folder=first.folder,
        identity=first.identity,
        may_be_empty=first.may_be_empty,
        publication=publication,
    )
    every = [(done, share.token) for share in shares for done in share.tasks]
    for done, token in sorted(every, key=lambda pair: pair[0].label):
        receipt = receipts.load(storage, done.receipt)
        if receipt is None or token != publication.begin().token:
            raise SourceError(
                f"{storage.url()} has lost some of what part {done.part} wrote. "
                "Run that part again."
            )
        target.add(receipt)
    return target
