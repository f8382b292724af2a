"""A job shared by programs that never meet: each does a part, and `commit` publishes them all.

A part that reads only its own sections of a source may have had to guess at the rest, or to stage
its samples. The last part to end then *finishes* the job: with all the findings, it writes what
was staged, and converts again any section for which a guess was wrong.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import attrgetter

from msgspec.structs import replace

from shards.errors import OptionError, SourceError
from shards.format import labels, manifest
from shards.storage import Storage, open_storage

from . import run as jobs
from .execution import Cut, Execution
from .jobs import fingerprints, receipts, tasks
from .jobs.team import ReadAgainError, Scope, Team
from .reports import FINISH, PART, Assumed, Done, Report, Share
from .source import Source
from .transforms import staging
from .transforms.staging import Staged

_Work = list[tuple[Done, staging.Run | None]]
# Understands the source anew, and gives it with its targets.
Opening = Callable[[], AbstractContextManager[tuple[Source, list[jobs.Target]]]]


def run_part(
    opening: Opening, team: Team, cut: Cut, sized: bool, settings: jobs.Settings
) -> tuple[jobs.Result, Source | None]:
    """Do a part's share and leave a report. Also gives the source, if all is known about it."""
    number, count = map(int, settings.part or (0, 1))
    root = open_storage(settings.dst, settings.storage_options)
    with team.stack:
        with _understood(opening, team) as (source, targets):
            report = _do_share(source, targets, team, cut, sized, settings)
        receipts.put(root, report.file_name(f"{PART}{number}"), report)
        known = None if team.lacks_findings else source
        notes = [*source.notes, *jobs.earlier_runs([each for each in targets if each.kept])]
        if not report.is_final and (reports := _all_reports(root, report)):
            known = _finish(opening, team, cut, settings, root, reports)
    said = f"Part {number} of {count} is written. When all are, publish them with shards commit."
    skipped = [problem for target in targets for problem in target.skipped]
    done = jobs.Result(format=source.format, datasets={}, skipped=skipped, notes=[*notes, said])
    return done, known


@contextmanager
def _understood(opening: Opening, team: Team) -> Iterator[tuple[Source, list[jobs.Target]]]:
    """The source, for which a part may have to look beyond its own sections after all."""
    with ExitStack() as stack:
        while True:
            team.lacks_findings = False
            try:
                found = stack.enter_context(opening())
                break
            except ReadAgainError:
                continue
            except (OptionError, SourceError):
                # A column that this part's files lack may be in another split.
                if not (team.lacks_findings and team.widen(Scope.SPLIT_STARTS)):
                    raise
        yield found


def _do_share(
    source: Source,
    targets: list[jobs.Target],
    team: Team,
    cut: Cut,
    sized: bool,
    settings: jobs.Settings,
) -> Report:
    """Run the part's tasks. Where all parts go through the same items, they must agree on them."""
    number, count = map(int, settings.part or (0, 1))
    divided = bool(team.name)
    digests, shares = [str(count), settings.mode], []
    for split, target in zip(source.splits, targets, strict=True):
        execution = jobs.execution_of(split, target, cut, sized, settings)
        share = _share_of(execution, target, [])
        _run_own(execution, target, share, (number, count), None if divided else digests)
        shares.append(share)
        digests += [share.identity, share.base, share.metadata]
    agreement = team.name if divided else manifest.combine(digests)
    is_final = not divided and all(split.seed is None for split in source.splits)
    notes = _stored_notes(source)
    return Report(
        number, count, time.time(), agreement, source.format, settings.mode, notes, shares, is_final
    )


