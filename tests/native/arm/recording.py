"""A pytest plugin that writes the tests' calls to the core into a file, whatever its functions."""

import copy
import ctypes
import inspect
import os
import pickle
import threading
from collections import Counter
from functools import partial

import numpy as np
from numpy.lib.array_utils import byte_bounds

from shards import native
from tests.native.arm.calls import Array, Call, Callback, Result, is_of_the_core, mapped

_CALLS_IN_A_TEST = 400  # Of each function.
_BYTES_IN_A_TEST = 32 << 20  # Likewise.


def pytest_addoption(parser):
    parser.addoption("--record-calls", help="the file that gets the calls to the core")


def pytest_configure(config):
    file = open(config.getoption("--record-calls"), "wb", buffering=0)  # noqa: SIM115
    config.add_cleanup(file.close)
    recorder = Recorder(file)
    for name, function in inspect.getmembers(native.core, inspect.isbuiltin):
        setattr(native.core, name, partial(recorder.call, function))


class Recorder:
    def __init__(self, file):
        self._file, self._owner, self._lock = file, os.getpid(), threading.Lock()
        self._count, self._calls, self._bytes = 0, Counter(), Counter()
        self._results = {}  # By id, each of the core's objects and the call that made it.

    def call(self, function, /, *arguments, **keywords):
        key = function.__name__, os.environ.get("PYTEST_CURRENT_TEST", "").removesuffix(" (call)")
        is_wanted = self._calls[key] < _CALLS_IN_A_TEST and os.getpid() == self._owner
        arrays, objects, stand_ins = [], [], {}
        portable = partial(self._portable, arrays, objects, stand_ins)
        call = Call(*key, *mapped(portable, (arguments, keywords)), memories=[])
        size = self._bytes[key] + sum(real.nbytes for real, _ in arrays)
        if not is_wanted or size > _BYTES_IN_A_TEST or not self._results.keys() >= set(objects):
            for each in objects:  # This call may change them, and no replay would.
                self._results.pop(each, None)
            return function(*arguments, **keywords)
        call.memories, result = _memories(arrays), None
        arguments = [_overheard(each, stand_ins.get(id(each))) for each in arguments]
        try:
            result = function(*arguments, **keywords)
            return result
        finally:
            with self._lock:
                if is_of_the_core(result):
                    self._results[id(result)] = result, Result(self._count)
                self._bytes[key] += self._file.write(pickle.dumps(call))
                self._calls[key] += 1
                self._count += 1

    def _portable(self, arrays, objects, stand_ins, value):
        """What is recorded in the place of a value. Arrays and the core's objects are listed."""
        for kind in (bool, int, float, str, bytes, bytearray, set, frozenset):
            if isinstance(value, kind):
                return kind(value)
        if isinstance(value, np.generic | None) or getattr(value, "__module__", "") == "builtins":
            return value
        if is_of_the_core(value):
            objects.append(id(value))
            return self._results.get(id(value), [None])[-1]
        try:
            real = value if isinstance(value, np.ndarray) else np.asarray(memoryview(value))
        except TypeError:
            return stand_ins.setdefault(id(value), Callback([]) if callable(value) else object())
        if real.dtype.hasobject:
            return real.copy()
        arrays.append((real, Array(real.dtype, real.shape, real.strides, real.flags.writeable)))
        return arrays[-1][1]


def _memories(arrays):
    """The memory under these arrays, joined where they overlap. Each is told where it lies."""
    spans = []
    for real, array in sorted(arrays, key=lambda pair: byte_bounds(pair[0])):
        low, high = byte_bounds(real) if real.size else [real.ctypes.data] * 2
        if not spans or low >= spans[-1][1]:
            spans.append([low, high])
        spans[-1][1] = max(spans[-1][1], high)
        array.memory, array.offset = len(spans) - 1, real.ctypes.data - spans[-1][0]
    return [(low, ctypes.string_at(low, high - low)) for low, high in spans]


def _overheard(value, stand_in):
    """The argument itself, or for a function, one that also notes its answers."""
    if not isinstance(stand_in, Callback):
        return value

    def answer(*arguments):
        result = value(*arguments)
        stand_in.answers.append(mapped(_copied, result))
        return result

    return answer


def _copied(value):
    return np.array(value) if isinstance(value, memoryview) else copy.copy(value)
