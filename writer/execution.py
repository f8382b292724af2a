"""Running the tasks of one split: making its samples, and writing those that were staged."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from shards.progress import progress_bar

from .jobs import engines, tasks
from .jobs.tasks import Item, Job, Label, Outcome, Task
from .source import Section, Split
from .transforms import shuffling, staging
from .transforms.staging import Run, Staged

Cut = Callable[[Iterable[Item]], Iterator[list[Item]]]

_WORKERS_FED = 32  # About how many workers one reading process can keep busy.


class Execution:
    """The tasks of one split, on one engine."""

    def __init__(
        self, split: Split, job: Job, cut: Cut, engine: str, workers: int | None, bar: bool | None
    ) -> None:
        self.split, self.job, self._cut = split, job, cut
        self._engine, self._workers, self._bar = engine, workers, bar
        self.sections = split.sections()
        self.task_count = self.kept = 0  # `kept` counts the shards reused from an earlier run.

    def write_all(self) -> Generator[Outcome, None, None]:
        """Write all of the split's shards, in order."""
        made: Any = self.run_sections(range(len(self.sections)), total=self.split.count)
        return made if self.split.seed is None else self.write_shuffled([each.run for each in made])

    def run_sections(
        self,
        numbers: Sequence[int],
        is_assigned: Callable[[Task], bool] = lambda task: True,
        total: int | None = None,
    ) -> Generator[Outcome | Staged, None, None]:
        """Run the tasks of some sections, in order.

        A task stages its samples if they are to be shuffled, or if its section is provisional.
        """
        arrange = (
            None if self.split.seed is None else partial(shuffling.rank_and_bucket, self.split.seed)
        )
        staged = {n for n in numbers if arrange or self.sections[n].is_provisional}
        run = partial(_run_or_stage, self.job, arrange, staged)
        tasks_of = partial(_tasks_of_section, self.sections, self._cut)
        unshared = all(len(self.sections[n].readers or ()) == 1 for n in numbers)
        if self._engine == "ray" and unshared and self._fills_the_cluster(len(numbers)):
            self.task_count += len(numbers)
            by_section = self._map(partial(_run_section, run, tasks_of), numbers)
            return self._with_progress((outcome for each in by_section for outcome in each), total)
        todo = filter(is_assigned, (task for number in numbers for task in tasks_of(number)))
        return self._with_progress(self._map(run, map(self._count_task, todo)), total)

    def write_shuffled(self, runs: Sequence[Run]) -> Generator[Outcome, None, None]:
        """Write all the split's runs in random order."""
        gathered = shuffling.plan_shards(self.job, runs, self._map)
        todo = [Task(Label(None, number), items) for number, items in enumerate(gathered)]
        return self._write(partial(shuffling.read_shuffled, self.job), todo)

    def write_staged(self, runs: dict[Label, Run]) -> Generator[Outcome, None, None]:
        """Write each staged run as its task would have, had it known the whole source."""
        todo = [Task(label, staging.as_items(run)) for label, run in runs.items()]
        return self._write(partial(staging.unstage, self.job.storage, self.job.layout), todo)

    def _write(self, make: tasks.Make, todo: list[Task]) -> Generator[Outcome, None, None]:
        total = sum(item.samples for task in todo for item in task.items)
        run = partial(tasks.run, replace(self.job, make=make))
        return self._with_progress(self._map(run, todo), total)

    def _fills_the_cluster(self, sections: int) -> bool:
        """Whether it is faster to give Ray whole sections than to feed it from one reader."""
        return sections > 1 and 2 * sections >= min(engines.ray_cores(), _WORKERS_FED)

    def _count_task(self, task: Task) -> Task:
        self.task_count += 1
        return task

    def _map(
        self, function: Callable[[Any], Any], items: Iterable[Any]
    ) -> Generator[Any, None, None]:
        with closing(engines.ENGINES[self._engine](function, items, self._workers)) as results:
            yield from results

    def _with_progress(
        self, outcomes: Generator[Any, None, None], total: int | None
    ) -> Generator[Any, None, None]:
        with progress_bar(self._bar) as bar, closing(outcomes):
            row = bar.add_task(self.split.name or "samples", total=total)
            for outcome in outcomes:
                if isinstance(outcome, Outcome) and outcome.kept:
                    self.kept += len(outcome.receipt.written)
                bar.update(row, advance=outcome.done, refresh=True)
                yield outcome


def _tasks_of_section(sections: Sequence[Section], cut: Cut, number: int) -> Iterator[Task]:
    section = number if len(sections) > 1 else None
    for place, items in enumerate(cut(sections[number].items())):
        yield Task(Label(section, place), items)


def _run_or_stage(
    job: Job, arrange: staging.Arrange | None, staged: set[int], task: Task
) -> Outcome | Staged:
    if (task.label.section or 0) in staged:
        return staging.stage(job, arrange, task)
    return tasks.run(job, task)


def _run_section(
    run: Callable[[Task], Outcome | Staged], tasks_of: Callable[[int], Iterable[Task]], number: int
) -> list[Outcome | Staged]:
    return list(map(run, tasks_of(number)))
