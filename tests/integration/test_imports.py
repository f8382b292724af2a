"""Imports run one way, and only training loads torch."""

import ast
import subprocess
import sys

import shards
from tests.support.common import ROOT, image_bytes

LEVELS = {
    "errors": 0,
    "checks": 1,
    "progress": 1,
    "native": 1,
    "lazy": 1,
    "threads": 1,
    "storage": 2,
    "format": 3,
    "writer": 4,
    "reader": 4,
    "editing": 5,
    "cli": 6,
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    for layer, level in LEVELS.items():
        root = ROOT / "shards" / layer
        paths = list(root.rglob("*.py")) if root.is_dir() else [root.with_suffix(".py")]
        assert paths
        for path, name in [(each, name) for each in paths for name in imported(each)]:
            if name.startswith("shards."):
                other = name.split(".")[1]
                home = shards._HOMES.get(other, other).partition(".")[0]
                assert home == layer or LEVELS[home] < level, f"{path} imports {name}"


def test_writing_and_looking_never_load_torch(tmp_path):
    (tmp_path / "a.png").write_bytes(image_bytes())
    script = """
import sys
import shards
assert not {"numpy", "pyarrow"} & set(sys.modules)
from shards.cli import app
assert not {"numpy", "pyarrow", "boto3", "PIL"} & set(sys.modules)
src, dst = sys.argv[1:]
for line in [["convert", src, dst], ["info", dst], ["plan", dst, "--batch-size=1"]]:
    app(line, standalone_mode=False)
with shards.Writer(dst, mode="append") as writer:
    writer.write({"__key__": "b", "npy": [1]})
assert len(list(shards.Dataset(dst))) == 2
assert not {"torch", "webdataset"} & set(sys.modules)
"""
    command = [sys.executable, "-c", script, tmp_path / "a.png", tmp_path / "d"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr


def test_every_exported_name_exists():
    assert all(getattr(shards, name).__name__ == name for name in shards.__all__)
