"""What all recipes share: options, config files, users' recipes, ranks and the examples."""

import json
import math
import pickle
import re
import runpy
import sys

import pytest
import torch
from mlperf_logging.compliance_checker.mlp_parser import parse_file

import shards
from shards import native
from shards.reader.recipes import build_loader, building, loader_from_config, register
from tests.support.common import ROOT, all_keys, keys, torchrun
from tests.support.recipes import (
    assert_same_batches,
    labelled,
    real_coco,
    real_photos,
    scenes,
    thing,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

SMALL = {
    "classification": {"image_size": 16},
    "generative": {},
    "ssd": {"image_size": 16},
    "maskrcnn": {"image_size": [64, 64], "max_instances": 4, "gt_mask_size": 8},
}


@pytest.fixture
def ten(tmp_path):
    return labelled(tmp_path / "train", {f"t{n}": n % 2 for n in range(10)})


@pytest.fixture(scope="module")
def real(real_data, tmp_path_factory):
    """Each recipe's real files, an odd number of them."""
    photos = real_photos(real_data, tmp_path_factory.mktemp("photos") / "data")
    coco = tmp_path_factory.mktemp("coco") / "data"
    whole = shards.Dataset(real_coco(real_data, tmp_path_factory))
    with shards.Writer(coco, metadata=whole.metadata) as writer:
        counts = whole.index("num_objects")["num_objects"].to_numpy()
        for row in sorted(counts.argsort(kind="stable")[::2]):
            writer.write(whole[row], columns={"num_objects": int(counts[row])})
    return {"classification": photos, "generative": photos, "ssd": coco, "maskrcnn": coco}


def test_each_recipe_on_two_ranks(real, tmp_path):
    cases = {recipe: [str(real[recipe]), options] for recipe, options in SMALL.items()}
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    done = torchrun(2, "recipes_on_ranks", tmp_path)
    assert done.returncode == 0, done.stderr
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    for recipe, source in real.items():
        first, second = (rank[recipe] for rank in ranks)
        everything = all_keys(shards.Dataset(source))
        assert (first["steps"], first["states"]) == (second["steps"], second["states"])
        assert first["steps"][0] == first["steps"][1] == math.ceil(first["num_samples"] / 8)
        trained = first["train"] + second["train"]
        assert len(set(trained)) == len(trained) == first["num_samples"]
        assert len(trained) == len(everything) - (recipe == "ssd")  # One image has no object.
        assert sorted(first["eval"] + second["eval"]) == everything
        assert first["pads"] + second["pads"] == 1
    assert done.stdout.count(":::MLLOG") == len(real)  # From rank 0 alone.


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("recipe", SMALL)
def test_a_pickled_stream_gives_the_same_batches(recipe, mode, real):
    source = shards.Dataset(real[recipe]).take(range(1, 4))
    loader = build_loader(recipe, source, mode=mode, batch_size=2, **SMALL[recipe])
    copy = shards.Loader(pickle.loads(pickle.dumps(loader.dataset)))
    assert_same_batches(list(copy), list(loader))


def test_a_spawned_worker_gives_the_same_batches(tmp_path):
    source = scenes(tmp_path, {n: [thing(5, 5, 30, 20)] for n in range(3)})
    options = {"batch_size": 2, **SMALL["maskrcnn"]}
    spawning = {"num_workers": 1, "multiprocessing_context": "spawn"}
    spawned = build_loader("maskrcnn", source, **options, **spawning)
    assert_same_batches(list(spawned), list(build_loader("maskrcnn", source, **options)))


@pytest.mark.parametrize("recipe", SMALL)
def test_only_training_varies_with_epoch_and_seed(recipe, real):
    source = shards.Dataset(real[recipe]).take(range(1, 6))
    options = {"batch_size": 5, **SMALL[recipe]}
    loader = build_loader(recipe, source, mode="train", **options)
    other = build_loader(recipe, source, mode="train", seed=1, **options)
    assert len({tuple(keys(each)) for each in (loader, loader, other)}) == 3
    evaluated = list(build_loader(recipe, source, mode="eval", **options))
    assert keys(evaluated) == source.index("key")["key"].to_pylist()
    inferred = build_loader(recipe, source, mode="infer", seed=1, **options)
    assert_same_batches([*inferred, *inferred], evaluated * 2)


def test_a_source_may_be_a_list(ten, tmp_path):
    more = shards.Dataset(labelled(tmp_path / "more", {"extra": 1}))
    loader = build_loader("generative", [str(ten), more], mode="eval", batch_size=4)
    assert keys(loader) == [*(f"t{n}" for n in range(10)), "extra"]
    assert loader.num_samples == 11


def test_drop_last_shortens_training_alone(ten):
    options = {"batch_size": 2, "drop_last": True, "rank": 1, "world_size": 2}
    for mode, samples in (("train", 8), ("eval", 10)):
        loader = build_loader("generative", ten, mode=mode, **options)
        assert (loader.num_samples, len(keys(loader))) == (samples, samples // 2)


def test_fake_input_reads_one_batch(ten):
    loader = build_loader("generative", ten, mode="eval", batch_size=3, fake_input=True)
    batches = [batch.pop("__key__") for batch in loader]
    (ten / "shard-000000.tar.zst").unlink()
    batches += [batch.pop("__key__") for batch in loader]
    assert batches == [["t0", "t1", "t2"]] * 8
    assert (len(loader), loader.epoch) == (4, 2)


@pytest.mark.parametrize(("mode", "key"), [("train", "train_samples"), ("eval", "eval_samples")])
def test_mlperf_parses_the_event(mode, key, ten, tmp_path, capsys):
    for rank, asked in ((0, True), (1, True), (0, False)):
        options = {"rank": rank, "world_size": 2, "log_events": asked}
        build_loader("generative", ten, mode=mode, batch_size=2, **options)
    (tmp_path / "log").write_text(text := capsys.readouterr().out)
    [line], errors = parse_file(tmp_path / "log", ruleset="5.0.0")
    assert (line.key, line.value["value"], errors) == (key, 10, [])
    event = json.loads(text.removeprefix(":::MLLOG "))
    assert list(event) == ["namespace", "time_ms", "event_type", "key", "value", "metadata"]
    assert (event["event_type"], list(event["metadata"])) == ("POINT_IN_TIME", ["file", "lineno"])


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("sdd", {}, "classification, generative, ssd, maskrcnn, tables"),
        ("ssd", {"mode": "test"}, "train, eval, infer"),
        ("generative", {"size": 3}, "no option 'size'.*image_size, channels.*global_batch_size"),
        ("generative", {"batch_size": None}, "Give batch_size"),
        ("generative", {"global_batch_size": 4}, "not both"),
        (
            "generative",
            {"batch_size": None, "global_batch_size": 4, "rank": 0, "world_size": 3},
            "does not divide among 3 ranks",
        ),
        ("generative", {"rank": 0}, "both rank and world_size"),
        ("generative", {"batch_multiplier": 0}, "batch_multiplier"),
        ("generative", {"fake_input": "false"}, "fake_input must be one of True, False"),
        ("generative", {"channels": 2}, "channels must be one of 1, 3"),
        ("classification", {"dtype": "int8"}, "float32, float16, bfloat16"),
        ("classification", {"classes_fraction": 1.5}, "from 0 to 1"),
        ("classification", {"classes_fraction": 0.1}, "keeps no class"),
        ("classification", {"data_per_class_fraction": 0.1}, "No sample"),
        ("classification", {"crop_area": 0.5}, "crop_area"),
        ("classification", {"resize": 100}, "resize .* at least 224"),
        ("ssd", {}, "has no annotations"),
        ("maskrcnn", {}, "has no annotations"),
        ("maskrcnn", {"image_size": (1, 2, 3)}, "image_size"),
        ("maskrcnn", {"max_level": 1}, "max_level"),
        ("maskrcnn", {"max_level": 10**12}, "max_level"),
        ("maskrcnn", {"aspect_ratios": [0.5, 1, 2]}, "x factor, y factor"),
        ("maskrcnn", {"rpn_negative_overlap": 0.8}, "rpn_negative_overlap"),
    ],
)
def test_a_wrong_option_is_named(recipe, options, message, ten):
    with pytest.raises(shards.ShardsError, match=message):
        build_loader(recipe, ten, **{"batch_size": 2, **options})


