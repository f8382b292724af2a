"""No worker hangs on what it inherits, and no parent waits for ever on a worker."""

import ctypes
import gc
import multiprocessing
import os
import threading
import time
import weakref
from collections import deque
from contextlib import closing
from importlib import import_module
from multiprocessing.connection import Connection

import av
import numpy as np
import psutil
import pytest

import shards
from shards import fork
from shards.errors import WorkerError
from shards.writer.jobs import engines
from tests.support.common import keys, numbered
from tests.support.recordings import film, sound

pytestmark = pytest.mark.timeout(60)

AT_BIRTH = []  # What each of the next children does inside `fork`. Handlers cannot be removed.
os.register_at_fork(
    after_in_child=lambda: AT_BIRTH and AT_BIRTH[0](),
    after_in_parent=lambda: AT_BIRTH and AT_BIRTH.pop(0),
)


@pytest.fixture(autouse=True)
def clean_slate():
    yield
    AT_BIRTH.clear()
    gc.enable()


def hang():
    """Sleep and keep the GIL, as a worker does that is stuck in native code."""
    ctypes.PyDLL(None).sleep(100)


@pytest.fixture
def garbage_with_threads():
    """A filter graph of FFmpeg's, in a cycle that only a full collection finds."""
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 8), np.int16), "s16", "mono")
    frame.rate = 8000
    cycle = deque([av.AudioResampler("flt", threads=2)])
    cycle[0].resample(frame)
    cycle.append(cycle)
    gc.collect(1)
    garbage = weakref.ref(cycle)
    del cycle
    yield
    (garbage() or []).clear()


def collecting(value):
    assert gc.isenabled()
    gc.collect()
    return value


def written(folder, function):
    samples = [{"__key__": str(n), "cls": n} for n in range(8)]
    shards.write(samples, function, folder, workers=2, items_per_task=4)
    return len(shards.Dataset(folder))


def loaded(folder, function):
    numbered(folder, 8)
    stream = shards.Stream(folder, batch_size=2).map(function)
    return len(set(keys(shards.Loader(stream, 2, multiprocessing_context="fork"))))


def computed(folder, function):
    numbered(folder, 8)
    stream = shards.Stream(folder, batch_size=2).map(function)
    shards.compute(stream, lambda batch: {"one": [1] * len(batch["__key__"])}, num_workers=2)
    return sum(shards.Dataset(folder).index("one")["one"].to_pylist())


@pytest.mark.parametrize("job", [written, loaded, computed])
def test_a_worker_never_collects_the_garbage_of_its_parent(job, tmp_path, garbage_with_threads):
    AT_BIRTH.append(lambda: gc.isenabled() and os._exit(1))
    assert job(tmp_path, collecting) == 8 and gc.isenabled()


@pytest.mark.parametrize("job", [written, loaded])
def test_a_worker_that_hangs_inside_fork_is_replaced_but_not_for_ever(job, tmp_path, monkeypatch):
    monkeypatch.setattr(fork, "_START_TIMEOUTS_SECONDS", (0.1, 30))
    AT_BIRTH.append(hang)
    assert job(tmp_path / "once", collecting) == 8
    monkeypatch.setattr(fork, "_START_TIMEOUTS_SECONDS", (0.01, 0.01))
    AT_BIRTH.extend([hang, hang])
    with pytest.raises(WorkerError, match="hangs whenever it is forked"):
        job(tmp_path / "always", collecting)


@pytest.mark.parametrize("when", ["before the fork", "at the fork", "without end"])
def test_a_worker_starts_although_another_thread_is_importing(when, tmp_path, monkeypatch):
    name = f"slow_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text("import os; os.during_import(); VALUE = 7")
    entered, leave = threading.Event(), threading.Event()
    importing = threading.Thread(target=import_module, args=[name])

    def during_import():
        entered.set()
        leave.wait(30 if when == "without end" else 0.1)

    def begin():
        if not entered.is_set():
            importing.start()
            entered.wait()

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "during_import", during_import, raising=False)
    monkeypatch.setattr(fork, "_START_TIMEOUTS_SECONDS", (0.2, 30))
    if when == "at the fork":
        monkeypatch.setattr(os, "fork", lambda real=os.fork: begin() or real())
    else:
        begin()
    if when == "without end":
        monkeypatch.setattr(fork, "_IMPORT_TIMEOUT_SECONDS", 0.05)
        assert list(engines.in_order(abs, [-1, -2], 2)) == [1, 2] and importing.is_alive()
    else:
        assert list(engines.in_order(lambda n: import_module(n).VALUE, [name] * 2, 2)) == [7, 7]
    leave.set()
    importing.join()


def test_decoding_and_cutting_leave_no_threads_for_a_users_own_fork_to_hang_on(tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "f.mkv").write_bytes(film("mkv", "-c:v", "mpeg4", "-s", "63x47", seconds=1))
    (source / "f.srt").write_text("1\n00:00:00,200 --> 00:00:00,800\nWords\n")
    shards.convert(source, tmp_path / "film", workers=1)
    with shards.Writer(tmp_path / "sound") as writer:
        writer.write({"__key__": "a", "m4a": sound("m4a")})

    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    gc.disable()
    before = threads()
    shards.Dataset(tmp_path / "film")[0]
    shards.Dataset(tmp_path / "film").decode(shards.Clip(2, audio=shards.Audio()))[0]
    shards.Dataset(tmp_path / "sound").decode(shards.Audio())[0]
    assert threads() <= before


def inverse_or_stuck(item):
    if item == "hang":
        hang()
    return 1 / item


def two_stuck_and_then(error):
    yield from ["hang", "hang"]
    raise error


@pytest.mark.parametrize(
    ("items", "error", "patience"),
    [
        ([0, "hang", "hang"], ZeroDivisionError, 0.1),
        ([1, "hang", "hang", bytes(1 << 20)], KeyError, 0.1),
        (two_stuck_and_then(ZeroDivisionError), ZeroDivisionError, 0.1),
        (two_stuck_and_then(KeyboardInterrupt), KeyboardInterrupt, 100),
    ],
    ids=["in a task", "in the consumer", "in the items", "Ctrl-C"],
)
def test_a_failure_ends_the_pool_although_workers_are_stuck(items, error, patience, monkeypatch):
    monkeypatch.setattr(engines, "_PATIENCE_SECONDS", patience)
    before = set(multiprocessing.active_children())
    with pytest.raises(error), closing(engines.in_order(inverse_or_stuck, items, 2)) as results:
        raise KeyError(next(results))
    assert set(multiprocessing.active_children()) <= before


def test_a_failure_ends_the_pool_although_a_result_is_half_sent():
    sent = multiprocessing.Event()

    def send_half(connection, data):
        connection._send(len(data).to_bytes(4) + bytes(data[:1]))
        sent.set()
        hang()

    def items():
        yield from [1, 1]
        assert sent.wait(30)
        raise KeyboardInterrupt

    def task(item):
        Connection._send_bytes = send_half

    with pytest.raises(KeyboardInterrupt):
        list(engines.in_order(task, items(), 2))


def test_tasks_that_are_running_at_a_failure_may_finish(tmp_path):
    started = multiprocessing.Event()

    def task(item):
        if not item:
            raise ZeroDivisionError(started.wait(30))
        started.set()
        time.sleep(0.2)
        (tmp_path / "finished").touch()

    with pytest.raises(ZeroDivisionError):
        list(engines.in_order(task, [0, 1], 2))
    assert (tmp_path / "finished").exists()
