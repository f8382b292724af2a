"""Calls to the core in a form that any build of it can repeat. This needs nothing but NumPy."""

import importlib.util
import pickle
import re
import sys
from dataclasses import dataclass

import numpy as np

ALIGNMENT = 64  # A copy of some memory keeps its address modulo this, for the vector code's sake.
_DAMAGING_TESTS = re.compile("damage|fuzz")


@dataclass
class Array:
    """Anything with the buffer protocol. Arrays that overlap lie in the same one of `memories`."""

    dtype: np.dtype
    shape: tuple
    strides: tuple
    is_writable: bool
    memory: int = 0
    offset: int = 0


@dataclass
class Result:
    """An object of one of the core's own types, which the call with this number returned."""

    call: int


@dataclass
class Callback:
    """A Python function, as the answers that it gave."""

    answers: list

    def __call__(self, *arguments):
        return self.answers.pop(0)


@dataclass
class Call:
    function: str
    test: str
    arguments: tuple
    keywords: dict
    memories: list  # The address and the bytes of each, before the call.


def mapped(function, value):
    """Nested lists, tuples and dicts, with the function applied to all that they hold."""
    if isinstance(value, dict):
        return {key: mapped(function, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(function, v) for v in value)
    return function(value)


def is_of_the_core(value):
    return type(value).__module__.startswith("shards.native")


def unpickled(file):
    while file.peek(1):
        yield pickle.load(file)


def replay(core_path, path, is_damaged):
    """Repeat the calls with sound input, or the others, and pickle their outcomes to stdout.

    An outcome is the result or the error, and the arguments afterwards.
    """
    spec = importlib.util.spec_from_file_location("shards.native._core", core_path)
    core, results = importlib.util.module_from_spec(spec), {}
    with open(path, "rb") as file:
        for number, call in enumerate(unpickled(file)):
            if bool(_DAMAGING_TESTS.search(call.test)) != is_damaged:
                continue
            arguments, keywords = _rebuilt(call, results)
            before = mapped(_comparable, (arguments, keywords))
            try:
                result = getattr(core, call.function)(*arguments, **keywords)
            except Exception as error:
                result = error
            if is_of_the_core(result):
                results[number] = result
            after = mapped(_comparable, (arguments, keywords))
            outcome = mapped(_comparable, result), after
            is_declined = result is False or isinstance(result, Exception)
            is_accepted = not is_declined and outcome not in [(None, before), (0, before)]
            pickle.dump((call.function, call.test, is_accepted, outcome), sys.stdout.buffer)
            sys.stdout.buffer.flush()  # So that a crash is laid to the right call.


def _rebuilt(call, results):
    memories = []
    for address, data in call.memories:
        room = np.empty(len(data) + ALIGNMENT, np.uint8)
        memories.append(room[(address - room.ctypes.data) % ALIGNMENT :])
        memories[-1][: len(data)] = np.frombuffer(data, np.uint8)

    def real(value):
        if isinstance(value, Array):
            memory = memories[value.memory]
            array = np.ndarray(value.shape, value.dtype, memory, value.offset, value.strides)
            array.flags.writeable = value.is_writable
            return array
        return results.get(value.call) if isinstance(value, Result) else value

    return mapped(real, (call.arguments, call.keywords))


def _comparable(value):
    """A value that is equal in two processes only if its bits are."""
    if isinstance(value, np.ndarray | np.generic | bytearray | memoryview):
        return np.asarray(value).tobytes()
    if isinstance(value, float | Exception):
        return repr(value)
    return value if isinstance(value, int | str | bytes | None) else type(value).__name__
