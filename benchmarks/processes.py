"""Calling a function in a process of its own, without paying for its imports each time.

For each module, one process imports it and then only waits. Each call is a fork of that process,
so it starts with the imports done and with nothing left over from an earlier call.
"""

import atexit
import gc
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn

import psutil

_LONGEST_SECONDS = 240  # A call that takes longer is taken to hang.


class _Importer:
    """The process that has imported a module, and that is forked for each call."""

    def __init__(self, module: str, variables: dict[str, str]) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self.process = psutil.Popen(
                [sys.executable, "-m", __name__, module, str(theirs.fileno())],
                env=os.environ | variables,
                pass_fds=[theirs.fileno()],
            )
        self.module, self.ready = module, False

    def wait_for_imports(self) -> None:
        try:
            self.ready = self.ready or self.connection.recv()
        except EOFError:
            raise subprocess.SubprocessError(f"{self.module} could not be imported.") from None


_IMPORTERS: dict[tuple[str, ...], _Importer] = {}


def preload(*modules: str) -> None:
    """Import these modules side by side, which is quicker than each before its first call."""
    _IMPORTERS.update({(m,): _Importer(m, {}) for m in modules if (m,) not in _IMPORTERS})
    for module in modules:
        _IMPORTERS[module,].wait_for_imports()


def call(
    function: str,
    *arguments: Any,
    imports: str | None = None,
    memory: bool = False,
    fresh: bool = False,
    variables: dict[str, str] | None = None,
) -> dict[str, Any]:
    """Call "module:function" in another process, and return the dict that it returns.

    `imports` is the module that is imported beforehand, by default the function's own, and
    `variables` are set before that. A `fresh` call is no fork, so the next one must import again.
    With `memory`, the result also has the "peak_bytes" of all its processes, which slows it.
    """
    module, variables = imports or function.partition(":")[0], variables or {}
    key = (module, *map("=".join, variables.items()))
    importer = _IMPORTERS.pop(key, None) or _Importer(module, variables)
    importer.wait_for_imports()
    fresh = fresh or memory  # A fork would share its pages with the importer.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        environment = os.environ | variables | {"TMPDIR": scratch}
        importer.connection.send((fresh, (function, arguments, environment)))
        peak = _own_bytes(importer.process) if memory else 0
        deadline = time.monotonic() + _LONGEST_SECONDS
        while not importer.connection.poll(0.1):
            if time.monotonic() > deadline:
                _kill(_family(importer.process))
                raise subprocess.TimeoutExpired(f"{function}{arguments}", _LONGEST_SECONDS)
            if memory:
                peak = max(peak, sum(map(_own_bytes, _family(importer.process))))
        if fresh:
            importer.process.wait()
        else:
            importer.connection.recv()
            _IMPORTERS[key] = importer
        if not (result := Path(scratch, "result.json")).exists():
            log = Path(scratch, "log").read_text(errors="replace")
            raise subprocess.SubprocessError(f"{function}{arguments} failed:\n{log[-3000:]}")
        return json.loads(result.read_text()) | ({"peak_bytes": peak} if memory else {})


def _family(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _own_bytes(process: psutil.Process) -> int:
    """Its proportional set size without mapped files, which the kernel can drop at any time."""
    with suppress(OSError):
        sizes = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        return 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem):\s*(\d+)", sizes)))
    return 0


def _answer(function: str, arguments: tuple[Any, ...], environment: dict[str, str]) -> NoReturn:
    os.environ.update(environment)
    scratch = tempfile.tempdir = environment["TMPDIR"]
    with open(Path(scratch, "log"), "w") as log:
        for output in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), output.fileno())
    try:
        Path(scratch, "result.json").write_text(json.dumps(resolve_name(function)(*arguments)))
    except BaseException:
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()  # Mosaic frees its shared memory there.
        _kill(psutil.Process().children(recursive=True))
        os._exit(0)  # Unloading torch would take most of a second.


def _serve(module: str, connection: Connection) -> None:
    import_module(module)
    warnings.filterwarnings("ignore", "lance.*fork")  # Nothing of Lance has run yet.
    gc.freeze()  # Or each fork's first collection would copy the imports' pages.
    with suppress(EOFError):
        while True:
            connection.send(True)
            fresh, request = connection.recv()
            if fresh or not (child := os.fork()):
                _answer(*request)
            os.waitpid(child, 0)


if __name__ == "__main__":
    _serve(sys.argv[1], Connection(int(sys.argv[2])))
