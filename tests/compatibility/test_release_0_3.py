"""What release 0.3.0 was the first to store. The files in stored/0.3.0 are never made again.

Beside each state, states.json has the steps that followed it on one rank, to its epoch's end.
"""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
import xxhash

import shards
from shards import Buckets, Dataset, Loader, Pack, Stream, mix
from tests.support import stored_streams
from tests.support.edits import damage
from tests.support.recordings import noise
from tests.support.stored_streams import STORED

PATCHED, LONG = STORED / "0.3.0/patched", STORED / "0.3.0/long"
SAVED = json.loads((STORED / "0.3.0/states.json").read_text())
NUMBERS = [n for n in range(26) if n not in (4, 23)]


def stream(name, **options):
    """The streams of those states. Change none of them."""
    data, tokens = Dataset(STORED / "0.2.0/numbered"), Dataset(STORED / "tokens")
    parts = [data.take(range(50)), data.take(range(50, 83)), data.take(range(83, 90))]
    halves = [tokens.take(range(first, len(tokens), 2)) for first in (0, 1)]
    schedule, patched = {0: [9, 1, 0], 30: [1, 1, 1], 70: [0, 1, 5]}, Dataset(PATCHED)
    source, own = {
        "schedule": (mix(parts, schedule), {}),
        "ramp": (mix(parts, schedule, ramp=True), {}),
        "schedule and set_weights": (mix(parts, schedule), {}),
        "other windows": (data, {}),
        "mix in other windows": (mix(parts, [2, 1, 2]), {}),
        "repacked schedule": (mix(halves, {0: [3, 1], 6: [1, 3]}), {"pack": Pack(12)}),
        "edited columns": (patched, {"fields": ("txt", "upper.txt", "n")}),
        "mix of versions": (mix([patched, parts[2]]), {"fields": ("cls", "n")}),
        "Parquet and shards": (mix([STORED / "parquet/files", parts[2]]), {"fields": "n"}),
        "bucketed windows": (
            Dataset(LONG).windows(0.3),
            {"buckets": Buckets(by="duration", budget=0.8), "batch_size": None},
        ),
    }[name]
    usual = {"batch_size": 3, "shuffle": True, "seed": 7, "window": 40_000}
    return Stream(source, **usual | own | options)


def steps_of(batches):
    names = (
        batch["input_ids"].tolist() if "labels" in batch else batch["__key__"] for batch in batches
    )
    return [" ".join(sorted(map(str, own))) for own in names]


@pytest.mark.parametrize("name", SAVED["states"])
def test_a_state_gives_the_same_steps(name):
    loader = Loader(stream(name))
    loader.load_state_dict(SAVED["states"][name]["state"])
    assert steps_of(loader) == SAVED["states"][name]["steps"]


@pytest.mark.parametrize("name", SAVED["migrated"])
def test_a_state_that_still_carries_one_of_an_earlier_release_gives_the_same_samples(name):
    loader = stored_streams.loader(name, 0, 1)
    loader.load_state_dict(SAVED["migrated"][name]["state"])
    assert " ".join(stored_streams.delivered(loader, loader)) == SAVED["migrated"][name]["rest"]


def test_patched_shards_give_the_edited_samples():
    """Rows 0 to 23 of a table were edited, two more were appended, and all was cleaned."""
    data = Dataset(PATCHED)
    texts = {n: "mended" if n == 9 else f"text {n}" for n in NUMBERS}
    found = [(s["__key__"], s["txt"], s.get("upper.txt"), s["cls"]) for s in data.decode()]
    assert found == [
        (f"{n:09d}", texts[n], f"TEXT {n}" if n < 24 and n != 9 else None, 2 if n == 12 else n % 3)
        for n in NUMBERS
    ]
    assert data.index("n")[0].to_pylist() == NUMBERS and damage(PATCHED) == []
    assert "patched-shards" in json.loads((PATCHED / "manifest.json").read_text())["requires"]


@pytest.mark.parametrize("stratify", [None, "cls"])
def test_origins_keep_the_parts_that_the_first_version_had(stratify):
    held_out = Dataset(PATCHED).split([2, 1], stratify=stratify)[1].index("n")[0].to_pylist()
    first, appended = (SAVED["held out"][str(stratify)][n] for n in ("first", "appended"))
    assert held_out == [n for n in first if n in NUMBERS] + appended


def test_further_edits_follow_the_recorded_inputs_and_keys(tmp_path):
    shutil.copytree(PATCHED, copy := tmp_path / "copy")
    with shards.Editor(copy) as edit:
        edit.update("000000000", {"txt": "new"})
        edit.update("000000001", {"cls": 0})
        edit.delete(["000000024", "000000025"])
    table = pa.table({"n": [26], "label": ["c"], "text": ["text 26"]})
    options = {"label_column": "label", "text_column": "text", "index": "n", "workers": 1}
    shards.convert(table, copy, mode="append", **options)
    data = Dataset(copy)
    assert ["upper.txt" in data[row] for row in (0, 1)] == [False, True]
    assert data[-1]["__key__"] == "000000026" and damage(copy) == []


@pytest.mark.parametrize("key", SAVED["recordings"])
def test_whole_recordings_give_their_files_and_their_parts(key):
    """Each is `noise(1, 8000)` in another format, and so has another kind of outline."""
    data, audio = Dataset(LONG), shards.Audio(None)
    assert xxhash.xxh3_64_hexdigest(data[key][key]) == SAVED["recordings"][key]
    whole = data.decode(audio)[key]["audio"]
    (part,) = data.segments({"key": [key], "start": [0.5], "end": [0.75]}).decode(audio)
    np.testing.assert_allclose(part["audio"], whole[4000:6000], atol=1e-4)
    assert key not in ("wav", "flac") or np.array_equal(whole, noise(1, 8000)[0][0])
