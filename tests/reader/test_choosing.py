"""Splits, weights for samples and sources, and decoding by row."""

import json
import math
import pickle
import random
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow.compute as pc
import pytest
import torch

import shards
from shards import Loader, ShardsError, Stream
from tests.support.common import all_keys, image_bytes, keys, numbered, take_steps


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("choosing"), 200)


def labelled(data, **columns):
    return data.join({"key": data.index("key")["key"], **columns})


def test_a_split_depends_on_keys_and_the_seed_alone(data):
    data = labelled(
        data, kind=[str(n % 7) if n % 9 else None for n in range(200)], who=np.arange(200) // 3
    )
    shuffled = data.take(np.random.default_rng(0).permutation(200))
    for options in [
        {},
        {"stratify": "kind"},
        {"group": "who"},
        {"stratify": "cls", "group": "who"},
    ]:
        parts = [all_keys(part) for part in data.split([0.7, 0.2, 0.1], **options)]
        assert sorted(key for part in parts for key in part) == all_keys(data)
        assert parts == [all_keys(part) for part in shuffled.split([7, 2, 1], **options)]
        assert parts != [all_keys(part) for part in data.split([7, 2, 1], seed=1, **options)]
        slack = 12 if "group" in options else 0
        assert all(abs(len(p) - n) <= slack for p, n in zip(parts, [140, 40, 20], strict=True))


def test_a_split_stays_what_it_was(data):
    assert all_keys(data.split([0.98, 0.02], seed=3)[1]) == ["00054", "00115", "00126", "00129"]
    grown = set(all_keys(data.split([9, 1])[1]))
    assert len(set(all_keys(data.take(range(190)).split([9, 1])[1])) - grown) <= 2


def test_each_class_is_divided_in_the_shares_and_groups_stay_together(data):
    sizes = [120, 61, 9, 7, 2, 1]
    data = labelled(data, kind=np.repeat(range(6), sizes), who=[n % 23 or None for n in range(200)])
    for fold in data.split([1] * 5, stratify="kind"):
        counts = Counter(fold.index("kind")["kind"].to_pylist())
        assert len(fold) == 40 and all(
            abs(counts[k] - size / 5) < 1 for k, size in enumerate(sizes)
        )
    groups = [
        set(fold.index("who")["who"].to_pylist()) for fold in data.split([1] * 4, group="who")
    ]
    assert sum(len(each - {None}) for each in groups) == 22 and sum(None in g for g in groups) > 1
    first, second = data.take([*range(20), *range(20)]).split([1, 1])
    assert not set(all_keys(first)) & set(all_keys(second))
    assert [len(part) for part in data.take([]).split([1, 1], stratify="kind")] == [0, 0]
    assert [len(part) for part in data.split([1, 0])] == [200, 0]


def test_class_weights_are_one_over_a_power_of_the_size(data):
    few = labelled(data.take(range(5)), kind=list("aaaab"), gaps=[1, None, 1, 1, 1])
    assert few.class_weights("kind").tolist() == [0.25] * 4 + [1]
    assert few.class_weights("kind", power=0.5).tolist() == [0.5] * 4 + [1]
    with pytest.raises(ShardsError, match="1 samples have no 'gaps', such as '00001'"):
        few.class_weights("gaps")


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda d: d.split(0.9), "a share for each part"),
        (lambda d: d.split([1, -1]), "a share for each part"),
        (lambda d: d.split([1, 1], stratify="label"), "no column 'label'"),
        (lambda d: labelled(d, tags=[[1]] * 200).split([1, 1], group="tags"), "one plain value"),
        (lambda d: d.class_weights("cls", power="1"), "power"),
        (lambda d: Stream(d, weights=[1, 2]), "200 numbers"),
        (lambda d: Stream(d, weights="key"), "column of numbers"),
        (lambda d: Stream(d, weights=[0] * 200), "Every weight is 0"),
        (lambda d: Stream(d, weights=[1] * 199 + [-1]), "negative.*'00199'"),
        (lambda d: Stream(labelled(d, w=[None] + [1] * 199), weights="w"), "missing.*'00000'"),
        (lambda d: Stream(shards.mix([d, d]), weights="n"), "shards.concat"),
        (lambda d: Loader(Stream(d)).set_weights([1]), "shards.mix"),
        (lambda d: Loader(Stream(shards.mix([d, d]))).set_weights([1]), "2 weights"),
        (
            lambda d: Loader(Stream(shards.mix([d, d.take([])], [1, 0]))).set_weights([1, 1]),
            "no samples",
        ),
    ],
)
def test_wrong_choices_are_refused(call, said, data):
    with pytest.raises(ShardsError, match=said):
        call(data)


