"""A job split into parts that run independently, and that `commit` then publishes together.

A part that reads only its own sections of a source may have to guess at the rest, such as a
column's type, or stage its samples. The last part to end then *finishes* the job. It has the
findings of all parts, so it writes what was staged, and converts again any section for which a
guess was wrong.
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
from .reports import FINISH, PART, FinishedTask, Report, SectionGuess, Share
from .source import Source
from .transforms import staging
from .transforms.staging import Staged

_SectionTasks = list[tuple[FinishedTask, staging.Run | None]]
# Opens and inspects the source afresh, and gives it with the datasets to write.
OpenSource = Callable[[], AbstractContextManager[tuple[Source, list[jobs.Target]]]]


def run_part(
    open_source: OpenSource, team: Team, cut: Cut, sized: bool, settings: jobs.Settings
) -> tuple[jobs.Result, Source | None]:
    """Run one part's share of the job, and store its report.

    Returns the result, and the source if this part has seen the findings for all of it.
    """
    number, count = map(int, settings.part or (0, 1))
    root = open_storage(settings.dst, settings.storage_options)
    with team.stack:
        with _open_widening_scope(open_source, team) as (source, targets):
            report = _run_share(source, targets, team, cut, sized, settings)
        receipts.put(root, report.file_name(f"{PART}{number}"), report)
        full_source = None if team.lacks_findings else source
        notes = [
            *source.notes,
            *jobs.notes_on_earlier_runs([each for each in targets if each.kept]),
        ]
        if not report.is_final and (reports := _load_all_reports(root, report)):
            full_source = _finish_job(open_source, team, cut, settings, root, reports)
    message = f"Part {number} of {count} is written. When all are, publish them with shards commit."
    skipped = [problem for target in targets for problem in target.skipped]
    result = jobs.Result(
        format=source.format, datasets={}, skipped=skipped, notes=[*notes, message]
    )
    return result, full_source


@contextmanager
def _open_widening_scope(
    open_source: OpenSource, team: Team
) -> Iterator[tuple[Source, list[jobs.Target]]]:
    """Open the source, and try again with a wider scope if this part's sections are not enough."""
    with ExitStack() as stack:
        while True:
            team.lacks_findings = False
            try:
                opened = stack.enter_context(open_source())
                break
            except ReadAgainError:
                continue
            except (OptionError, SourceError):
                # A column that this part's files lack may be in another split.
                if not (team.lacks_findings and team.widen(Scope.SPLIT_STARTS)):
                    raise
        yield opened


def _run_share(
    source: Source,
    targets: list[jobs.Target],
    team: Team,
    cut: Cut,
    sized: bool,
    settings: jobs.Settings,
) -> Report:
    """Run this part's tasks in every split, and return its report.

    Without sections, all parts go through the same items. The report then has a digest of the
    items, so that `commit` can check that they agree.
    """
    number, count = map(int, settings.part or (0, 1))
    has_sections = bool(team.name)
    digests, shares = [str(count), settings.mode], []
    for split, target in zip(source.splits, targets, strict=True):
        execution = jobs.new_execution(split, target, cut, sized, settings)
        share = _describe_share(execution, target, [])
        _run_assigned_tasks(
            execution, target, share, (number, count), None if has_sections else digests
        )
        shares.append(share)
        digests += [share.identity, share.base, share.metadata]
    agreement = team.name if has_sections else manifest.combine(digests)
    is_final = not has_sections and all(split.seed is None for split in source.splits)
    notes = _encodable_notes(source)
    return Report(
        number, count, time.time(), agreement, source.format, settings.mode, notes, shares, is_final
    )


