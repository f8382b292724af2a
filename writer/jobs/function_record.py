"""A digest of a user's function, by which a rerun can tell whether it has changed.

It covers the user's own code, and every value that this code can reach by name. Installed libraries
count by name and version. If the state of some object cannot be read in full, the record is
incomplete, and no earlier work may be kept.
"""

import dis
import functools
import logging
import os
import re
import site
import sys
import sysconfig
from collections import defaultdict
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from importlib.util import find_spec
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shards.errors import OptionError

from . import fingerprints

_BY_REPR = (type(None), type(...), bool, int, float, complex, range, slice, Decimal, Fraction)
_BY_REPR_TOO = (date, time, timedelta, os.PathLike, np.generic, np.dtype)
# The objects of these libraries keep all their state in their attributes.
_PLAIN_MODULES = (
    "shards.reader.transform.",
    "torchvision.transforms.",
    "webdataset.filters",
)
_TORCH_MODES = ("torch.autograd.grad_mode", "torch.amp.autocast_mode")
_LIBRARY_FOLDERS = tuple(
    os.path.realpath(folder) + os.sep
    for folder in {
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
    }
)


class FunctionRecord(NamedTuple):
    """Equal digests mean the same function only if neither record has an unreadable object."""

    digest: str
    unreadable: str | None  # The type of the first object whose state could not be recorded.


def record(function: Any) -> FunctionRecord:
    """Record a function, a bound method, a partial or a callable object."""
    recorder = _Recorder()
    try:
        recorder.add(function)
    except RecursionError:
        return FunctionRecord("", "structure that nests very deeply")
    if recorder.unreadable and not isinstance(function, FunctionType):
        try:  # Its pickle at least tells the parts of one job that were given other arguments.
            recorder.note(fingerprints.of_values(function))
        except OptionError:
            recorder.note("unpicklable")
    return FunctionRecord(recorder.hashed.hexdigest(), recorder.unreadable)