def _run_own(
    execution: Execution,
    target: jobs.Target,
    share: Share,
    part: tuple[int, int],
    digests: list[str] | None,
) -> None:
    """Run every nth task of each section that has n readers, and note them in `share`."""
    (number, count), total = part, execution.split.count
    readers = [section.readers or range(count) for section in execution.sections]
    for place, section in enumerate(execution.sections):
        if number in readers[place]:
            share.sections[place] = Assumed(
                section.first, section.stamp, section.is_provisional, []
            )

    def is_own(task: tasks.Task) -> bool:
        place = task.label.section or 0
        share.sections[place].cut.append(sum(item.samples for item in task.items))
        if digests is not None:
            digests.append(fingerprints.of_values([item.value for item in task.items]))
        return readers[place][task.label.number % len(readers[place])] == number

    for outcome in execution.made(list(share.sections), is_own, total and -(-total // count)):
        share.tasks.append(Done(outcome.label, outcome.name, isinstance(outcome, Staged), number))
        if isinstance(outcome, Staged):
            target.skipped += [item.value for item in outcome.run.problems()]
        else:
            target.skipped += map(tasks.Problem._make, outcome.receipt.skipped)


def _share_of(execution: Execution, target: jobs.Target, done: list[Done]) -> Share:
    publication = target.publication
    return Share(
        target.name,
        target.folder,
        target.identity,
        publication.base,
        publication.begin().token,
        target.may_be_empty,
        json.dumps(publication.metadata),
        receipts.packed(publication.schema.empty_table()),
        publication.columnar,
        jobs.basis_of(execution.split),
        execution.split.metadata.get(labels.CLASSES),
        done,
        {},
    )


def _stored_notes(source: Source) -> list[str]:
    return [note.encode(errors="backslashreplace").decode() for note in source.notes]


def _all_reports(root: Storage, own: Report) -> list[Report] | None:
    """Every part's report, if all have ended. Of two that end at once, one at least sees both."""
    filed = set(root.names(own.file_name(PART)))
    wanted = [own.file_name(f"{PART}{number}") for number in range(own.count)]
    if not filed.issuperset(wanted):
        return None
    found: list[Report] = [receipts.get(root, name, Report) for name in wanted]
    return found if all(found) else None


def _finish(
    opening: Opening,
    team: Team,
    cut: Cut,
    settings: jobs.Settings,
    root: Storage,
    reports: list[Report],
) -> Source:
    """Complete what the parts have done, and report on the whole job."""
    team.widen(Scope.ALL_FINDINGS)
    while True:
        with _understood(opening, team) as (source, targets):
            pairs = [
                (jobs.execution_of(split, target, cut, True, settings), target)
                for split, target in zip(source.splits, targets, strict=True)
            ]
            kept = [_standing(execution, target, reports) for execution, target in pairs]
            if any(None in each for each in kept) and team.widen(Scope.ALL_SAMPLED):
                continue  # This part's own files may be the ones that mislead.
            part = int((settings.part or [0])[0])
            shares = [
                _share_of(execution, target, _completed(execution, own, part))
                for (execution, target), own in zip(pairs, kept, strict=True)
            ]
            report = replace(
                reports[0], format=source.format, notes=_stored_notes(source), shares=shares
            )
            receipts.put(root, report.file_name(FINISH), report)
            return source


def _standing(
    execution: Execution, target: jobs.Target, reports: list[Report]
) -> list[_Work | None]:
    """For each section, its tasks with any runs, or None if it must be converted again."""
    now = _share_of(execution, target, [])
    by_section: dict[int, list[Share]] = {}
    for share in (share for report in reports for share in report.shares if share.name == now.name):
        for number in share.sections:
            by_section.setdefault(number, []).append(share)
    return [
        _work_on(execution, number, by_section.get(number, []), now)
        for number in range(len(execution.sections))
    ]


def _work_on(execution: Execution, number: int, shares: list[Share], now: Share) -> _Work | None:
    section, work = execution.sections[number], []
    numbers = {str(name): place for place, name in enumerate(now.classes or ())}
    facts = attrgetter("identity", "base", "token", "basis")
    for share in shares:
        assumed, correction = share.sections[number], staging.Correction()
        alike = assumed.stamp == section.stamp and assumed.cut == shares[0].sections[number].cut
        if not alike or facts(share) != facts(now):
            return None
        if (assumed.first, share.classes) != (section.first, now.classes):
            if not assumed.is_provisional:
                return None
            classes = () if share.classes == now.classes else share.classes or ()
            correction = staging.Correction(
                section.first - assumed.first, tuple(numbers[name] for name in classes)
            )
        for done in (done for done in share.tasks if (done.label.section or 0) == number):
            run = staging.load(execution.job.storage, done.receipt) if done.is_staged else None
            if done.is_staged and run is None:
                return None
            work.append((done, run and run.corrected(correction)))
    # Parts that disagreed on who reads the section have run some tasks twice, or not at all.
    count = len(shares[0].sections[number].cut) if shares else -1
    ran = sorted(done.label.number for done, _ in work)
    return work if ran == list(range(count or len(ran))) and shares else None


def _completed(execution: Execution, kept: list[_Work | None], part: int) -> list[Done]:
    """The tasks that have written all of a split's shards."""
    work = [each for own in kept for each in own or ()]
    written = [done for done, run in work if run is None]
    runs = {done.label: run for done, run in work if run is not None}
    for outcome in execution.made([number for number, own in enumerate(kept) if own is None]):
        if isinstance(outcome, Staged):
            runs[outcome.label] = outcome.run
        else:
            written.append(Done(outcome.label, outcome.name, False, part))
    if execution.split.seed is None:
        outcomes = execution.unstaged(runs)
    else:
        outcomes = execution.shuffled([runs[label] for label in sorted(runs)])
    return written + [Done(outcome.label, outcome.name, False, part) for outcome in outcomes]
