"""Each earlier release, taken from git, reads what we write and gives the batches that we give."""

import io
import os
import pickle
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

import shards
from tests.support.common import ROOT, require


@pytest.fixture(scope="module", params=["fbee7ac"])
def release(request, tmp_path_factory):
    """A folder that holds the release's source."""
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    require(archive.returncode == 0, f"git does not have the commit {request.param}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return folder


def recorded(source, data, out, *earlier):
    script = ROOT / "tests/scripts/record_runs.py"
    variables = os.environ | {"PYTHONPATH": str(source)}
    subprocess.run([sys.executable, script, data, out, *earlier], env=variables, check=True)
    module, runs = pickle.loads(out.read_bytes())
    assert module.startswith(str(source))
    return runs


def assert_same(ours, theirs, where):
    assert type(ours) is type(theirs), where
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys(), where
        for name in ours:
            assert_same(ours[name], theirs[name], f"{where}, {name}")
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair, where)
    elif isinstance(ours, torch.Tensor):  # Crops take the same box, but round differently.
        tolerance = 6 if ours.dtype == torch.uint8 else 0
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0, msg=where)
    else:
        assert ours == theirs, where


def test_a_run_gets_the_same_samples_crops_draws_and_states(release, tmp_path):
    with shards.Writer(tmp_path / "data", block_size=12_000) as writer:
        for n in range(90):
            corners = np.random.default_rng(n).integers(0, 256, (2, 2, 3), np.uint8)
            image = Image.fromarray(corners).resize((30 + n % 17, 30 + n % 13))
            sample = {"__key__": f"v1.{n}", "jpg": image, "cls": n % 3}
            writer.write(sample | ({"txt": "é" * n} if n % 4 else {}), {"n": n})
    theirs = recorded(release, tmp_path / "data", tmp_path / "theirs")
    ours = recorded(ROOT, tmp_path / "data", tmp_path / "ours", tmp_path / "theirs")
    assert_same(ours, theirs, "")
    assert len(theirs) == 18
