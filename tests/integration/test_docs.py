"""The manual's code runs, its links lead somewhere, and it names everything that is public."""

import doctest
import inspect
import re
import shlex
import shutil
import subprocess
import sys

import pyarrow.compute as pc
import pytest
import torch
import typer
import webdataset as wds

import shards
from shards.cli import app
from shards.cli.demo.drawing import draw_set
from shards.reader.recipes import building, loader_from_config
from tests.support import parquet
from tests.support.common import ROOT, image_bytes, require
from tests.support.recipes import scenes, thing
from tests.support.recordings import tone, video
from tests.support.sources import lay_out
from tools import reference

PAGES = {
    path.stem: path
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
}
# Their commands name published datasets, so only the options are checked.
ABOUT_SOURCES = {"converting", "converting-tables", "detection", "table-recognition"}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


@pytest.fixture(scope="module")
def examples(tmp_path_factory, s3_server):
    """The files and buckets that the pages speak of."""
    folder = tmp_path_factory.mktemp("docs")
    draw_set(folder / "photos", 48)
    for name in ("photos", "drawings", "val", "part1"):
        shards.convert(folder / "photos", folder / "data" / name)
    lay_out(folder / "books", {f"{n}.txt": f"Chapter {n}\n\nThe end." for n in range(9)})
    pairs = [f"{kind}/{n}.png" for kind in ("images", "masks") for n in range(4)]
    lay_out(folder / "scenes", dict.fromkeys(pairs, image_bytes()))
    speech = {f"{n}.wav": tone(1 + n / 4) for n in range(8)} | {
        f"{n}.txt": "a tone" for n in range(8)
    }
    shards.convert(lay_out(folder / "speech", speech), folder / "data/speech", workers=1)
    clips = {
        f"{name}/{n}.mp4": video("mp4", "-g", "12") for name in ("run", "swim") for n in (1, 2)
    }
    shards.convert(lay_out(folder / "videos", clips), folder / "data/actions", workers=1)
    shutil.copytree(ROOT / "tests/stored/tokens", folder / "data/web")
    lay_out(folder, {"train.toml": 'recipe = "generative"\nval = "data/val"'})
    (folder / "tars").mkdir()
    with wds.ShardWriter(f"{folder}/tars/train-%03d.tar", maxcount=10, verbose=0) as sink:
        for n in range(40):
            sink.write({"__key__": f"{n}", "jpg": image_bytes(40, 30, "JPEG"), "cls": n % 4})
    coco = scenes(folder / "data/coco/val", {n: [thing(5, 5, 30, 20)] for n in (1, 2, 3)})
    client, s3 = s3_server.client(), {"endpoint_url": s3_server.endpoint}
    client.create_bucket(Bucket="bucket")
    for number in range(2):
        path = parquet.photos(folder / f"hub/{'a' * 40}/en/{number}.parquet", 6 * number, 6)
        client.upload_file(path, "bucket", f"photos/train-{number}.parquet")
    shards.convert(coco, "s3://bucket/coco/train", storage_options=s3)
    shards.convert(folder / "data/part1", "s3://bucket/part2", storage_options=s3)
    return folder


@pytest.fixture
def workplace(examples, tmp_path, monkeypatch, s3_server):
    shutil.copytree(examples, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(building, "_registered", {})
    return tmp_path


@pytest.fixture
def hub(workplace, monkeypatch):
    with parquet.hub_of(workplace / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub


def left_to_the_reader(page):
    """What a page's code takes for granted."""
    if page == "language-models":
        from tests.support.tokenizers import tiny_tokenizer  # It imports transformers.

        tiny_tokenizer("my-model")
    made = {"index": ["photos"], "photos": ["photos"], "sound-and-video": ["speech", "actions"]}
    for name in made.get(page, ()):
        shutil.rmtree(f"data/{name}")
    return {
        "train_step": lambda images, labels: None,
        "model": lambda images, *targets: torch.zeros(len(images), 4),
    }


def run_commands(page, text):
    if page not in ABOUT_SOURCES and not text.startswith(("make", "pip", "torchrun")):
        text = re.sub(r"^shards ", f"{shlex.quote(sys.executable)} -m shards ", text, flags=re.M)
        done = subprocess.run(["sh", "-ec", text], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return
    for line in text.splitlines():
        if line.startswith("shards "):
            _, name, *arguments = shlex.split(line, comments=True)
            typer.main.get_command(app).commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_the_code_on_a_page_runs(page, workplace, request):
    if page == "parquet":
        request.getfixturevalue("hub").refs["v1"] = "a" * 40
    if any("zstd -dc" in text for _, text in blocks(page)):
        require(shutil.which("zstd"), "zstd is not installed")
    names = left_to_the_reader(page)
    for language, text in blocks(page):
        if language == "python":
            exec(compile(text, page, "exec"), names)
        elif language == "sh":
            run_commands(page, text)
        elif language == "toml":
            (workplace / "job.toml").write_text(text)
            assert len(loader_from_config("job.toml", mode="eval")) == 1


def test_the_reader_in_the_specification_gives_what_ours_does(workplace):
    names = {}
    exec(next(text for language, text in blocks("format") if language == "python"), names)
    folder = ROOT / "tests" / "stored" / "v1" / "written"
    samples, rows = zip(*names["read_dataset"](folder), strict=True)
    dataset = shards.Dataset(folder)
    assert list(samples) == list(dataset)
    assert [dict.fromkeys(dataset.columns) | row for row in rows] == dataset.index().to_pylist()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], path


def test_the_reference_is_what_the_docstrings_give():
    assert PAGES["reference"].read_text() == reference.page(), "Run `make reference`."


def test_the_site_lists_every_page():
    listed = re.findall(r"([\w-]+)\.md", (ROOT / "mkdocs.yml").read_text())
    assert sorted(listed) == sorted(PAGES.keys() - {"README", "CHANGELOG"})


CALLED = {name: each for name, each in reference.everything() if callable(each)}


@pytest.mark.parametrize("name", CALLED)
def test_a_docstring_has_each_argument_the_result_and_an_example_that_runs(name, workplace):
    _, sections = reference.parts(inspect.getdoc(CALLED[name]))
    described = reference.entries(sections.get("Args", "") or sections.get("Attributes", ""))
    names = {word for title, _ in described for word in title.split(", ")}
    if not issubclass(CALLED[name] if inspect.isclass(CALLED[name]) else object, Exception):
        signature = inspect.signature(CALLED[name])
        assert name == "Job" or names >= signature.parameters.keys() - {"self"}
        assert (
            "Returns" in sections
            or inspect.isclass(CALLED[name])
            or not signature.return_annotation
        )
    examples = doctest.DocTestParser().get_examples(sections["Example"])
    exec(
        compile("".join(each.source for each in examples), name, "exec"),
        {"shards": shards, "pc": pc},
    )
    assert examples
