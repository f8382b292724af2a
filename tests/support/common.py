"""Small helpers that many tests share."""

import io
import json
import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import shards

ROOT = Path(__file__).resolve().parents[2]
RANK_STARTUP = ROOT / "tests/support/rank_startup"


def require(condition, reason):
    """Skip a test that lacks something. In CI that is a failure."""
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def cli(*args, **options):
    """Run the real command."""
    command = [sys.executable, "-m", "shards", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **options)


def image_bytes(width=8, height=6, format="PNG", seed=0):
    """An encoded picture of noise."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format)
    return buffer.getvalue()


def numbered(dst, count, *, start=0, prefix="", **options):
    """Write samples whose key, text and columns follow from their number, 4 to a block."""
    with shards.Writer(dst, **{"block_size": 4 * 2048, **options}) as writer:
        for n in range(start, start + count):
            writer.write(
                {"__key__": f"{prefix}{n:05d}", "txt": f"text {n}", "cls": n % 10},
                columns={"n": n, "width": 20 + n * 37 % 90, "height": 20 + n * 53 % 70},
            )
    return shards.Dataset(dst)


def files_of(folder):
    """The bytes of every file under a folder."""
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def keys(batches):
    """The keys in some dict batches, without those that only pad."""
    return [key for batch in batches if not batch["__pad__"] for key in batch["__key__"]]


def all_keys(dataset):
    return sorted(dataset.index("key")["key"].to_pylist())


def take_steps(stream_of, ranks, state, epoch, share):
    """Some of an epoch's steps on every rank, and the state after them."""
    batches, states = [], set()
    for rank in range(ranks):
        loader = shards.Loader(stream_of(rank=rank, world_size=ranks))
        if state is not None:
            loader.load_state_dict(json.loads(state))
        loader.set_epoch(epoch)
        left = len(loader) - loader.state_dict()["step"]
        own = list(islice(loader, int(share * left)))
        assert len(own) == int(share * left)
        batches += own
        states.add((len(own), json.dumps(loader.state_dict())))
    ((_, state),) = states
    return batches, state


def torchrun(ranks, script, *args):
    """Run a module, or a script of tests/scripts, on real gloo ranks."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", script if "." in script else f"tests.scripts.{script}", *map(str, args)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    variables = os.environ | loopback | {"PYTHONPATH": str(RANK_STARTUP)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=variables, **pipes) as process:
        try:
            out, err = process.communicate(timeout=240)
        finally:
            process.terminate()  # Killed, torchrun would leave its ranks running.
    return subprocess.CompletedProcess(command, process.returncode, out, err)
