"""Parquet that is read where it lies, together with shards, views, weights and buckets."""

from collections import Counter
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import shards
from shards import Buckets, Dataset, Stream, concat, mix
from shards.errors import OptionError
from shards.format.parquet import extents
from shards.writer.index_parquet import index_parquet
from tests.support.parquet import CLASSES, photo, photos, save
from tests.support.promises import steps_on, through_layouts

PAGES = {"write_page_index": True, "data_page_size": 2000, "write_batch_size": 1}
IN_PLACE, WRITTEN = list(range(36)), [60, *range(62, 72)]
OURS = ["eel", "fox"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Photos 0 to 35 as Parquet, 36 to 59 with other numbers for the classes, and then shards."""
    folder = tmp_path_factory.mktemp("parquet")
    photos(folder / "files/0.parquet", 0, 20, **PAGES)
    photos(folder / "files/1.parquet", 20, 16, row_group_size=5)
    photos(folder / "other.parquet", 36, 24, CLASSES[::-1], row_group_size=5)
    with shards.Writer(folder / "shards", block_size=6000, metadata={"classes": OURS}) as writer:
        for n in range(60, 72):
            sample = {"__key__": f"k{n}", "png": photo(n), "cls": n % 2, "txt": "a photo"}
            writer.write(sample, {"caption": f"photo {n}"})
    with shards.Editor(folder / "shards") as edit:
        edit.delete("k61")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extents, "_LEAST_BLOCK_BYTES", 4 << 10)
        patch.setattr(extents, "_LEAST_LEAF_BYTES", 1)
        index_parquet(folder / "files", folder / "index", workers=1)
        yield folder


@pytest.fixture(params=["files", "index"])
def data(request, folder):
    return Dataset(folder / request.param)


def class_of(n):
    return CLASSES[n % 3] if n < 36 else CLASSES[::-1][n % 3] if n < 60 else OURS[n % 2]


def numbers_in(source, classes, fields=(), **options):
    """The photos of an epoch, each of which has come with its own image and class."""
    options = {"shuffle": True, "window": 20_000} | options
    stream_of = partial(Stream, source, fields=("image", "cls", "caption", *fields), **options)
    found = []
    for batch in through_layouts(stream_of, "buckets" in options, "caption"):
        numbers = [int(caption.split()[1]) for caption in batch["caption"]]
        assert batch["image"] == list(map(photo, numbers))
        assert [classes[int(label)] for label in batch["cls"]] == list(map(class_of, numbers))
        assert all(list(batch[name]) == numbers for name in fields)
        found += numbers
    return found


def test_a_mix_with_shards_and_other_parquet_resumes_on_other_ranks(folder, data):
    mixed = mix([folder / "shards", folder / "other.parquet", data])
    assert sorted(numbers_in(mixed, [*OURS, "dog", "cat"])) == [*range(60), *WRITTEN]


def test_a_schedule_moves_from_parquet_to_shards(folder, data):
    mixed = mix([data, folder / "shards"], {0: [1, 0], 36: [0, 1]})
    found = numbers_in(mixed, [*CLASSES, "fox"])
    assert sorted(found) == IN_PLACE + WRITTEN and max(found[:30]) < 36


def test_the_state_of_a_mix_goes_on_with_an_index(folder):
    def stream_of(name):
        mixed = mix([folder / name, folder / "shards"])
        return partial(Stream, mixed, shuffle=True, fields=("image", "caption"))

    before, state = steps_on(stream_of("files"), 2, 3, share=0.5)
    after, _ = steps_on(stream_of("index"), 3, 2, state)
    captions = [caption for step in before + after for b in step for caption in b["caption"]]
    assert sorted(captions) == sorted(f"photo {n}" for n in IN_PLACE + WRITTEN)


def test_parts_of_a_split_are_joined_filtered_and_weighted(folder, data):
    both = concat([data, folder / "shards"])
    scores = {"caption": [f"photo {n}" for n in range(72)], "score": range(72)}
    train, val = both.join(scores, on="caption").split([3, 1], stratify="cls")
    classes, chosen = both.metadata["classes"], train.filter(pc.field("score") > 3)
    held_out = numbers_in(val, classes, ["score"], shuffle=False)
    scores, weights = chosen.index("score")[0].to_pylist(), chosen.class_weights()
    assert sorted(held_out + scores + [n for n in range(4) if n not in held_out]) == (
        IN_PLACE + WRITTEN
    )
    counts = Counter(numbers_in(chosen, classes, ["score"], weights=weights))
    assert counts.total() == len(chosen)
    for n, expected in zip(scores, weights * len(chosen) / weights.sum(), strict=True):
        assert abs(counts[n] - expected) < 1


def test_buckets_take_indexed_parquet_beside_shards(folder):
    buckets, classes = Buckets(by=("height", "width"), budget=1500), [*CLASSES, "fox"]
    both = concat([folder / "index", folder / "shards"])
    assert sorted(numbers_in(both, classes, buckets=buckets)) == IN_PLACE + WRITTEN
    with pytest.raises(OptionError, match="`shards index` reads them once"):
        Stream(concat([folder / "files", folder / "shards"]), buckets=buckets)


def test_parquet_without_sizes_beside_shards_is_listed_decoded_and_converted(folder, tmp_path):
    both = concat([folder / "shards", folder / "files"])
    assert both.index().column_names == both.columns and "width" not in both.columns
    assert both.decode("pil")[12]["image"].size == (21, 16)
    shards.convert(both, tmp_path, shuffle=True, workers=1)
    copy = Dataset(tmp_path)
    assert sorted(numbers_in(copy, both.metadata["classes"])) == IN_PLACE + WRITTEN
    assert copy.index("width")[0].null_count == 0


@pytest.mark.parametrize("option", ["fields", "columns"])
def test_labels_that_are_numbered_otherwise_are_refused(folder, data, option):
    mixed = mix([data, folder / "other.parquet"])
    with pytest.raises(OptionError, match=r"'label' of .* Ask for 'cls'"):
        Stream(mixed, batch_size=2, **{option: ["label"]})


def test_a_column_that_is_named_like_a_field_of_shards_must_be_made_one(folder, tmp_path):
    path = save(tmp_path / "a.parquet", pa.table({"txt": ["a photo"] * 3}))
    with pytest.raises(OptionError, match=r"'txt' is a field of .* only a column"):
        Stream(mix([path, folder / "shards"]), fields="txt")
    mixed = mix([Dataset(path, field={"txt": "txt"}), folder / "shards"])
    assert [sample["txt"] for sample in Stream(mixed, fields="txt")] == [b"a photo"] * 14
