"""Pickles read as data: plain containers and arrays of numbers. Nothing is imported or run."""

import io
import math
import pickle
import re
import struct
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from shards.errors import SourceError

_NUMBER_TYPE = re.compile(r"b1|[iu][1248]|f[248]")
_KEY_TYPES = (str, bytes, int, float, type(None), np.generic)
_REFUSED = (
    *(pickle.INST, pickle.OBJ, pickle.NEWOBJ, pickle.NEWOBJ_EX, pickle.PERSID, pickle.BINPERSID),
    *(pickle.EXT1, pickle.EXT2, pickle.EXT4, pickle.NEXT_BUFFER, pickle.READONLY_BUFFER),
    *(pickle.EMPTY_SET, pickle.FROZENSET, pickle.ADDITEMS),
)
_MOST_ARGUMENTS = 5
_MOST_DEPTH = 32
_VALUES_PER_BYTE = 16  # A pickle can refer to one value many times, and so expand without bound.


def loads(data: bytes) -> Any:
    """Read a pickle of Python 2 or 3. A SourceError gives the reason, but not the file."""
    file = io.BytesIO(data)
    try:
        value = _Unpickler(file, len(data)).load()
    except SourceError:
        raise
    except Exception as error:  # Damaged opcodes raise nearly anything.
        why = "it is cut short" if file.tell() == len(data) else f"{error!r:.80}"
        raise SourceError(f"it is damaged or is not a pickle ({why})") from None
    if file.tell() < len(data):
        raise SourceError(f"it is damaged: its pickle ends after {file.tell():,} bytes")
    return value


def loads_as_json(data: bytes) -> Any:
    """Read a pickle as values that JSON can hold: arrays and tuples become lists."""
    left = _VALUES_PER_BYTE * len(data)

    def unfold(value: Any, depth: int) -> Any:
        nonlocal left
        left -= 1 + len(value) // _VALUES_PER_BYTE if isinstance(value, str) else 1
        if isinstance(value, np.ndarray | np.generic):
            left -= math.prod(max(1, side) for side in value.shape)
        if left < 0 or depth > _MOST_DEPTH:
            raise SourceError("it is nested too deeply, or repeats its parts too often")
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, list | tuple):
            return [unfold(each, depth + 1) for each in value]
        if isinstance(value, dict):
            return {str(unfold(k, depth)): unfold(each, depth + 1) for k, each in value.items()}
        if isinstance(value, np.ndarray | np.generic | float):
            return np.asarray(value).tolist()
        raise SourceError(f"it holds {type(value).__name__}, which JSON cannot")

    return unfold(loads(data), 0)


def _refusal(what: str) -> SourceError:
    return SourceError(
        f"its pickle asks for {what}, but only plain containers and arrays of numbers are read, "
        "since anything else could run code"
    )


class _NumberType:
    """Stands in for a dtype, whose own state could declare that its bytes are pointers."""

    def __init__(self, code: Any, *flags: Any) -> None:
        if not (isinstance(code, str) and _NUMBER_TYPE.fullmatch(code)):
            raise _refusal(f"an array of the type {code if isinstance(code, str) else '?':.20}")
        self.dtype = np.dtype(code)


class _Unpickler(pickle._Unpickler):
    """Built on the Python unpickler, since `find_class` alone does not make the C one safe.

    That one allocates what a damaged length asks for, and crashes on a deeply nested key.
    """

    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, file: io.BytesIO, size: int) -> None:
        super().__init__(file, encoding="latin1")
        self._room = 2 * size  # For copies of bytes, which protocol 2 needs twice for an array.

    def find_class(self, module: str, name: str) -> Any:
        makers: dict[str, Callable[..., Any]] = {
            "numpy.ndarray": lambda: None,  # Only ever named, as an argument of the next.
            "numpy.core.multiarray._reconstruct": lambda *ignored: np.empty(0, np.uint8),
            "numpy.core.multiarray.scalar": lambda kind, data: self._array(data, kind, ())[()],
            "numpy.core.numeric._frombuffer": self._array,
            "numpy.dtype": _NumberType,
            "_codecs.encode": lambda text, latin1: self._bytes(text),
            "__builtin__.bytes": lambda: b"",
            "collections.OrderedDict": lambda: {},
        }
        wanted = f"{module}.{name}"
        if maker := makers.get(wanted.replace("numpy._core.", "numpy.core.")):
            return maker
        raise _refusal(f"{wanted!r:.80}")

    def _bytes(self, data: Any) -> bytes:
        self._room -= len(data)
        if self._room < 0 or not isinstance(data, str | bytes):
            raise ValueError("an array has no bytes of its own")
        return data.encode("latin1") if isinstance(data, str) else data

    def _array(
        self, data: Any, kind: _NumberType, shape: Any, order: Any = "C", axes: Any = None
    ) -> np.ndarray:
        flat = np.frombuffer(self._bytes(data), kind.dtype)
        sides = [int(side) for side in shape[:_MOST_DEPTH]]
        if axes is not None:
            return flat.reshape(sides).transpose([int(axis) for axis in axes])
        return flat.reshape(sides, order="F" if order == "F" else "C")

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, _NumberType):
            target.dtype = target.dtype.newbyteorder(">" if state[1] == ">" else "<")
        elif isinstance(target, np.ndarray) and target.base is None:
            shape, kind, fortran, data = state[-4:]
            array = self._array(data, kind, shape)  # Proves that the bytes fill the shape.
            checked: Any = (1, array.shape, array.dtype, bool(fortran), array.tobytes())
            target.__setstate__(checked)
        else:
            raise _refusal("the state of an object")

    def _reduce(self) -> None:
        arguments = self.stack.pop()
        if type(arguments) is not tuple or len(arguments) > _MOST_ARGUMENTS:
            raise _refusal("a call with other arguments than NumPy's")
        self.stack[-1] = self.stack[-1](*arguments)  # Only what `find_class` gives can be called.

    def _bytearray(self) -> None:
        self.stack.append(self.read(*struct.unpack("<Q", self.read(8))))

    def _fill(self, target: Any, items: list[Any]) -> None:
        # Hashing tuples that are nested deeply enough would overflow the C stack.
        if type(target) is not dict or not all(isinstance(k, _KEY_TYPES) for k in items[::2]):
            raise _refusal("a key that is neither text nor a number")
        target.update(zip(items[::2], items[1::2], strict=True))

    def _set_item(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        self._fill(self.stack[-1], [key, value])

    def _set_items(self) -> None:
        items = self.pop_mark()  # type: ignore[attr-defined]
        self._fill(self.stack[-1], items)

    def _dict(self) -> None:
        items = self.pop_mark()  # type: ignore[attr-defined]
        self.stack.append({})
        self._fill(self.stack[-1], items)

    def _refuse(self) -> None:
        raise _refusal("an object or a set")

    dispatch: ClassVar[dict[int, Any]] = {
        **pickle._Unpickler.dispatch,
        **dict.fromkeys(b"".join(_REFUSED), _refuse),
        pickle.REDUCE[0]: _reduce,
        pickle.BUILD[0]: _build,
        pickle.BYTEARRAY8[0]: _bytearray,
        pickle.SETITEM[0]: _set_item,
        pickle.SETITEMS[0]: _set_items,
        pickle.DICT[0]: _dict,
    }
