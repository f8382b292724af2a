"""Every interleaving of the storage calls of two actors, which run the product's own code.

What an actor does next follows from the answers that it has had. So it is run once for each new
series of answers, and the search goes on through the calls that it was seen to make. Interleavings
that lead to the same files and the same answers are followed once.
"""

import io
import random
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

from shards.errors import ShardsError
from shards.storage import Entry, Storage
from shards.threads import ReadingThreads

URL = "/in/memory"


def answer(files, kind, name, *more):
    """Carry out a call on a dict of files, as a store with conditional writes would."""
    data = files.get(name)
    if kind == "list":
        return _listing(tuple((n, len(files[n])) for n in sorted(files) if n.startswith(name)))
    if kind == "delete":
        files.pop(name, None)
    elif kind == "swap":
        if data != more[0]:
            return "conflict"
        files[name] = more[1]
    elif data is None:
        return "absent"
    else:
        return len(data) if kind == "size" else data[more[0] :][: more[1]]
    return None


@cache
def _listing(sizes):
    """One object for equal listings, of which the search holds millions."""
    return tuple(Entry(name, size, "") for name, size in sizes)


class CallingStorage(Storage):
    """Hands each call to a function."""

    concurrency = 2

    def __init__(self, ask):
        self._ask = ask

    def _call(self, kind, name, *more):
        found = self._ask(kind, name, *more)
        if isinstance(found, str):
            raise self.conflict(name) if found == "conflict" else self._not_found(name)
        return found

    def url(self, name=""):
        return f"{URL}/{name}"

    def excludes_rivals(self):
        return True

    def read(self, name, start=0, size=None):
        return self._call("read", name, start, size)

    def open(self, name):
        return io.BytesIO(self.read(name))

    def size(self, name):
        return self._call("size", name)

    def list(self, *, recursive=True):
        return iter(self._call("list", ""))

    def names(self, prefix=""):
        return [entry.name for entry in self._call("list", prefix)]

    @contextmanager
    def create(self, name):
        yield (file := io.BytesIO())
        self.swap(name, None, file.getvalue())

    def swap(self, name, old, new):
        self._call("swap", name, old, new)

    def delete(self, name):
        self._call("delete", name)


def _at_once(self, function, /, *arguments):
    future = Future()
    try:
        future.set_result(function(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future


class Stage:
    """While it is entered, actors have no threads, and draw the same random names in every run."""

    def __enter__(self):
        self._patches = ExitStack()
        for patch in [
            mock.patch.object(ThreadPoolExecutor, "submit", _at_once),
            mock.patch.object(ReadingThreads, "submit", _at_once),
            mock.patch("uuid.uuid4", lambda: uuid.UUID(int=self._chance.getrandbits(128))),
            mock.patch("secrets.randbelow", lambda stop: self._chance.randrange(stop)),
            mock.patch("shards.storage._open_by_scheme", lambda *_: CallingStorage(self._ask)),
        ]:
            self._patches.enter_context(patch)
        return self

    def __exit__(self, *_):
        self._patches.close()

    def run(self, actor, ask, seed):
        """Whether an actor succeeds, when `ask` answers its calls."""
        self._ask, self._chance = ask, random.Random(seed)
        try:
            actor(URL)
        except ShardsError:
            return False
        return True

    def run_alone(self, actor, files, seed):
        return self.run(actor, lambda *call: answer(files, *call), seed)

    def states(self, files, actors, most_switches=None):
        """Each state that two actors can reach: the files, and whether each has succeeded.

        That is None while an actor is not done, so it is also what a kill at that point leaves.
        """
        waiting = [(frozenset(files.items()), (_Step(), _Step()), None, 0)]
        seen = set()
        while waiting:
            frozen, steps, last, switches = waiting.pop()
            files = dict(frozen)
            for who, step in enumerate(steps):
                if step.call is None and step.success is None:
                    self._learn(actors[who], step, dict(files), f"actor {who}")
            yield frozen, tuple(step.success for step in steps)
            for who, step in enumerate(steps):
                count = switches + (last == 1 - who and steps[last].success is None)
                if step.call is None or (most_switches is not None and count > most_switches):
                    continue
                changes = step.call[0] in ("swap", "delete")
                after = dict(files) if changes else files
                later = list(steps)
                later[who] = step.after(answer(after, *step.call))
                state = frozenset(after.items()) if changes else frozen, tuple(later)
                state += (None, 0) if most_switches is None else (who, count)
                if state not in seen:
                    seen.add(state)
                    waiting.append(state)

    def _learn(self, actor, step, files, seed):
        """Give an actor the answers that led to a step, and then let it go on alone."""
        path = []
        while step.before is not None:
            path.append(step)
            step = step.before

        def ask(*call):
            nonlocal step
            assert step.call in (None, call), "the actor does not follow from its answers"
            step.call = call
            step = path.pop() if path else step.after(answer(files, *call))
            return step.answer

        success = self.run(actor, ask, seed)
        step.success = success


class _Step:
    """An actor that has had some answers: its next call, or else whether it has succeeded."""

    def __init__(self, before=None, answer=None):
        self.before, self.answer, self.call, self.success = before, answer, None, None
        self._later = {}

    def after(self, answer):
        if answer not in self._later:
            self._later[answer] = _Step(self, answer)
        return self._later[answer]
