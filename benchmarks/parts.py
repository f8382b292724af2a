"""The parts of the benchmark, and running one of them in a process of its own."""

import json
import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any, NamedTuple

from benchmarks.inputs import Inputs

_LONGEST_SECONDS = 900  # A part that takes longer is taken to hang.


class Part(NamedTuple):
    function: str  # It takes the Inputs, and returns {title: {row: {column: figure}}}.
    seconds: int  # About how long it takes on two cores.


PARTS = {
    "augmenting": Part("augmenting:measure", 240),
    "photos": Part("works:photos", 240),
    "small": Part("works:small", 160),
    "tokens": Part("parts:tokens", 90),
    "tables": Part("parts:tables", 210),
    "s3": Part("works:photos_from_s3", 110),
    "parquet": Part("parquet:rates", 105),
    "speech": Part("recordings:speech", 65),
    "video": Part("recordings:video", 40),
    "long-recordings": Part("long_recordings:clips_and_speech", 100),
    "chats": Part("chats:measure", 35),
    "growth": Part("works:growth", 45),
    "parquet-bounds": Part("parquet:bounds", 45),
    "editing": Part("editing:measure", 35),
    "computing": Part("computing:measure", 35),
    "converting": Part("converting:measure", 35),
    "large-sources": Part("large_sources:measure", 35),
    "planning": Part("planning:measure", 35),
    "shuffling": Part("shuffling:measure", 20),
    "mixing": Part("mixing:measure", 30),
    "targets": Part("targets:on_coco", 12),
    "latency": Part("latency:measure", 8),
}


def _function(name: str) -> Any:
    return resolve_name(f"benchmarks.{name}")


def tokens(inputs: Inputs) -> dict[str, Any]:
    groups = _function("tokens:measure")(inputs.texts, inputs.tokenizer)
    return {"Tokens": {name: figure for group in groups for name, figure in group.items()}}


def tables(inputs: Inputs) -> dict[str, Any]:
    cases = _function("tables:measure")(inputs.rounds)
    rates = {
        case: {name: works[name]["rows_a_second"] for name in ("shardstream", "pyarrow")}
        for case, works in cases.items()
        if "pyarrow" in works
    }
    rest = {f"{case}: {n}": own for case, works in cases.items() for n, own in works.items()}
    return {"Table rows a second": rates, "Tables": rest}


def run(part: Part, inputs: Inputs) -> dict[str, Any]:
    """A part's figures. If it fails, crashes or hangs, this raises `SubprocessError`."""
    command = [sys.executable, "-m", __name__, part.function]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        process.communicate(pickle.dumps(inputs), _LONGEST_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With its servers and its importers.
    if process.wait():
        raise subprocess.CalledProcessError(process.returncode, part.function)
    return json.loads((inputs.scratch / "figures.json").read_text())


if __name__ == "__main__":
    given = pickle.load(sys.stdin.buffer)
    figures = _function(sys.argv[1])(given)
    (given.scratch / "figures.json").write_text(json.dumps(figures, default=float))
