"""Default boxes, anchors and their targets: known values, and all-pairs IoU in torchvision."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.ops import box_convert, box_iou

import shards
from benchmarks import plain_targets
from benchmarks.targets import ANCHORS, SAMPLING, measure, real_boxes
from shards.reader.recipes import anchors, default_boxes
from shards.reader.recipes.maskrcnn import fitted
from tests.support.recipes import real_coco, scenes, thing

DEFAULTS, SSD_GRID = default_boxes.default_boxes()
SMALL = replace(ANCHORS, size=(128, 128))


def close(values):
    return pytest.approx(np.array(values), abs=1e-6)


def awkward_boxes(rng, grid, extent):
    """Boxes of all sizes, and ones that tie: on round numbers, on anchors, and repeated."""
    count = rng.integers(1, 12)
    low = rng.uniform(-0.05, 0.95, (count, 2))
    sides = np.exp(rng.uniform(np.log(rng.choice([1e-5, 0.05])), 0, (count, 2)))
    boxes = np.hstack([low, low + sides]) * np.tile(extent, 2)
    step = max(extent) / 32
    boxes = np.where(rng.random((count, 1)) < 0.3, (boxes / step).round() * step, boxes)
    on_anchors = grid.corners[rng.integers(len(grid.corners), size=rng.integers(3))].copy()
    on_anchors[::2, 2] = (on_anchors[::2, 0] + on_anchors[::2, 2]) / 2  # An IoU of one half.
    return rng.permutation(np.vstack([boxes, on_anchors, boxes[:1]])).astype(np.float32)


def assert_ssd_is_plain(boxes, labels):
    defaults = torch.tensor(DEFAULTS)
    corners = box_convert(defaults, "cxcywh", "xyxy")
    plain = plain_targets.ssd_targets(torch.tensor(boxes), torch.tensor(labels), defaults, corners)
    for ours, theirs in zip(default_boxes.targets(boxes, labels), plain, strict=True):
        assert np.array_equal(ours, theirs.numpy())


def assert_maskrcnn_is_plain(grid, boxes, sampling):
    scores, deltas = anchors.targets(grid, boxes, sampling, np.random.default_rng(1))
    plain = plain_targets.maskrcnn_targets(
        torch.tensor(boxes), torch.tensor(grid.corners), np.random.default_rng(1), **vars(sampling)
    )
    assert np.array_equal(scores, plain[0].numpy())
    assert np.allclose(deltas, plain[1].numpy(), rtol=1e-5, atol=1e-4)


def test_default_boxes():
    assert DEFAULTS.shape == (8732, 4)
    starts = [0, 5776, 7942, 8542, 8692, 8728]
    centres, sides = np.array([[4, 8, 16, 32, 50, 150], [21, 45, 99, 153, 207, 261]]) / 300
    assert DEFAULTS[starts] == close(np.transpose([centres, centres, sides, sides]))
    assert DEFAULTS[0] == close([0.013333, 0.013333, 0.07, 0.07])
    assert DEFAULTS[[1, 38], :2] == close([[0.04, 0.013333], [0.013333, 0.04]])
    assert DEFAULTS[1444, 2:] == close([0.102470, 0.102470])
    assert DEFAULTS[8731] == close([0.5, 0.5, 0.615183, 1])


def test_ssd_matching():
    box = np.array([[0.1, 0.2, 0.6, 0.9]], np.float32)
    pairs = SSD_GRID.pairs(box, 0.5)
    assert (pairs.anchor[-1], pairs.iou[-1]) == (8578, close(0.731828))
    boxes, labels = default_boxes.targets(box, np.array([9]))
    assert np.bincount(labels)[[0, 9]].tolist() == [8726, 6]
    assert boxes[labels == 9] == close([[0.35, 0.55, 0.5, 0.7]] * 6)
    assert np.array_equal(boxes[labels == 0], DEFAULTS[labels == 0])


def test_anchors():
    assert (len(ANCHORS.grid.corners), len(SMALL.grid.corners)) == (279_279, 4092)
    first = [(-14, -14, 18, 18), (-9.2, -20.4, 13.2, 24.4), (-20.4, -9.2, 24.4, 13.2)]
    assert ANCHORS.grid.corners[:3] == close(first)
    layout = replace(ANCHORS, size=(32, 48), levels=range(3, 5), num_scales=2, anchor_scale=3)
    expected = [
        [(place + 0.5) * s + sign * 3 * s * 2 ** (k / 2) * factor / 2 for sign in (-1, 1)]
        for s in (8, 16)
        for row, column, k in np.ndindex(32 // s, 48 // s, 2)
        for x, y in layout.aspect_ratios
        for place, factor in ((row, y), (column, x))
    ]
    assert np.allclose(layout.grid.corners, np.reshape(expected, (-1, 4))[:, [0, 2, 1, 3]])


def test_resized_sizes():
    assert fitted((480, 640), (832, 1344)) == ((832, 1109), close(1 / 0.576923))
    assert fitted((401, 500), (832, 1344))[0][0] == 832
    assert fitted((1, 5000), (832, 1344))[0] == (1, 1344)


def test_maskrcnn_matching():
    box = np.array([[21, 30, 90, 101]], np.float32)
    positives, _, taken = anchors.match(SMALL.grid, box, SAMPLING)
    assert (len(positives), len(taken) - len(positives)) == (4, 162)
    pairs = SMALL.grid.pairs(box, 0.3)
    assert (pairs.anchor[-1], pairs.iou[-1]) == (3384, close(0.812412))
    scores, deltas = anchors.targets(SMALL.grid, box, SAMPLING, np.random.default_rng(0))
    assert deltas[3384] == close([0.054688, -0.039062, 0.075223, 0.103797])
    assert [(scores == score).sum() for score in (1, 0, -1)] == [4, 252, 4092 - 256]


def test_pairs_have_torchvisions_iou_to_the_bit():
    rng = np.random.default_rng(0)
    for threshold in np.linspace(0, 1, 41).tolist():
        boxes = awkward_boxes(rng, SMALL.grid, SMALL.size)
        every = box_iou(torch.tensor(boxes), torch.tensor(SMALL.grid.corners)).numpy()
        box, anchor, iou = SMALL.grid.pairs(boxes, threshold)
        assert np.array_equal(iou, every[box, anchor])
        wanted = (every > 0) & (every >= np.minimum(threshold, every.max(1, keepdims=True)))
        assert wanted[box, anchor].sum() == wanted.sum()


def test_ssd_targets_equal_the_plain_ones():
    rng = np.random.default_rng(0)
    for _ in range(400):
        boxes = awkward_boxes(rng, SSD_GRID, (1, 1)).clip(0, 1)
        boxes = boxes[(boxes[:, 2:] > boxes[:, :2]).all(axis=1)]
        if len(boxes):
            assert_ssd_is_plain(boxes, np.arange(1, len(boxes) + 1))


def test_maskrcnn_targets_equal_the_plain_ones():
    rng = np.random.default_rng(0)
    for _ in range(30):
        layout = anchors.Anchors(
            size=tuple((32 * rng.integers(1, 6, 2)).tolist()),
            levels=range(rng.integers(2, 5), rng.integers(5, 7)),
            num_scales=int(rng.integers(1, 4)),
            anchor_scale=float(rng.choice([0.5, 4, 8])),
            aspect_ratios=ANCHORS.aspect_ratios[rng.integers(3) :],
        )
        for negative, positive in [(0.3, 0.7)] * 6 + [(0, 0.5), (0.5, 0.5), (0.1, 0.2), (0.9, 1)]:
            sampling = anchors.Sampling(
                positive_overlap=positive,
                negative_overlap=negative,
                count=int(rng.choice([8, 256, 10**6])),
                most_positives=int(rng.choice([0, 4, 8])),
            )
            boxes = awkward_boxes(rng, layout.grid, layout.size)
            assert_maskrcnn_is_plain(layout.grid, boxes, sampling)
    for boxes in ([], [[500, 500, 600, 600]], [[9, 9, 9, 9], [5, 5, 5, 50]]):
        assert_maskrcnn_is_plain(SMALL.grid, np.array(boxes, np.float32).reshape(-1, 4), SAMPLING)


def test_targets_of_real_boxes_equal_the_plain_ones(real_data, tmp_path_factory):
    for_ssd, for_maskrcnn = real_boxes(shards.Dataset(real_coco(real_data, tmp_path_factory)))
    assert len(for_ssd) == 48
    for boxes, labels in for_ssd:
        assert_ssd_is_plain(boxes, labels)
    for (boxes,) in for_maskrcnn[::4]:
        assert_maskrcnn_is_plain(ANCHORS.grid, boxes, SAMPLING)


def test_the_benchmark_runs(tmp_path):
    rates = measure(scenes(tmp_path, {1: [thing(5, 5, 30, 20)], 2: []}), seconds=0.01)
    assert {name: list(each) for name, each in rates.items()} == {
        "ssd": ["shardstream", "torchvision"],
        "maskrcnn": ["shardstream", "torchvision"],
    }