class _Recorder:
    def __init__(self) -> None:
        self.hashed = xxhash.xxh3_128()
        self.unreadable: str | None = None
        # Holding an object stops its id from being reused.
        self._seen: dict[int, tuple[int, Any]] = {}
        self._modules: list[ModuleType] = []
        self._names: dict[str, None] = {}  # Every name that the code uses.
        self._members_added: set[tuple[int, str]] = set()

    def note(self, *words: Any) -> None:
        self.hashed.update(ascii(words).encode())

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in (str, bytes, bytearray) or kind in _BY_REPR or isinstance(value, _BY_REPR_TOO):
            self.note(kind.__name__, value)
        elif kind is tuple:
            self._add_all("tuple", value)
        elif id(value) in self._seen:
            self.note("again", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add_object(value)

    def _add_all(self, kind: str, values: Any) -> None:
        self.note(kind, len(values))
        for value in list(values):
            self.add(value)

    def _add_object(self, value: Any) -> None:
        torch: Any = sys.modules.get("torch")  # If torch is not imported, no value is a tensor.
        if isinstance(value, list | tuple):
            self._add_all("list", value)
        elif isinstance(value, dict):
            self._add_all("dict", value.items())
            self.add(value.default_factory if isinstance(value, defaultdict) else None)
        elif isinstance(value, set | frozenset):
            self._add_all("set", sorted(value, key=repr))
        elif isinstance(value, np.ndarray) and not isinstance(value, np.memmap):
            self.note(value.dtype, value.shape)
            self.add(
                value.tolist() if value.dtype.hasobject else xxhash.xxh3_128_digest(value.tobytes())
            )
        elif isinstance(value, functools.partial):
            self.add((value.func, value.args, value.keywords))
        elif isinstance(value, MethodType):
            self.add((value.__func__, value.__self__))
        elif isinstance(value, BuiltinFunctionType):
            self.add((value.__name__, value.__self__))
        elif isinstance(value, staticmethod | classmethod):
            self.add(value.__func__)
        elif isinstance(value, property):
            self.add(value.fget)
        elif isinstance(value, re.Pattern):
            self.add((value.pattern, value.flags))
        elif isinstance(value, Enum):
            self.add((type(value).__qualname__, value.name, value.value))
        elif isinstance(value, logging.Logger):  # It changes no sample.
            self.note("logger")
        elif isinstance(value, CodeType):
            self._add_code(value)
        elif isinstance(value, ModuleType):
            self._add_module(value)
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, type):
            self._add_class(value)
        elif type(value).__name__ == "_lru_cache_wrapper":
            self.add(value.__wrapped__)
        elif torch and isinstance(value, torch.Tensor):
            self._add_tensor(value)
        elif torch and isinstance(value, torch.dtype | torch.device):
            self.note(getattr(value, "type", value))  # Each rank has a device of its own.
        elif type(value).__module__ in _TORCH_MODES:  # Such as `no_grad` as a decorator.
            self.add((type(value), {n: v for n, v in vars(value).items() if "prev" not in n}))
        elif (
            (torch and isinstance(value, torch.nn.Module))
            or type(value).__module__.startswith(_PLAIN_MODULES)
            or all(_is_user_module(base.__module__) for base in type(value).__mro__[:-1])
        ) and (hasattr(value, "__dict__") and not getattr(value, "__slots__", ())):
            self.add((type(value), vars(value)))
        else:
            self._mark_unreadable(type(value).__qualname__)

    def _add_tensor(self, tensor: Any) -> None:
        try:
            flat = tensor.detach().cpu().contiguous().reshape(-1)
            data = flat.view(sys.modules["torch"].uint8).numpy()
        except (RuntimeError, TypeError):  # It is sparse, quantised or spread over ranks.
            return self._mark_unreadable(type(tensor).__qualname__)
        self.note(tensor.dtype, tuple(tensor.shape), xxhash.xxh3_128_hexdigest(data))

    def _mark_unreadable(self, what: str) -> None:
        self.unreadable = self.unreadable or what
        self.note(what)

    def _add_library(self, module: str | None, name: str) -> None:
        package = sys.modules.get((module or "").partition(".")[0])
        self.note(module, name, str(vars(package).get("__version__")) if package else None)

    def _add_code(self, code: CodeType) -> None:
        self.note(code.co_code, code.co_names)
        self.add(code.co_consts)
        self._names |= dict.fromkeys(code.co_names)
        for step in dis.get_instructions(code):
            if step.opname == "IMPORT_NAME" and _is_user_module(step.argval):
                self._mark_unreadable(f"module {step.argval} that is imported inside a function")

    def _add_function(self, function: FunctionType) -> None:
        if _is_user_module(function.__globals__.get("__name__")):
            self.add((function.__code__, function.__defaults__, function.__kwdefaults__))
            self.add(vars(function))
            for name in _global_names(function.__code__):
                if name in function.__globals__:
                    self.add((name, function.__globals__[name]))
            self._add_members()
        else:
            self._add_library(function.__module__, function.__qualname__)
        for cell in function.__closure__ or ():  # A library's decorator holds the user's function.
            try:
                contents = cell.cell_contents
            except ValueError:  # It is still empty.
                contents = None
            self.add(contents)
        self._add_members()

    def _add_class(self, kind: type) -> None:
        if not _is_user_module(kind.__module__):
            return self._add_library(kind.__module__, kind.__qualname__)
        self.add((kind.__qualname__, kind.__bases__))
        for name, member in list(vars(kind).items()):
            # Python's own entries, such as a dataclass's fields, only describe the others.
            if (
                not name.startswith("__")
                or name in ("__call__", "__init__", "__getitem__")
                or (isinstance(member, FunctionType) and member.__code__.co_filename[:1] != "<")
            ):
                self.add((name, member))

    def _add_module(self, module: ModuleType) -> None:
        if _is_user_module(module.__name__):
            self.note(module.__name__)
            self._modules.append(module)
            self._add_members()
        else:
            self._add_library(module.__name__, "")

    def _add_members(self) -> None:
        """Add what the code may take from the user's own modules, as in `config.LABELS`."""
        for module in list(self._modules):
            for name in list(self._names):
                if name in vars(module) and (id(module), name) not in self._members_added:
                    self._members_added.add((id(module), name))
                    self.add((name, vars(module)[name]))


def _global_names(code: CodeType) -> list[str]:
    """Return the global names that some code, and the functions inside it, read."""
    steps = dis.get_instructions(code)
    names = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _global_names(constant)
    return list(dict.fromkeys(names))


def _is_user_module(module: str | None) -> bool:
    """Whether a module is the user's, and not part of Python or of an installed library."""
    package = (module or "").partition(".")[0]
    if package in sys.stdlib_module_names or package == "shards":
        return False
    try:
        spec = find_spec(package) if package and package != "__main__" else None
    except (ImportError, ValueError):
        spec = None
    places = [*(spec.submodule_search_locations or ()), spec.origin] if spec else []
    return not any(
        os.path.realpath(place).startswith(_LIBRARY_FOLDERS) for place in places if place
    )