def _run_assigned_tasks(
    execution: Execution,
    target: jobs.Target,
    share: Share,
    part: tuple[int, int],
    digests: list[str] | None,
) -> None:
    """Run every nth task of each section that has n readers, and record them in `share`."""
    (number, count), total = part, execution.split.count
    readers = [section.readers or range(count) for section in execution.sections]
    for place, section in enumerate(execution.sections):
        if number in readers[place]:
            share.sections[place] = SectionGuess(
                section.first, section.stamp, section.is_provisional, []
            )

    def is_assigned(task: tasks.Task) -> bool:
        place = task.label.section or 0
        share.sections[place].cut.append(sum(item.samples for item in task.items))
        if digests is not None:
            digests.append(fingerprints.of_values([item.value for item in task.items]))
        return readers[place][task.label.number % len(readers[place])] == number

    for outcome in execution.run_sections(
        list(share.sections), is_assigned, total and -(-total // count)
    ):
        share.tasks.append(
            FinishedTask(outcome.label, outcome.name, isinstance(outcome, Staged), number)
        )
        if isinstance(outcome, Staged):
            target.skipped += [item.value for item in outcome.run.problems()]
        else:
            target.skipped += map(tasks.Problem._make, outcome.receipt.skipped)


def _describe_share(execution: Execution, target: jobs.Target, done: list[FinishedTask]) -> Share:
    publication = target.publication
    return Share(
        target.name,
        target.folder,
        target.identity,
        publication.base,
        publication.begin().token,
        target.may_be_empty,
        json.dumps(publication.metadata),
        receipts.table_to_ipc(publication.schema.empty_table()),
        publication.columnar,
        jobs.basis_digest(execution.split),
        execution.split.metadata.get(labels.CLASSES),
        done,
        {},
    )


def _encodable_notes(source: Source) -> list[str]:
    return [note.encode(errors="backslashreplace").decode() for note in source.notes]


def _load_all_reports(root: Storage, report: Report) -> list[Report] | None:
    """Load every part's report, or return None if some part has not ended.

    Each part stores its report before it calls this, so of two that end at once, at least one sees
    both.
    """
    stored = set(root.names(report.file_name(PART)))
    wanted = [report.file_name(f"{PART}{number}") for number in range(report.count)]
    if not stored.issuperset(wanted):
        return None
    reports: list[Report] = [receipts.get(root, name, Report) for name in wanted]
    return reports if all(reports) else None


def _finish_job(
    open_source: OpenSource,
    team: Team,
    cut: Cut,
    settings: jobs.Settings,
    root: Storage,
    reports: list[Report],
) -> Source:
    """Write what the parts staged or got wrong, and store a report on the whole job."""
    team.widen(Scope.ALL_FINDINGS)
    while True:
        with _open_widening_scope(open_source, team) as (source, targets):
            pairs = [
                (jobs.new_execution(split, target, cut, True, settings), target)
                for split, target in zip(source.splits, targets, strict=True)
            ]
            reusable = [_reusable_tasks(execution, target, reports) for execution, target in pairs]
            if any(None in each for each in reusable) and team.widen(Scope.ALL_SAMPLED):
                # The wrong guess may be this part's, so sample all files and compare again.
                continue
            part = int((settings.part or [0])[0])
            shares = [
                _describe_share(execution, target, _complete_split(execution, sections, part))
                for (execution, target), sections in zip(pairs, reusable, strict=True)
            ]
            report = replace(
                reports[0], format=source.format, notes=_encodable_notes(source), shares=shares
            )
            receipts.put(root, report.file_name(FINISH), report)
            return source


def _reusable_tasks(
    execution: Execution, target: jobs.Target, reports: list[Report]
) -> list[_SectionTasks | None]:
    """Return the parts' tasks for each section, or None for one that must be converted again."""
    expected = _describe_share(execution, target, [])
    by_section: dict[int, list[Share]] = {}
    for share in (
        share for report in reports for share in report.shares if share.name == expected.name
    ):
        for number in share.sections:
            by_section.setdefault(number, []).append(share)
    return [
        _reusable_tasks_of_section(execution, number, by_section.get(number, []), expected)
        for number in range(len(execution.sections))
    ]


def _reusable_tasks_of_section(
    execution: Execution, number: int, shares: list[Share], expected: Share
) -> _SectionTasks | None:
    """Return a section's tasks with their staged runs, or None if a guess was wrong.

    A provisional section is still usable with wrong row or class numbers, since those can be
    corrected in its staged runs.
    """
    section, reusable = execution.sections[number], []
    class_numbers = {str(name): place for place, name in enumerate(expected.classes or ())}
    facts = attrgetter("identity", "base", "token", "basis")
    for share in shares:
        assumed, correction = share.sections[number], staging.Correction()
        same_items = (
            assumed.stamp == section.stamp and assumed.cut == shares[0].sections[number].cut
        )
        if not same_items or facts(share) != facts(expected):
            return None
        if (assumed.first, share.classes) != (section.first, expected.classes):
            if not assumed.is_provisional:
                return None
            classes = () if share.classes == expected.classes else share.classes or ()
            correction = staging.Correction(
                section.first - assumed.first, tuple(class_numbers[name] for name in classes)
            )
        for done in (done for done in share.tasks if (done.label.section or 0) == number):
            run = staging.load(execution.job.storage, done.receipt) if done.is_staged else None
            if done.is_staged and run is None:
                return None
            reusable.append((done, run and run.with_correction(correction)))
    # Parts that disagreed on who reads the section have run some tasks twice, or not at all.
    count = len(shares[0].sections[number].cut) if shares else -1
    ran = sorted(done.label.number for done, _ in reusable)
    return reusable if ran == list(range(count or len(ran))) and shares else None


def _complete_split(
    execution: Execution, reusable: list[_SectionTasks | None], part: int
) -> list[FinishedTask]:
    """Convert the missing sections, write the staged runs, and return all the split's tasks."""
    reused = [each for section in reusable for each in section or ()]
    written = [done for done, run in reused if run is None]
    runs = {done.label: run for done, run in reused if run is not None}
    for outcome in execution.run_sections(
        [number for number, section in enumerate(reusable) if section is None]
    ):
        if isinstance(outcome, Staged):
            runs[outcome.label] = outcome.run
        else:
            written.append(FinishedTask(outcome.label, outcome.name, False, part))
    if execution.split.seed is None:
        outcomes = execution.write_staged(runs)
    else:
        outcomes = execution.write_shuffled([runs[label] for label in sorted(runs)])
    return written + [
        FinishedTask(outcome.label, outcome.name, False, part) for outcome in outcomes
    ]
