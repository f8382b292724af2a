"""Every file of a source is accounted for, and a dry run shows what would be written."""

import json

import pytest

import shards
from tests.support.common import cli, files_of, image_bytes
from tests.support.sources import lay_out, pack

PNG = image_bytes()
PETS = {f"{split}/{pet}/1.png": PNG for split in ("train", "val") for pet in ("cat", "dog")}
COCO = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": [], "categories": []}
XML = "<annotation><filename>a.png</filename></annotation>"
SOURCES = {
    "images": PETS,
    "coco": {"annotations/all.json": COCO, "images/a.png": PNG},
    "voc": {"Annotations/a.xml": XML, "JPEGImages/a.png": PNG},
    "yolo": {"images/a.png": PNG, "labels/a.txt": "0 .5 .5 .2 .2", "classes.txt": "cat"},
    "segmentation": {"images/a.png": PNG, "masks/a.png": PNG},
    "table": {"rows.csv": "a,b\n1,2\n"},
}
HARMLESS = {"README.md": "", "LICENSE": "", ".DS_Store": "", "setup.py": ""}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("format", SOURCES)
def test_every_file_counts_once_and_only_data_raises_the_alarm(tmp_path, caplog, format, packed):
    def convert(name, more):
        src = lay_out(tmp_path / name, SOURCES[format] | more)
        src = pack(tmp_path / f"{name}.zip", files_of(src)) if packed else src
        done = shards.convert(src, tmp_path / f"{name}-out", workers=1)
        assert done.format == format and done.why
        used = sum(group.count for group in done.files if group.used)
        assert used == len(SOURCES[format]) + packed
        assert sum(group.count for group in done.files) == used + len(more)
        return done

    assert convert("tidy", HARMLESS).warnings == [] and not caplog.text
    data = {"extra/a.wav": "", "extra/b.heic": "", "extra/c.xlsx": "", "extra/d.rar": ""}
    warnings = convert("untidy", HARMLESS | data).warnings
    assert [name for name in data if any(name in each for each in warnings)] == list(data)
    assert len(warnings) == 4 and all(each in caplog.text for each in warnings)


def test_another_split_and_a_skipped_file_are_counted_as_left_out(tmp_path):
    src = lay_out(tmp_path / "src", PETS | {"val/cat/bad.png": "x"})
    done = shards.convert(src, tmp_path / "out", split="val", on_error="skip")
    assert {(group.used, group.what, group.count) for group in done.files} == {
        (True, "images", 2),
        (False, "of another split", 2),
        (False, "that could not be read", 1),
    }
    assert not done.warnings


@pytest.mark.parametrize("dry_run", [False, True])
def test_an_image_that_no_row_names_is_a_warning(tmp_path, dry_run):
    files = {"rows.csv": "file,n\na.png,1\n", "a.png": PNG, "b.png": PNG}
    src = lay_out(tmp_path / "src", files)
    done = shards.convert(src, tmp_path / "out", image_column="file", dry_run=dry_run)
    (warning,) = done.warnings
    assert "1 file" in warning and "b.png" in warning


def test_masks_beside_boxes_are_a_warning_that_names_their_format(tmp_path):
    src = lay_out(tmp_path / "src", SOURCES["voc"] | {"SegmentationClass/a.png": PNG})
    (warning,) = shards.convert(src, tmp_path / "out").warnings
    assert "--format segmentation" in warning


@pytest.mark.parametrize("format", SOURCES)
def test_a_dry_run_writes_nothing_and_foretells_the_conversion(tmp_path, format):
    src = lay_out(tmp_path / "src", SOURCES[format] | {"a.wav": ""})
    told = shards.convert(src, tmp_path / "out", dry_run=True)
    assert not (tmp_path / "out").exists() and not told.datasets
    done = shards.convert(src, tmp_path / "out")
    assert (told.format, told.files, told.notes) == (done.format, done.files, done.notes)
    for outline, url in zip(told.outlines, done.datasets, strict=True):
        dataset = shards.Dataset(url)
        assert (outline.count, outline.fields) == (len(dataset), sorted(dataset.fields))
        assert list(outline.columns) == dataset.index().column_names
        assert [s["__key__"] for s in outline.samples] == [s["__key__"] for s in dataset]


def test_a_dry_run_reads_only_the_first_images(tmp_path):
    files = {f"cat/{n:03d}.png": PNG if n < 3 else "damaged" for n in range(200)}
    told = shards.convert(
        lay_out(tmp_path / "s", files), tmp_path / "d", dry_run=True, shuffle=False
    )
    assert told.skipped == [] and told.outlines[0].count == 200


def test_the_command_shows_a_dry_run_and_ends_with_the_warnings(tmp_path):
    src = lay_out(tmp_path / "src", PETS | {"cover.png": PNG})
    shown = cli("convert", src, tmp_path / "out", "--dry-run")
    assert "The split val has 2 samples." in shown.stdout and "2: cat, dog" in shown.stdout
    assert "png: 8 x 6 pixels" in shown.stdout and "The format is images, since" in shown.stderr
    assert shown.stderr.splitlines()[-1].startswith("WARNING: Passed over 1 file outside")
    assert shown.stderr.count("cover.png") == 1 and not (tmp_path / "out").exists()
    told = json.loads(cli("convert", src, tmp_path / "out", "--dry-run", "--json").stdout)
    assert told["outlines"][0]["classes"] == ["cat", "dog"] and len(told["warnings"]) == 1
