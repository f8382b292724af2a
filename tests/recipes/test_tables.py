"""The `tables` recipe, and the bands that it trains on."""

import io
import json
import math
import runpy
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.functional import normalize, to_tensor

import shards
from shards.errors import OptionError
from shards.format import bands
from shards.reader.recipes import build_loader, table_targets
from tests.support.common import ROOT, all_keys, keys, numbered
from tests.support.structures import BOXES, LAYOUT, table, write_lrc

SPANS = ("rows_fg_spans", "rows_bg_spans", "cols_fg_spans", "cols_bg_spans")


@pytest.fixture(scope="module")
def pubtabnet(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pubtabnet")
    shards.convert(real_data / "pubtabnet", folder, block_size="32KiB")
    return shards.Dataset(folder)


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    tables = {
        "check": table(),
        "empty_row": table(boxes=[BOXES[0], None, None, *BOXES[3:]]),
        "unlabelled": {},
        "large": table([[0]], BOXES[:1]),
    }
    shards.convert(write_lrc(folder / "in", tables, {"large": (120, 70)}), folder / "out")
    return shards.Dataset(folder / "out")


def test_the_check_values_and_what_training_leaves_out(odd):
    loader = build_loader("tables", odd, max_pixel_nums=6000)
    (batch,) = loader
    assert loader.left_out == {
        "no labels": 1,
        "a row or column without a band": 1,
        "over max_pixel_nums": 1,
    }
    assert (loader.num_samples, batch["ids"], batch["images_size"]) == (1, ["check"], [(100, 60)])
    assert batch["rows_bg_spans"] == [[[5, 16], [22, 35], [42, 53]]]
    assert batch["rows_fg_spans"] == [[[0, 5], [16, 22], [35, 42], [53, 60]]]
    assert batch["cols_bg_spans"] == [[[8, 41], [55, 93]]]
    assert batch["cols_fg_spans"] == [[[0, 8], [41, 55], [93, 100]]]
    assert batch["cells_spans"] == [
        [[0, 0, 1, 0], [0, 1, 0, 1], [1, 1, 1, 1], [0, 2, 0, 2], [1, 2, 1, 2]]
    ]
    assert batch["cls_labels"].tolist() == [[0, 0, 0, 0, 1]]
    assert (batch["layouts"].tolist(), batch["divide_labels"].tolist()) == ([LAYOUT], [1])
    assert batch["tables"] == [table()]
    assert bands.separated([[5, 22], [20, 35]]) == [[5, 20], [22, 35]]


def test_cell_labels_and_vocab(odd):
    texts = [[], ["<b>", " ", "</b>"], [" "], ["<b>", "x", "</b>"], [" ", " "]]
    labels = table_targets.numbered(table_targets.WORDS)
    assert [labels[table_targets.word_of(text)] for text in texts] == [1, 2, 3, 0, 0]
    words = ["<pad>", "</space>", "</bold>", "</none>", "</line>"]
    for vocab in (words, {word: at for at, word in enumerate(words)}):
        (batch,) = build_loader("tables", odd.take([0]), vocab=vocab)
        assert batch["cls_labels"].tolist() == [[4, 4, 4, 4, 3]]


def test_a_box_comes_from_sublines_then_segmentation_then_bbox():
    cell = {"bbox": [0, 0, 50, 50], "segmentation": [], "sublines": []}
    assert bands.cell_box(cell) == [0, 0, 50, 50]
    cell["segmentation"] = [[[4, 9], [30, 2]], [[8, 40]]]
    assert bands.cell_box(cell) == [4, 2, 30, 40]
    cell["sublines"] = [{"segmentation": [[[5, 6], [9, 8]]]}, {"segmentation": [[[7, 20]]]}]
    assert bands.cell_box(cell) == [5, 6, 9, 20]


@given(st.lists(st.tuples(st.integers(-3, 9), st.integers(0, 20)), min_size=1, max_size=4))
def test_bands_and_gaps_tile_the_image(offsets):
    boxes = [(-1, 15 * y + up, 101, 15 * y + up + tall) for y, (up, tall) in enumerate(offsets)]
    if found := bands.of_table(table([[y] for y in range(len(boxes))], boxes), 100, 60):
        assert found.cols == [[1, 99]]
        spans = found.rows + bands.gaps(found.rows, 60)
        assert len(spans) == 2 * len(boxes) + 1 and all(start < end for start, end in spans)
        assert sorted(y for span in spans for y in range(*span)) == list(range(60))


@pytest.mark.parametrize("mode", ["eval", "infer"])
def test_evaluation_keeps_every_image_and_pads(odd, mode):
    (batch,) = build_loader("tables", odd, mode=mode, batch_size=4, max_pixel_nums=6000)
    assert batch["ids"] == ["check", "empty_row", "unlabelled", "large"]
    assert (batch["images"].shape, batch["images_mask"].shape) == ((4, 3, 70, 120), (4, 1, 70, 120))
    image = to_tensor(Image.open(io.BytesIO(odd["check"]["png"])))
    expected = torch.zeros(3, 70, 120)
    expected[:, :60, :100] = normalize(image, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(batch["images"][0], expected)
    assert torch.equal(batch["images_mask"][0], (expected[:1] != 0).float())
    for name in SPANS:
        assert [each is None for each in batch[name]] == [False, True, True, False]
    assert batch["labels_mask"].tolist() == [[1] * 5, [1] * 5, [0] * 5, [1, 0, 0, 0, 0]]
    assert batch["layouts"][2:].flatten().tolist() == [-1] * 6 + [0] + [-1] * 5
    assert batch["divide_labels"].tolist() == [1, 1, -1, 1]


def test_unlabelled_records_and_plain_images_give_none(odd, tmp_path):
    with shards.Writer(tmp_path / "plain") as writer:
        writer.write({"__key__": "a", "png": odd["check"]["png"]})
    for source in (odd.take([2]), tmp_path / "plain"):
        (batch,) = build_loader("tables", source, mode="infer", batch_size=2)
        assert batch["images"].shape == (1, 3, 60, 100)
        tensors = ("cls_labels", "labels_mask", "layouts", "divide_labels")
        assert [batch[name] for name in tensors] == [None] * 4
        assert [batch[name] for name in (*SPANS, "cells_spans")] == [[None]] * 5


def test_training_leaves_out_a_table_whose_bands_closed_in_repacking(odd, tmp_path):
    shards.convert(odd.take([0, 3]), tmp_path / "small", max_side=12)
    assert keys(build_loader("tables", tmp_path / "small")) == ["large"]


def test_bad_options_and_datasets(odd, tmp_path):
    for name, value in [
        ("bucket_seps", (50, 50)),
        ("bucket_seps", (50, 50, 0)),
        ("vocab", ["</line>"]),
        ("max_pixel_nums", 10),
        ("max_batch_size", 0),
    ]:
        with pytest.raises(OptionError, match=name):
            build_loader("tables", odd, **{name: value})
    with pytest.raises(OptionError, match="no table structures"):
        build_loader("tables", numbered(tmp_path / "text", 3))


@pytest.mark.parametrize("steps", [(50, 50, 50), (300, 200, 100)])
def test_real_tables_on_two_ranks(pubtabnet, steps):
    options = {"bucket_seps": steps, "max_pixel_nums": 250_000, "max_batch_size": 3}
    loaders = [build_loader("tables", pubtabnet, rank=r, world_size=2, **options) for r in (0, 1)]
    first, second = map(list, loaders)
    assert len(first) == len(second) == len(loaders[0])
    assert sorted(keys(first + second)) == all_keys(pubtabnet)
    for batch in first + second:
        assert batch["images_mask"].numel() <= 250_000 and len(batch["ids"]) <= 3
        cells = [np.size(each["layout"]) for each in batch["tables"]]
        assert len(np.unique(np.column_stack([batch["images_size"], cells]) // steps, axis=0)) == 1
    assert steps[0] == 50 or max(len(batch["ids"]) for batch in first + second) > 1


def test_real_bands_hold_their_cells_text(pubtabnet):
    for batch in build_loader("tables", pubtabnet, mode="eval", batch_size=1):
        (rows,), (cols,) = batch["rows_bg_spans"], batch["cols_bg_spans"]
        for span, cell in zip(batch["cells_spans"][0], batch["tables"][0]["cells"], strict=True):
            if "bbox" in cell and span[:2] == span[2:]:
                x, y = np.reshape(cell["bbox"], (2, 2)).mean(0)
                assert cols[span[0]][0] <= x < cols[span[0]][1]
                assert rows[span[1]][0] <= y < rows[span[1]][1]


@pytest.mark.parametrize(("rank", "workers"), [(0, 0), (1, 1)])
def test_exact_resume(pubtabnet, rank, workers):
    def loader():
        return build_loader("tables", pubtabnet, rank=rank, world_size=2, num_workers=workers)

    whole, resumed = loader(), loader()
    batches = iter(whole)
    next(batches), next(batches)
    resumed.load_state_dict(json.loads(json.dumps(whole.state_dict())))
    rest = list(batches)
    assert rest
    for one, other in zip(rest, resumed, strict=True):
        assert one["ids"] == other["ids"] and torch.equal(one["images"], other["images"])


def test_evaluation_counts_each_image_once(pubtabnet):
    view = pubtabnet.take(range(13))
    options = {"mode": "eval", "global_batch_size": 4, "world_size": 2}
    first, second = (list(build_loader("tables", view, rank=rank, **options)) for rank in (0, 1))
    assert len(first) == len(second)
    assert sorted(keys(first + second)) == all_keys(view)


def test_the_example_trains(real_data, tmp_path, monkeypatch, capsys):
    shards.convert(real_data / "pubtabnet", tmp_path / "out")
    monkeypatch.setattr(sys, "argv", ["tables.py", str(tmp_path / "out"), "--steps", "3"])
    runpy.run_path(str(ROOT / "examples/tables.py"), run_name="__main__")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 3 and all(map(math.isfinite, losses))
