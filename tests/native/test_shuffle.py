"""The core finds a shuffled pass's samples as the Python path does, and declines wrong tables."""

import numpy as np
import pytest

from shards import native
from shards.reader.order import passes
from shards.reader.order.lanes import Lanes
from shards.reader.order.passes import Pass
from tests.native import paths
from tests.support.plans import catalog


@pytest.mark.parametrize("most_runs", [1 << 20, 7])
def test_both_paths_give_the_same_order(most_runs, monkeypatch):
    monkeypatch.setattr(passes, "_MOST_SHUFFLED_RUNS", most_runs)
    sizes = [*np.random.default_rng(0).integers(1, 70, 60), 1, 2, 4096, 70_001]
    shuffled, indices = Pass(catalog([5], sizes), 1, 3, 2**40, 24), np.arange(sum(sizes))
    ours = shuffled[indices]
    monkeypatch.setattr(native, "core", None)
    assert (shuffled[indices] == ours).all() and len(set(ours.tolist())) == len(ours)


def test_indices_outside_the_pass_and_tables_that_disagree_are_declined():
    def accepts(indices=(0, 4), edges=(0, 2, 5), firsts=(1, 0), starts=(0, 3, 5), kind=np.int64):
        arrays = [np.array(each, kind) for each in (indices, edges, firsts, starts)]
        return native.core.shuffled_rows(*arrays, 1, np.empty(2, kind))

    assert accepts()
    for wrong in [
        {"indices": (0, 5)},
        {"indices": (-1, 0)},
        {"indices": (0,)},
        {"edges": (0, 5)},
        {"edges": (0, 5, 9)},
        {"firsts": (2, 0)},
        {"firsts": (-1, 0)},
        {"starts": (0, 3, 1)},
        {"starts": (0,)},
        {"kind": np.int32},
    ]:
        assert not accepts(**wrong), wrong


@pytest.mark.parametrize("lanes", [1, 4, 64, 2048])
def test_both_paths_look_up_lanes_and_group_their_samples_alike(lanes):
    own = catalog([5], [*np.random.default_rng(0).integers(1, 700, 20), 1, 4096])

    def groups():
        passes = [Lanes(Pass(own, 1, number, 7, number), lanes) for number in (0, 3)]
        turns = range(37, len(passes[0]) - 5)
        ids = np.concatenate([each.consecutive(turns) for each in passes])
        assert (ids[: len(turns)] == passes[0][np.array(turns)]).all()
        return [each.tolist() for each in (ids, *own.grouped(ids))]

    ours, python = paths.on_both_paths(groups)
    assert ours == python


def test_ids_and_tables_that_cannot_be_grouped_are_declined():
    def count(ids=(0, 4, 6), starts=(0, 3, 5), room=3):
        arrays = [np.array(each, np.int64) for each in (ids, starts)]
        outputs = *np.empty((2, 3), np.int64), np.empty((room, 5), np.int64)
        return native.core.group_by_block(*arrays, *outputs)

    assert count() == 3
    for wrong in [
        {"ids": (0, -1, 2)},
        {"ids": (0, 1)},
        {"starts": (0,)},
        {"starts": (0, 0)},
        {"starts": (1, 5)},
        {"starts": (0, -3, 5)},
        {"room": 2},
    ]:
        assert count(**wrong) is None, wrong