def test_ranks_that_appear_later_do_not_double_the_global_batch(ten, monkeypatch):
    loader = build_loader("generative", ten, global_batch_size=4)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(shards.ShardsError, match="Start the process group before"):
        iter(loader)


def test_the_vision_extra_is_needed_only_where_it_is_used(tmp_path, monkeypatch):
    source = scenes(tmp_path, {1: [thing(5, 5, 30, 20)]})
    for module in ("torchvision", "torchvision.transforms.v2", "pycocotools.mask"):
        monkeypatch.setitem(sys.modules, module, None)
    for recipe, options in SMALL.items():
        mode = "train" if recipe == "generative" else "eval"
        assert keys(build_loader(recipe, source, mode=mode, batch_size=1, **options)) == ["key 1"]
    advice = r"pip install 'shardstream\[vision\]'"
    with pytest.raises(shards.ShardsError, match=advice):
        build_loader("maskrcnn", source, batch_size=1)
    if native.core:
        assert keys(build_loader("ssd", source, batch_size=1)) == ["key 1"]
    monkeypatch.setattr(native, "core", None)  # Its jitter is then torchvision's.
    monkeypatch.setitem(sys.modules, "torchvision.transforms.v2.functional", None)
    with pytest.raises(shards.ShardsError, match=advice):
        list(build_loader("ssd", source, batch_size=1, num_workers=0))


