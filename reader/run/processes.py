"""A Loader's worker processes, which make steps of the loads that the rank's reader hands them."""

import multiprocessing
import os
import pickle
import sys
import traceback
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from errno import ENOSPC
from itertools import cycle
from typing import Any

from torch.utils.data import DataLoader, Dataset, get_worker_info

from shards import fork
from shards.errors import OptionError, WorkerError

from . import threads
from .handover import Feeder, MemoryFile, Ticket
from .job import Job
from .shared_memory import BatchSender
from .steps import StepMaker, Steps

_OPTIONS = (
    "num_workers",
    "pin_memory",
    "pin_memory_device",
    "generator",
    "multiprocessing_context",
    "persistent_workers",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)
_MAIN_GUARD = 'the code that starts the training must be under `if __name__ == "__main__":`'


class _Work(Dataset[Any]):
    """What a worker does with the number of a file: the steps of its loads, up to any error."""

    def __init__(self, maker: StepMaker, files: list[MemoryFile]) -> None:
        self._maker, self._files = maker, files
        self._sender: BatchSender | None = None

    def __getitem__(self, number: int | None) -> tuple[list[Steps], Exception | None]:
        if self._sender is None:
            self._sender = BatchSender()
        made, loads = [], [] if number is None else self._files[number].read()[::-1]
        try:
            while loads:
                for steps in self._maker.steps(loads.pop(), self._sender.allocate):
                    made.append(
                        steps._replace(batches=list(map(self._sender.packed, steps.batches)))
                    )
        except Exception as error:
            return made, _sendable(error)
        return made, None


def _sendable(error: Exception) -> Exception:
    """The error with its traceback as a note, or one that says the same if it cannot be pickled."""
    info, text = get_worker_info(), "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = WorkerError(repr(error))
    error.add_note(f"In worker {info and info.id}:\n{text}")
    return error


class _Tickets:
    """DataLoader's sampler. It has no end, so the same workers serve one job after another."""

    def __init__(self, files: list[MemoryFile]) -> None:
        self._files = files
        self.feeder: Feeder  # That fills the next ones.
        self.under_way: deque[Ticket] = deque()

    def __iter__(self) -> Iterator[Ticket]:
        for number, file in cycle(enumerate(self._files)):
            self.under_way.append(ticket := Ticket(number, file, self.feeder))
            self.feeder.give(ticket)
            yield ticket


class WorkerProcesses:
    """Runs jobs in the workers of a plain DataLoader, which is made anew when it no longer fits."""

    _is_finalizing = staticmethod(sys.is_finalizing)  # Then the module's own names may be gone.

    def __init__(self) -> None:
        self._results: Iterator[Any] | None = None
        self._tickets = _Tickets([])
        self._settings: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerProcesses, ()

    def start(
        self, loader: DataLoader[Any], job: Job, parcel: int, huge_loads: bool
    ) -> Generator[Steps, None, None]:
        """Set the workers going on a job, with the options that `loader` has now.

        Each is handed `parcel` loads at once. With `huge_loads`, none waits while it is busy.
        """
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            raise OptionError(f"A worker is running the whole script again: {_MAIN_GUARD}.")
        options = {name: getattr(loader, name) for name in _OPTIONS}
        options["prefetch_factor"] = 1 if huge_loads else options["prefetch_factor"] or 2
        feeder = Feeder(job.reader.loads(job.steps_in_a_load), parcel)
        settings = [options, job.maker, os.getpid()]
        self.pause()
        if settings != self._settings or self._any_dead():
            self.close()
        if self._results is None:
            count = options["num_workers"] * options["prefetch_factor"] + 1
            files = [MemoryFile() for _ in range(count)]
            self._settings, self._tickets = settings, _Tickets(files)
            self._tickets.feeder = feeder
            options = options | {
                "multiprocessing_context": fork.guarded(loader.multiprocessing_context)
            }
            work = _Work(job.maker, files)
            with self._explaining(starting=True):
                self._results = iter(
                    DataLoader(work, None, sampler=self._tickets, collate_fn=_as_it_is, **options)
                )
        self._tickets.feeder = feeder
        feeder.start()  # Only now, since a process should not fork beside its threads.
        return self._received(feeder)

    def pause(self) -> None:
        """Drop the job that is running, and keep the workers."""
        running = self._results is not None and not self._is_finalizing()
        if running and self._settings[-1] == os.getpid():
            self._stop_feeding()

    def close(self) -> None:
        """End the workers."""
        if self._results is not None and not self._is_finalizing():
            self.pause()
            self._results, self._tickets = None, _Tickets([])

    __del__ = close

    def _stop_feeding(self) -> None:
        self._tickets.feeder.stop()
        for ticket in self._tickets.under_way:
            ticket.filled.cancel()

    def _received(self, feeder: Feeder) -> Generator[Steps, None, None]:
        while self._results is not None:
            if not feeder.is_alive():
                raise threads.explained(None)
            with self._explaining(starting=False):
                made, error = next(self._results)
                ticket = self._tickets.under_way.popleft()
            if ticket.feeder is not feeder:  # It is of a job that was dropped.
                continue
            if ticket.filled.cancelled() or not ticket.filled.result():
                if feeder.error is not None:
                    raise threads.explained(feeder.error)
                return
            made.reverse()
            while made:
                yield made.pop()
            if error is not None:
                raise error

    def _any_dead(self) -> bool:
        """Whether a persistent worker has ended between two epochs."""
        return not all(worker.is_alive() for worker in getattr(self._results, "_workers", ()))

    @contextmanager
    def _explaining(self, *, starting: bool) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._stop_feeding()
            self.close()  # The workers may be dead, or out of step with their tickets.
            context = self._settings[0]["multiprocessing_context"] or multiprocessing.get_context()
            if (clearer := _explained(error, context.get_start_method(), starting)) is None:
                raise
            raise clearer from error


def _explained(error: BaseException, method: str | None, starting: bool) -> Exception | None:
    text = str(error)
    unpicklable = isinstance(error, pickle.PicklingError | AttributeError | TypeError)
    if starting and unpicklable and method != "fork":
        return OptionError(
            f"Workers that are started by {method!r} must be sent the Stream, but it cannot be "
            f"pickled: {text}. Define its functions at the top of a module, not as lambdas or "
            'inside a function, or pass multiprocessing_context="fork".'
        )
    if starting and (getattr(error, "errno", None) == ENOSPC or "No space left" in text):
        return WorkerError(
            "Workers cannot start, since /dev/shm is full. Give Docker a larger --shm-size, or "
            "set num_workers=0."
        )
    died = isinstance(error, RuntimeError) and text.startswith("DataLoader worker (pid")
    if died or (starting and isinstance(error, BrokenPipeError)):
        hint = "" if method == "fork" else f" With {method!r}, {_MAIN_GUARD}."
        return WorkerError(
            f"{text.strip().rstrip('.')}. If memory was short, use fewer workers or smaller "
            f"batches.{hint} The position is kept in state_dict(), and the next iteration starts "
            "new workers."
        )
    return None


def _as_it_is(parcel: Any) -> Any:
    return parcel
