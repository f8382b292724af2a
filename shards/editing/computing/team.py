"""The ranks of one computation, which agree on its tasks and wait for its publication."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any

import torch.distributed as dist

from shards.errors import WorkerError

_PATIENCE = timedelta(days=7)  # One rank may finish long before another.
_meetings = count()


class Team:
    """This process's place among the ranks."""

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None) -> None:
        self.rank, self.size, self.group = rank, size, group

    def share(self, value: Any) -> list[Any]:
        """Wait for all ranks, and give the value of each."""
        values = [value] * self.size
        if self.size > 1:
            try:
                dist.all_gather_object(values, value, self.group)
            except RuntimeError as error:
                cause = str(error)  # Its traceback would keep the connections open.
            else:
                return values
            raise WorkerError(
                f"Another rank has stopped ({cause:.120}). Mend its error and run compute again: "
                "finished work is kept."
            )
        return values


def can_meet() -> bool:
    """Whether there is a process group, or the variables from which torchrun's ranks make one."""
    launched = os.environ.keys() >= {"MASTER_ADDR", "MASTER_PORT"}
    return dist.is_available() and (dist.is_initialized() or launched)


@cache
def _store(address: str, port: str, rank: int, size: int) -> "dist.Store":
    """The store at the launcher's address, kept for later meetings.

    Rank 0 may be its server. Were that closed after a meeting, a quicker rank could connect to it
    for the next one just before it went away.
    """
    return next(dist.rendezvous("env://", rank, size))[0]


@contextmanager
def meeting(rank: int, size: int) -> Iterator[Team]:
    """A gloo group of all ranks. A rank that leaves closes it, so that no other waits for ever."""
    if size == 1:
        yield Team()
        return
    if dist.is_initialized():
        team = Team(rank, size, dist.new_group(backend="gloo", timeout=_PATIENCE))
    else:
        store = _store(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], rank, size)
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"shards/{attempt}/{next(_meetings)}", store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_PATIENCE)
        team = Team(rank, size)
    try:
        yield team
    finally:
        dist.destroy_process_group(team.group)
        team.group = None