@pytest.mark.parametrize("seed", range(24))
def test_weighted_epochs_round_each_count_through_any_changes_of_layout(seed, data):
    chance = random.Random(seed)
    view = data.take(chance.sample(range(200), chance.choice([1, 7, 200])))
    weights = [chance.choice([0, 0.1, 1, 1, 3, 40]) + (not n) for n in range(len(view))]
    names = view.index("key")["key"].to_pylist()
    expected = {key: w * len(view) / sum(weights) for key, w in zip(names, weights, strict=True)}
    fixed = {"weights": weights, "shuffle": seed % 4 > 0, "seed": seed, "fields": ["txt"]}
    state = None
    for epoch in range(3):
        counts = Counter()
        for share in [chance.random() for _ in range(chance.randint(0, 2))] + [1]:
            options = {
                "window": chance.choice([1, 30_000, 10**8]),
                "batch_size": chance.randint(1, 9),
            }
            if seed % 3 == 1:
                options |= {"buckets": shards.AspectBuckets(area=4096, step=16)}
            elif seed % 3 == 2:
                budget = options.pop("batch_size") * 120
                options |= {"buckets": shards.Buckets(by="width", budget=budget)}

            def stream_of(options=options, **place):
                return Stream(view, **fixed, **options, **place)

            batches, state = take_steps(stream_of, chance.randint(1, 4), state, epoch, share)
            assert all(b["txt"] == [b"text %d" % int(k) for k in b["__key__"]] for b in batches)
            counts.update(keys(batches))
        assert counts.total() == len(view)
        assert all(math.floor(e) <= counts[key] <= math.ceil(e) for key, e in expected.items())


def test_over_many_epochs_each_sample_comes_as_often_as_expected(data):
    view = data.take(range(40))
    loader = Loader(Stream(view, batch_size=40, shuffle=True, weights="n", fields=[]))
    epochs = [tuple(sorted(keys(loader))) for _ in range(300)]
    counts = Counter(key for epoch in epochs for key in epoch)
    assert all(abs(counts[f"{n:05d}"] / 300 - n * 40 / 780) < 0.12 for n in range(40))
    assert len(set(epochs)) > 290
    assert sorted(keys(Stream(data, batch_size=9, weights=torch.full([200], 0.1)))) == all_keys(
        data
    )


def with_draw(sample):
    return sample | {"draw": random.random()}


def test_copies_are_augmented_differently_spread_over_ranks_and_resumed_exactly(data):
    weights = [100 if n == 7 else 1 for n in range(200)]

    def loader(rank, workers=2, **changed):
        options = {"weights": weights, "rank": rank, "world_size": 2, "window": 20_000} | changed
        return Loader(Stream(data, batch_size=5, shuffle=True, **options).map(with_draw), workers)

    def draws(batches):
        return [
            pair for b in batches for pair in zip(b["__key__"], b["draw"].tolist(), strict=True)
        ]

    whole = [draws(loader(rank)) for rank in range(2)]
    assert len(set(whole[0] + whole[1])) == 200
    assert all(sum(key == "00007" for key, _ in own) > 10 for own in whole)
    first, second = loader(0), loader(0)
    begun = draws(islice(first, 7))
    second.load_state_dict(first.state_dict())
    assert begun + draws(second) == whole[0]
    for other in (None, weights[::-1]):
        with pytest.raises(ShardsError, match="other weights"):
            loader(0, weights=other).load_state_dict(first.state_dict())


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_set_weights_does_what_a_resume_would_and_is_kept_by_states(options, data):
    sources = [data.filter(pc.field("n") < 100), data.filter(pc.field("n") >= 100)]

    def loader(weights, state=None):
        made = Loader(Stream(shards.mix(sources, weights), batch_size=10, shuffle=True), **options)
        if state:
            made.load_state_dict(json.loads(json.dumps(state)))
        return made

    live = loader([1, 1])
    batches = iter(live)
    list(islice(batches, 4))
    before = live.state_dict()
    live.set_weights([1, 7])
    after = live.state_dict()
    rest = [keys(batches), keys(live)]
    assert sum(key >= "00100" for key in rest[0]) == 140 and len(rest[0]) == 160
    for resumed in (loader([1, 7], before), loader([1, 1], after), loader([1, 7], after)):
        assert [keys(resumed), keys(resumed)] == rest
    assert max(keys(loader([1, 0], after))) < "00100"


def test_decode_gives_a_map_style_dataset_with_the_index_columns(tmp_path):
    with shards.Writer(tmp_path, metadata={"masks": ["mask.png"]}) as writer:
        for n in range(6):
            sample = {"__key__": f"k{n}", "png": image_bytes(seed=n), "json": [n]}
            writer.write(sample | {"mask.png": np.full((6, 8), n, np.uint8)}, {"score": n / 2})
    photos = shards.Dataset(tmp_path).take([5, 3, 1, 0])
    decoded = pickle.loads(pickle.dumps(photos.decode("pil")))
    assert len(decoded) == 4 and decoded[1]["image"].size == (8, 6)
    assert (decoded["k3"]["json"], decoded[-1]["score"], decoded[0]["width"]) == ([3], 0, 8)
    assert [sample["__key__"] for sample in decoded[::-2]] == ["k0", "k3"]
    with pytest.raises(IndexError):
        decoded[4]
    cropped = photos.decode(shards.RandomResizedCrop(4))
    (batch,) = torch.utils.data.DataLoader(cropped, 3, sampler=[2, 2, 0], num_workers=1)
    assert batch["image"].shape == (3, 3, 4, 4) and batch["mask.png"][:, 0, 0].tolist() == [1, 1, 5]
    assert batch["score"].tolist() == [0.5, 0.5, 2.5]