def test_a_users_recipe_gets_the_shared_options(ten, monkeypatch):
    monkeypatch.setattr(building, "_registered", {})

    @register("odd")
    def odd(job, *, factor):
        job.keep(job.dataset.index("cls")["cls"].to_numpy() == 1, "even")
        job.attributes["factor"] = factor
        return job.stream(fields=["cls"]).decode().map_dict(cls=lambda cls: cls * factor)

    loader = build_loader("odd", ten, global_batch_size=4, rank=0, world_size=2, factor=3)
    assert [batch["cls"].unique().tolist() for batch in loader] == [[3], [3]]
    assert (loader.num_samples, loader.left_out, loader.factor) == (5, {"even": 5}, 3)
    register("alone")(lambda job: shards.Stream(job.dataset))
    for fail, message in [
        (lambda: build_loader("odd", ten, batch_size=1), "needs the option 'factor'"),
        (lambda: build_loader("od", ten), "tables, odd"),
        (lambda: build_loader("alone", ten), r"must return job.stream\(\)"),
        (lambda: register("ssd"), "built-in"),
        (lambda: register(odd), "takes the name"),
        (lambda: register("mine")(lambda job, seed=0: None), "Every recipe has the option 'seed'"),
    ]:
        with pytest.raises(shards.ShardsError, match=message):
            fail()


CONFIG = """
recipe = "generative"
train = "train"
val = ["val"]

[options]
image_size = 4
global_batch_size = 5

[options.eval]
batch_size = 1
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_config_file_gives_each_mode_its_source_and_options(encoding, ten, tmp_path):
    labelled(tmp_path / "val", {"v0": 0, "v1": 1})
    (path := tmp_path / "train.toml").write_text(CONFIG, encoding, newline="\r\n")

    def shapes(**options):
        return [tuple(batch["image"].shape) for batch in loader_from_config(path, **options)]

    assert shapes(mode="train") == [(5, 3, 4, 4)] * 2
    assert shapes(mode="eval") == [(1, 3, 4, 4)] * 2
    assert shapes(mode="infer") == shapes(mode="eval", global_batch_size=2) == [(2, 3, 4, 4)]
    (ten / "manifest.json").unlink()
    assert shapes(mode="infer", channels=1) == [(2, 1, 4, 4)]


def test_a_config_evaluates_with_the_class_numbers_of_its_training(tmp_path):
    labelled(tmp_path / "train", {"a": 1}, {"classes": ["cat", "dog"]})
    labelled(tmp_path / "val", {"b": 0}, {"classes": ["dog"]})
    (tmp_path / "train.toml").write_text(CONFIG)
    loader = loader_from_config(tmp_path / "train.toml", mode="eval")
    assert next(iter(loader))["label"].tolist() == [1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot be read"),
        ("recipe: ssd", "not TOML.*line 1"),
        ("a = " + "[" * 5000, "not TOML"),
        ("batch_size = 2" + CONFIG, r"no key 'batch_size'.*\[options\]"),
        (CONFIG.replace('train = "train"', ""), "set train to a path"),
        (CONFIG.replace('recipe = "generative"', ""), "recipe must be one of"),
        (CONFIG.replace("image_size", "imagesize"), "no option 'imagesize'"),
        (CONFIG.replace("image_size", "mode"), "mode cannot be among the options"),
        (CONFIG.replace("image_size", "infer"), "must be a table"),
    ],
    ids=range(9),
)
def test_a_wrong_config_is_named(text, message, ten, tmp_path):
    if text is not None:
        (tmp_path / "train.toml").write_text(text)
    with pytest.raises(shards.ShardsError, match=rf"train\.toml.*{message}"):
        loader_from_config(tmp_path / "train.toml")


@pytest.mark.parametrize("recipe", SMALL)
def test_the_example_trains(recipe, real, monkeypatch, capsys):
    source = str(real[recipe])
    arguments = [source, source] if recipe == "classification" else [source, "--steps=2"]
    monkeypatch.setattr(sys, "argv", ["example", *arguments])
    with torch.random.fork_rng():
        runpy.run_path(str(ROOT / "examples" / f"{recipe}.py"), run_name="__main__")
    losses = re.findall(r"loss (\S+?),?\s", capsys.readouterr().out)
    assert len(losses) == 2 and all(0 < float(loss) < 100 for loss in losses)
