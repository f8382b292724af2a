"""Features together, as a new user would try them. They keep the promises, or are refused."""

import math
from collections import Counter
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import shards
from shards.errors import OptionError
from shards.writer import leftovers
from tests.support.common import all_keys, image_bytes, keys
from tests.support.edits import damage
from tests.support.promises import through_layouts
from tests.support.recordings import tone
from tests.support.sources import lay_out


@pytest.fixture
def speech(tmp_path):
    files = {f"{'rare' if n < 8 else 'usual'}/{n}.wav": tone(0.05 + n / 200) for n in range(40)}
    shards.convert(
        lay_out(tmp_path / "src", files), tmp_path / "speech", workers=1, block_size=8000
    )
    return tmp_path / "speech"


def test_weights_with_buckets_on_edited_speech(speech):
    stream = shards.Stream(speech, batch_size=8, fields="audio").decode(shards.Audio(8000))
    shards.compute(stream, lambda b: {"peak": b["audio"].amax(1), "start.npy": b["audio"][:, :4]})
    with shards.Editor(speech) as edit:
        edit.delete(pc.field("duration") > 0.222)
        fields = {"audio": tone(0.5), "start.npy": np.zeros(4, "f4")}  # Or it would be cleared.
        edit.update("rare/0", fields, columns={"peak": 1.0})
    data = shards.Dataset(speech)
    weights, buckets = data.class_weights(), shards.Buckets(by="duration", budget=0.6)

    def stream_of(**layout):
        options = {"buckets": buckets, "weights": weights, "shuffle": True, **layout}
        stream = shards.Stream(data, fields=("audio", "start.npy", "peak"), **options)
        return stream.decode(shards.Audio(8000))

    batches = through_layouts(stream_of, bucketed=True)
    counts = Counter(keys(batches))
    assert counts.total() == len(data) == 35
    for key, weight in zip(data.index("key")[0].to_pylist(), weights, strict=True):
        expected = weight * len(data) / weights.sum()
        assert math.floor(expected) <= counts[key] <= math.ceil(expected)
    assert max(batch["audio"].numel() for batch in batches) <= 0.6 * 8000
    assert max(batch["audio_lengths"].max() for batch in batches) == 4000
    assert all(batch["start.npy"].shape == (len(batch["peak"]), 4) for batch in batches)


def test_a_packed_mix_resumes_on_other_layouts(tmp_path):
    for source in (1, 2):
        with shards.Writer(tmp_path / str(source), block_size=8000) as writer:
            for n in range(64):  # 800 tokens, no two of which are alike.
                ids = [source * 10_000 + n * 20 + place for place in range(5 + n % 16)]
                writer.write({"__key__": str(n), "tokens.npy": ids}, {"tokens": len(ids)})
    mixed = shards.mix([tmp_path / "1", tmp_path / "2"])
    stream_of = partial(shards.Stream, mixed, shuffle=True, pack=shards.Pack(20))
    batches = through_layouts(stream_of)
    tokens = [token for batch in batches for token in batch["input_ids"].flatten().tolist()]
    assert len(tokens) == len(set(tokens)) == 1600


def test_edited_columns_go_to_a_device_and_resume(tmp_path):
    table = pa.table({"n": range(300), "seen": [[n] * (n % 3) for n in range(300)]})
    shards.convert(table, tmp_path, columnar=True, workers=1)
    with shards.Editor(tmp_path) as edit:
        edit.delete(pc.field("n") < 50)
    train, _ = shards.Dataset(tmp_path).split([4, 1])
    seen, state = [], None
    for workers, size, steps in ((2, 16, 3), (0, 7, 99)):
        stream = shards.Stream(train, batch_size=size, shuffle=True, columns=["n", "seen"])
        loader = shards.Loader(stream, workers, device="cpu")
        if state:
            loader.load_state_dict(state)
        for _, batch in zip(range(steps), loader, strict=False):
            assert (
                batch["seen"].tolist()
                == batch["n"].repeat_interleave(batch["seen_lengths"]).tolist()
            )
            seen += batch["n"].tolist()
        state = loader.state_dict()
    assert sorted(seen) == sorted(train.index("n")[0].to_pylist())


