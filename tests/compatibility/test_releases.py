"""Each earlier release, taken from git, reads what we write and gives the batches that we give."""

import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

import shards
from tests.support.common import ROOT, require
from tests.support.edits import contents, damage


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


WITH_THE_RELEASE = """
import json, sys
import shards
from shards.cli import app

for line in sys.stdin:
    try:
        exec(line)
    except shards.ShardsError as error:
        print(json.dumps(str(error)), flush=True)
    else:
        print(json.dumps(locals().pop("result", None), default=bytes.hex), flush=True)
"""


def test_a_release_reads_an_edited_dataset_rightly_or_refuses_it(release, tmp_path):
    url = shutil.copytree(ROOT / "tests/stored/v1/written", tmp_path / "d")
    first, original = shards.Dataset(url)[0]["__key__"], contents(shards.Dataset(url))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WITH_THE_RELEASE], cwd=release, **pipes) as old:

        def theirs(line):
            print(f"url = {str(url)!r}; {line}", file=old.stdin, flush=True)
            return json.loads(old.stdout.readline())

        def check_same():
            data = shards.Dataset(url)
            ours = json.dumps([list(data), data.index().to_pylist()], default=bytes.hex)
            read = "d = shards.Dataset(url); result = [list(d), d.index().to_pylist()]"
            assert theirs(read) == json.loads(ours) and damage(url) == []
            assert theirs("app(['verify', url], standalone_mode=False)") is None

        assert theirs("result = shards.__file__").startswith(str(release))
        with shards.Editor(url) as edit:
            edit.add_columns({"key": ["07", first], "rating": [0.5, 1.5]})
            edit.update("08", {"txt": "mended", "cls": 2})
            edit.drop("tokens")
        check_same()
        with shards.Editor(url) as edit:
            edit.delete([first, *(f"{n:02d}" for n in range(10, 25))])
        check_same()
        append = (
            "w = shards.Writer(url, mode='append'); w.write({'__key__': 'z', 'txt': ''}); w.close()"
        )
        assert theirs(append) is None
        check_same()
        assert [len(shards.Dataset(url, version=n)) for n in (1, 2, 3, 4)] == [31, 31, 15, 16]
        assert contents(shards.Dataset(url, version=1)) == original

        shards.compute(shards.Stream(url, batch_size=4), lambda batch: {"new.txt": batch["txt"]})
        clean = "app(['clean', url, '--remove'], standalone_mode=False)"
        for line in ("shards.Dataset(url)", append, clean):
            assert "requires 'computed-fields'" in theirs(line)
        with shards.Editor(url) as edit:
            edit.drop("new.txt")
        check_same()
        assert edit.version == 6
        columnar = str(ROOT / "tests/stored/columnar")
        assert "requires 'columnar'" in theirs(f"shards.Dataset({columnar!r})")
