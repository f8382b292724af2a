"""Imports run one way and form no circle, and only training loads torch."""

import ast
import graphlib
import importlib.util
import itertools
import subprocess
import sys
from collections import defaultdict

import pytest

import shards
from tests.support.common import ROOT, image_bytes

LEVELS = {
    "secrecy": -1,
    "errors": 0,
    "checks": 1,
    "fork": 1,
    "progress": 1,
    "native": 1,
    "lazy": 1,
    "processes": 1,
    "threads": 1,
    "storage": 2,
    "format": 3,
    "writer": 4,
    "reader": 4,
    "editing": 5,
    "cli": 6,
    "__main__": 7,
}
# A part of reader/ may import those with a lower number.
READER_LEVELS = {
    "order": 0,
    "frameworks": 0,
    "transform": 1,
    "dataset": 2,
    "read": 3,
    "run": 4,
    "migration": 4,
    "stream": 5,
    "loader": 6,
    "recipes": 7,
    "tools": 7,
    "trainer": 7,
}

WRITER_LEVELS = {
    "file_names": -5,
    "notes": -5,
    "removal": -4,
    "erasing": -3,
    "leftovers": -2,
    "transaction": -1,
    "output": 0,
    "jobs": 1,
    "options": 1,
    "files": 2,
    "source": 3,
    "transforms": 4,
    "tables": 5,
    "annotations": 6,
    "repacking": 6,
    "tar_sections": 6,
    "torch_dataset": 6,
    "formats": 7,
    "in_memory": 7,
    "recognition": 8,
    "sources": 9,
    "dry_run": 9,
    "execution": 9,
    "run": 10,
    "reports": 11,
    "parts": 12,
    **dict.fromkeys(["convert", "write", "writer", "index_tars", "index_parquet"], 13),
}


def modules_in(folder, package):
    """Map the name of each module in a package to its file. Links to folders are followed."""
    found = {package: folder / "__init__.py"}
    for path in sorted(folder.iterdir()):
        if (path / "__init__.py").exists():
            found |= modules_in(path, f"{package}.{path.name}")
        elif path.suffix == ".py" and path.stem != "__init__":
            found[f"{package}.{path.stem}"] = path
    return found


def imported_names(path, module):
    """Yield the full name of all that a file imports, also in functions and for type checkers."""
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def imports_between(modules):
    """Return a pair (importer, imported) for each import of one of `modules` by another."""
    public = imported_names(ROOT / "shards/__init__.pyi", "shards")
    exports = {f"shards.{name.rpartition('.')[2]}": name for name in public}
    pairs = set()
    for module, path in modules.items():
        for name in imported_names(path, module):
            name = exports.get(name, name)
            while name and name not in modules:
                name = name.rpartition(".")[0]
            if name and name != module:
                pairs.add((module, name))
    return sorted(pairs)


def between_children(imports, package):
    """Map each pair of a package's folders and modules to an import of the second by the first."""
    depth = package.count(".") + 1
    pairs = {}
    for pair in imports:
        if all(name.startswith(f"{package}.") for name in pair):
            importer, imported = (name.split(".")[depth] for name in pair)
            if importer != imported:
                pairs.setdefault((importer, imported), " imports ".join(pair))
    return pairs


def circles(reasons):
    """Describe the circles of a graph whose edges are the keys of `reasons`, until none is left."""
    importers = defaultdict(list)
    for importer, imported in reasons:
        importers[imported].append(importer)
    found = []
    while True:
        try:
            graphlib.TopologicalSorter(importers).prepare()
            return found
        except graphlib.CycleError as error:
            edges = list(itertools.pairwise(error.args[1]))
        found.append("; ".join(reasons[edge] for edge in edges))
        importer, imported = edges[0]
        importers[imported].remove(importer)


def module_circles(imports):
    return circles({pair: " imports ".join(pair) for pair in imports})


MODULES = modules_in(ROOT / "shards", "shards")
PACKAGES = [name for name, path in MODULES.items() if path.stem == "__init__"]


@pytest.fixture(scope="module")
def imports():
    return imports_between(MODULES)


@pytest.mark.parametrize(
    "package, levels",
    [("shards", LEVELS), ("shards.reader", READER_LEVELS), ("shards.writer", WRITER_LEVELS)],
)
def test_imports_run_one_way(imports, package, levels):
    pairs = between_children(imports, package)
    upward = [reason for (one, other), reason in pairs.items() if levels[one] <= levels[other]]
    assert pairs and not upward, "\n".join(upward)


def test_no_format_imports_another(imports):
    assert not between_children(imports, "shards.writer.formats")


def test_modules_form_no_circle(imports):
    found = module_circles(imports)
    assert not found, "\n".join(found)


@pytest.mark.parametrize("package", PACKAGES)
def test_the_parts_of_a_package_form_no_circle(imports, package):
    found = circles(between_children(imports, package))
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "back",
    [
        "import top.a.one",
        "from ..a import one",
        "from ..a.one import name",
        "def later():\n    from ..a.one import name",
        "if TYPE_CHECKING:\n    from top.a.one import name",
    ],
)
def test_a_circle_is_found_however_it_is_written(tmp_path, back):
    for folder in ["", "a", "b"]:
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "__init__.py").touch()
    (tmp_path / "a/one.py").write_text("from ..b import two")
    (tmp_path / "b/two.py").touch()
    (tmp_path / "b/three.py").write_text(back)
    imports = imports_between(modules_in(tmp_path, "top"))
    assert circles(between_children(imports, "top")) and not module_circles(imports)
    (tmp_path / "b/two.py").write_text("from . import three")
    assert module_circles(imports_between(modules_in(tmp_path, "top")))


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