def test_a_mix_of_speech_and_chats_with_lists(speech, tmp_path):
    with shards.Writer(tmp_path / "chats") as writer:
        for n in range(8):
            writer.write(
                {"__key__": f"chat{n}", "flac": ([0.0] * 80, 8000), "images": [image_bytes()] * n}
            )
    shards.convert(tmp_path / "chats", tmp_path / "repacked", workers=1)
    mixed = shards.mix([speech, tmp_path / "repacked"])
    stream = shards.Stream(mixed, batch_size=6, shuffle=True, fields=("audio", "images"))
    counts = {}
    for batch in shards.Loader(stream.decode(shards.Audio(), shards.CenterCrop(4)), device="cpu"):
        assert len(batch["audio"]) == 6
        counts |= dict(zip(batch["__key__"], map(len, batch["images"]), strict=True))
    assert len(counts) == 48 and all(
        counts[key] == (key[0] == "c") * int(key[-1]) for key in counts
    )


@pytest.mark.parametrize(("parts", "columnar"), [(1, False), (3, False), (3, True)])
def test_a_shuffled_conversion_in_parts_is_edited_and_appended_to(tmp_path, parts, columnar):
    def convert(numbers, **options):
        rows = [{"n": n, "label": f"c{n % 3}", "text": f"row {n} " * 20} for n in numbers]
        pq.write_table(pa.Table.from_pylist(rows), src := tmp_path / f"{numbers[0]}.parquet", 10)
        options |= {"label_column": "label", "text_column": "text", "index": "n", "workers": 1}
        options |= {"columnar": columnar, "shuffle": True, "shard_size": 40_000}
        for part in range(parts):
            shards.convert(src, dst, part=(part, parts) if parts > 1 else None, **options)
        if parts > 1:
            shards.commit(dst)
        return [set(all_keys(part)) for part in shards.Dataset(dst).split([3, 1], stratify="cls")]

    dst = tmp_path / "d"
    train, val = convert(range(60))
    with shards.Editor(dst) as edit:
        edit.delete(pc.field("n") >= 55)
        edit.update("000000003", {"txt": "mended"})
    stream = shards.Stream(dst, batch_size=7, fields="txt").decode()
    shards.compute(stream, lambda batch: {"upper.txt": [text.upper() for text in batch["txt"]]})
    later_train, later_val = convert(range(60, 70), mode="append")
    leftovers.clean(dst, remove=True)
    assert not train & later_val and not val & later_train and damage(dst) == []

    options = {"shuffle": True, "fields": ("txt", "upper.txt"), "columns": ["n"]}
    batches = through_layouts(partial(shards.Stream, dst, **options))
    assert sorted(map(int, keys(batches))) == [*range(55), *range(60, 70)]
    for batch in batches:
        uppers = batch.get("upper.txt", [None] * len(batch["n"]))
        rows = zip(batch["__key__"], batch["n"].tolist(), batch["txt"], uppers, strict=True)
        for key, n, text, upper in rows:
            assert int(key) == n and text == (b"mended" if n == 3 else b"row %d " % n * 20)
            assert upper == (text.upper() if n < 60 else None)


def test_a_copy_of_several_datasets_keeps_the_masks_of_each(tmp_path):
    for name in ("a.png", "b.png"):
        with shards.Writer(tmp_path / name, metadata={"masks": [name]}) as writer:
            writer.write(
                {"__key__": name[0], "jpg": image_bytes(format="JPEG"), name: image_bytes()}
            )
    both = shards.concat([tmp_path / "a.png", tmp_path / "b.png"])
    shards.convert(both, tmp_path / "both", workers=1)
    assert shards.Dataset(tmp_path / "both").metadata == {"masks": ["a.png", "b.png"]}


def test_what_cannot_go_together_is_refused_by_name(speech, tmp_path):
    buckets, pack = shards.Buckets(by="duration", budget=1), shards.Pack(16)
    refusals = {
        "pack": partial(shards.Stream, speech, buckets=buckets, pack=pack),
        "To weight the samples": partial(
            shards.Stream, shards.mix([speech] * 2), batch_size=2, weights="duration"
        ),
        "drop_last": partial(shards.Stream, speech, buckets=buckets, drop_last=True),
        "--columnar": partial(
            shards.convert, tmp_path / "src", tmp_path / "out", format="audio", columnar=True
        ),
        "--max-side": partial(shards.convert, tmp_path / "src", tmp_path / "out", max_side=64),
    }
    for name, attempt in refusals.items():
        with pytest.raises(OptionError, match=name):
            attempt()
