"""A name means one thing, derived values follow or are cleared, and what is stored reads back."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import shards
from shards import Dataset, Editor, Loader, ShardsError, Stream
from shards.errors import ConflictError
from shards.format.column_digests import digest_of
from shards.reader.tools.export import export
from tests.support.common import all_keys, files_of, image_bytes, numbered
from tests.support.edits import contents, damage


def convert(columns, url, **options):
    shards.convert(pa.table(columns), url, workers=1, **options)


def column(url, name):
    return Dataset(url).index(name)[name].to_pylist()


def write(url, *samples, **options):
    with shards.Writer(url, **options) as writer:
        for sample in samples:
            writer.write(*sample if isinstance(sample, tuple) else (sample,))


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


def test_a_tables_own_cls_is_the_one_that_everything_sees(tmp_path):
    convert({"cls": [5, None, 7], "x": [1, 2, 3]}, url := tmp_path / "d", columnar=True)
    assert column(url, "cls") == [5, None, 7] and len(Dataset(url).filter(pc.field("cls") > 5)) == 1
    with Editor(url) as edit:
        edit.update("000000000", {"cls": 6})
        assert edit.delete(pc.field("cls").is_null()) == 1
    assert next(iter(Stream(url, batch_size=2, columns=["cls"])))["cls"].tolist() == [6, 7]
    export(url, tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {"cls": [6, 7], "x": [1, 3]}


@pytest.mark.parametrize(
    ("name", "options"),
    [("cls", {}), ("cls", {"columnar": True, "label_column": "x"}), ("key", {"columnar": True})],
)
def test_a_condition_on_a_name_with_two_meanings_is_refused(tmp_path, name, options):
    convert({name: [5, None, 7], "x": [1, 2, 3], "t": ["key", "cls", ""]}, tmp_path, **options)
    for call in (Dataset(tmp_path).filter, Editor(tmp_path).delete):
        with pytest.raises(ShardsError, match=f"'{name}' could mean"):
            call(pc.field(name).is_null())
    if options:
        assert len(Dataset(tmp_path).filter(pc.field("t") == name)) == 1


def test_a_label_is_one_whether_a_field_or_the_index_holds_it(tmp_path):
    def labels(data):
        return [s["cls"] for s in Stream(data, fields=["txt", "cls"]).decode()]

    a, b = tmp_path / "a", tmp_path / "b"
    write(a, *(({"__key__": key, "txt": key}, {"cls": 1}) for key in "xyz"))
    write(b, {"__key__": "w", "txt": "w", "cls": 4})
    with Editor(a) as edit:
        edit.update("z", {"cls": 2})
    assert labels(a) == [1, 1, 2] and Dataset(a).fields == ["txt"]
    assert labels(shards.concat([a, b])) == [1, 1, 2, 4]
    assert sorted(labels(shards.mix([a, b]))) == [1, 1, 2, 4]
    write(a, {"__key__": "new", "txt": "new", "cls": 3}, mode="append")
    with Editor(a) as edit:
        edit.update("x", columns={"cls": None})
        edit.update("y", {"txt": "other"})
    assert [sample.get("cls") for sample in Dataset(a)] == [None, b"1", b"2", b"3"]
    assert column(a, "cls") == [None, 1, 2, 3] and "cls" not in next(iter(Stream(a, fields="txt")))


def test_no_name_is_a_field_of_some_samples_and_a_column_of_others(tmp_path):
    numbered(tmp_path / "a", 2)
    for sample, said in [
        ({"__key__": "k", "n": b"1"}, "'n' is an index column"),
        (({"__key__": "k", "bin": b""}, {"txt": "x"}), "'txt' is a field"),
    ]:
        with pytest.raises(ShardsError, match=said):
            write(tmp_path / "a", sample, mode="append")
    write(tmp_path / "b", {"__key__": "k", "n": b"1"})
    with pytest.raises(ShardsError, match=r"'n' is a field of .*/b, but only a column"):
        Stream(shards.concat([tmp_path / "a", tmp_path / "b"]), fields=["n"])


@pytest.mark.parametrize("in_place", [False, True])
def test_a_column_joined_to_one_dataset_hides_nothing_of_another(tmp_path, in_place):
    pq.write_table(pa.table({"lang": ["en", "de"]}), table := tmp_path / "table.parquet")
    if not in_place:
        shards.convert(table, table := tmp_path / "columnar", columnar=True)
    write(tmp_path / "plain", {"__key__": "p", "bin": b""})
    write(tmp_path / "texts", {"__key__": "t", "txt": "stored"})
    joined = Dataset(tmp_path / "plain").join({"key": ["p"], "lang": ["en"], "txt": ["joined"]})

    both = shards.concat([table, joined])
    assert both.index("lang")["lang"].to_pylist() == ["en", "de", "en"]
    assert len(both.filter(pc.field("lang") == "en")) == 2
    for together in (shards.concat, shards.mix):
        samples = Stream(together([table, joined]), fields="lang")
        assert sorted(sample["lang"] for sample in samples) == ["de", "en", "en"]
        with pytest.raises(ShardsError, match=r"'txt' is a field of .*/texts, but a joined column"):
            Stream(together([joined, tmp_path / "texts"]), fields="txt")
        assert len(Stream(together([joined, tmp_path / "texts"]), fields="lang")) == 2


@pytest.mark.parametrize("columnar", [False, True])
def test_a_tables_row_its_fields_and_its_copies_stay_in_line(tmp_path, columnar):
    table = {"id": ["a", "b"], "x": [1, 2], "pet": ["cat", "dog"], "text": ["one", "two"]}
    options = {"key_column": "id", "label_column": "pet", "text_column": "text"}
    convert(table, url := tmp_path / "d", index=["x", "pet", "text"], columnar=columnar, **options)
    with Editor(url) as edit:
        edit.update("b", columns={"x": 20, "pet": "cat", "text": "three"})
        if not columnar:
            edit.add_columns({"key": ["a", "b"], "x": [10, 20]}, replace=True)
            with pytest.raises(ShardsError, match="cannot hold"):
                edit.add_columns({"key": ["a"], "x": [0.5]}, replace=True)
    b = Dataset(url)["b"]
    assert json.loads(b["json"]) == {"id": "b", "x": 20, "pet": "cat", "text": "three"}
    assert (b["cls"], b["txt"], column(url, "cls")) == (b"0", b"three", [0, 0])
    assert (
        column(url, "x")
        == [json.loads(s["json"])["x"] for s in Dataset(url)]
        == [1 + 9 * (not columnar), 20]
    )
    with pytest.raises(ShardsError, match=r"column .*table"):
        shards.compute(Stream(url, batch_size=2), lambda b: {"x": [0, 0]}, replace=True)


@pytest.mark.parametrize("columnar", [False, True])
def test_appended_rows_get_no_dropped_column_and_no_key_that_was_used(tmp_path, columnar):
    def append():
        convert({"x": [9]}, tmp_path, index=["x"], columnar=columnar, mode="append")

    convert({"x": [1, 2, 3]}, tmp_path, index=["x"], columnar=columnar)
    with Editor(tmp_path) as edit:
        edit.drop("x")
        edit.delete("000000002")
    append()
    with Editor(tmp_path) as edit:
        edit.restore(2)
    append()
    assert [int(key) for key in all_keys(Dataset(tmp_path))] == [0, 1, 4]
    assert "x" not in Dataset(tmp_path).columns
    assert not columnar or column(tmp_path, "x") == [1, 2, 9]


def test_a_dropped_column_of_sounds_stays_dropped(tmp_path):
    write(tmp_path, {"__key__": "a", "wav": (np.zeros(80, "f4"), 8000)})
    with Editor(tmp_path) as edit:
        edit.drop("channels")
    write(tmp_path, {"__key__": "b", "wav": (np.zeros(40, "f4"), 8000)}, mode="append")
    with Editor(tmp_path) as edit:
        edit.update("a", {"wav": (np.zeros(160, "f4"), 8000)})
    assert "channels" not in Dataset(tmp_path).columns and column(tmp_path, "duration") == [
        0.02,
        0.005,
    ]


def test_a_label_that_was_added_to_a_table_is_exported(tmp_path):
    convert({"x": [1, 2]}, tmp_path / "d")
    with Editor(tmp_path / "d") as edit:
        edit.add_columns({"key": ["000000001"], "cls": [3]})
    export(tmp_path / "d", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {"x": [1, 2], "cls": [None, 3]}


def test_counts_follow_the_fields_that_they_count(tmp_path):
    sample = {"__key__": "a", "tokens.npy": np.arange(5), "loss_mask.npy": np.ones(5, bool)}
    write(tmp_path, (sample | {"json": {"annotations": [1, 2]}}, {"tokens": 5, "num_objects": 2}))
    with Editor(tmp_path) as edit:
        with pytest.raises(ShardsError, match="3 tokens, but 5 values"):
            edit.update("a", {"tokens.npy": np.arange(3)})
        edit.update(
            "a", {"tokens.npy": np.arange(3), "loss_mask.npy": None, "json": {"annotations": []}}
        )
    assert (column(tmp_path, "tokens"), column(tmp_path, "num_objects")) == ([3], [0])
    with Editor(tmp_path) as edit:
        edit.update("a", columns={"tokens": 2**31 - 1})
    with pytest.raises(ShardsError, match="too few bytes"):
        Stream(tmp_path, batch_size=1, pack=shards.Pack(8))


def test_results_are_cleared_where_what_they_came_from_changes(tmp_path, caplog):
    def having(name):
        return "".join(
            k for k, both in contents(Dataset(tmp_path)).items() if name in both[0] | both[1]
        )

    def compute(fn, fields=None):
        stream = Stream(tmp_path, batch_size=4, fields=fields).decode(shards.CenterCrop(4))
        shards.compute(stream, fn, replace=True)

    write(tmp_path, *(({"__key__": k, "png": image_bytes(), "txt": k}, {"w": 1}) for k in "abcd"))
    compute(lambda b: {"embedding.npy": b["image"][:, 0, 0]}, ["image", "txt"])
    compute(lambda b: {"norm": b["embedding.npy"].sum(1)})
    compute(lambda b: {"length": list(map(len, dict(b)["txt"]))}, ["txt", "w"])
    with Editor(tmp_path) as edit:
        edit.update("a", {"image": image_bytes(seed=1, format="JPEG")})
        edit.update("b", {"txt": "new"})
        edit.update("c", {"image": image_bytes(seed=1), "embedding.npy": np.zeros(4, "u1")})
        edit.update("d", {"txt": "d"}, columns={"w": 1})
    assert list(map(having, ("embedding.npy", "norm", "length"))) == ["bcd", "bd", "acd"]
    assert "Cleared embedding.npy for 1 sample" in caplog.text and damage(tmp_path) == []
    with Editor(tmp_path) as edit:
        edit.add_columns({"key": list("abcd"), "w": [1, 1, 2, 1]}, replace=True)
    compute(lambda b: {"embedding.npy": b["image"][:, 0, 1]}, ["image"])
    assert list(map(having, ("embedding.npy", "norm", "length"))) == ["abcd", "", "ad"]


def test_a_result_of_a_columnar_tables_column_is_cleared_with_that_column_alone(tmp_path):
    convert({"x": [1, 2, 3], "y": [1, 2, 3]}, tmp_path, columnar=True)
    shards.compute(Stream(tmp_path, batch_size=3, columns=["x"]), lambda b: {"twice": b["x"] * 2})
    with Editor(tmp_path) as edit:
        edit.update("000000000", columns={"x": 5})
        edit.update("000000001", columns={"y": 5})
    assert column(tmp_path, "twice") == [None, 4, 6]


def test_compute_matches_results_by_key_and_keeps_the_values_that_it_leaves_out(tmp_path):
    def backwards(samples):
        return {name: [s[name] for s in samples[::-1]] for name in ("__key__", "n")}

    def stream(**options):
        return Stream(tmp_path, batch_size=3, fields=["n"], **options)

    numbered(tmp_path, 5)
    shards.compute(stream(collate=backwards), lambda b: {"a": b["n"], "a.txt": b["__key__"]})
    shards.compute(stream(), lambda b: {"__key__": b["__key__"][::-1], "b": b["n"].flip(0)})
    assert column(tmp_path, "a") == column(tmp_path, "b") == list(range(5))
    odd = stream().select(lambda sample: sample["n"] % 2)
    shards.compute(odd, lambda b: {"a": -b["n"], "a.txt": ["odd"] * len(b["n"])}, replace=True)
    assert column(tmp_path, "a") == [0, -1, 2, -3, 4]
    assert [s["a.txt"] for s in Dataset(tmp_path)] == [b"00000", b"odd", b"00002", b"odd", b"00004"]
    with pytest.raises(ShardsError, match="Keep the list of keys"):
        shards.compute(stream().map_batch(lambda b: b["n"]), lambda n: {"c": n})
    with pytest.raises(ShardsError, match="repeated or are not its own"):
        shards.compute(stream(), lambda b: {"__key__": ["00000"] * 3, "c": b["n"]})


@pytest.mark.parametrize("mixed", [False, True])
def test_compute_and_states_notice_a_column_that_they_read_and_no_other(tmp_path, mixed):
    def loader(fields=("txt", "n")):
        urls = [tmp_path / "a", tmp_path / "b"]
        return Loader(Stream(shards.mix(urls) if mixed else urls[1], batch_size=2, fields=fields))

    for name in "ab":
        numbered(tmp_path / name, 6, prefix=name)
    next(iter(before := loader()))
    stream = Stream(tmp_path / "b", batch_size=4, fields=["n"])
    with Editor(tmp_path / "b") as edit:
        edit.add_columns({"key": ["b00001"], "other": [1]})
    loader().load_state_dict(before.state_dict())
    shards.compute(stream, lambda b: {"twice": b["n"] * 2})
    with Editor(tmp_path / "b") as edit:
        edit.update("b00005", columns={"n": 100})
    loader(["txt"]).load_state_dict(before.state_dict())
    with pytest.raises(ShardsError, match=r"other values in the column 'n'.*version=1"):
        loader().load_state_dict(before.state_dict())
    with pytest.raises(ConflictError):
        shards.compute(stream, lambda b: {"thrice": b["n"] * 3})


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([1, None, 3, 4], pa.int32()),
        (["a", "", None, "bc"], pa.string()),
        ([True, None, False, False], pa.bool_()),
        ([[1.0], None, [], [2.0, None]], pa.list_(pa.float32())),
        ([{"a": "x"}, None, {"a": None}, {"a": "y"}], pa.struct({"a": pa.string()})),
        ([[("k", 1)], [], None, [("k", 2)]], pa.map_(pa.string(), pa.int8())),
    ],
)
def test_a_columns_digest_follows_its_values_and_not_its_chunks(values, kind):
    whole = pa.array(values, kind)
    cut = pa.chunked_array([whole[:1], whole[1:1], whole[1:3], whole[3:]])
    assert (
        digest_of(cut) == digest_of(pa.chunked_array([whole])) != digest_of(cut.take([3, 1, 2, 0]))
    )


def test_a_columns_digest_never_changes():
    assert (
        digest_of(pa.chunked_array([[[1, None], None, [3]]])) == "dfcc1aafd2bec268f19faf953fb41f31"
    )


def test_an_append_widens_a_column_only_if_every_stored_value_fits(tmp_path):
    def append(key, **columns):
        write(tmp_path, ({"__key__": key, "txt": key}, columns), mode="append")

    append("a", big=2**53 + 1, small=1)
    with Editor(tmp_path) as edit:
        edit.add_columns({"key": ["a"], "hash": pa.array([2**63 + 5], pa.uint64())})
    append("b", hash=7, small=0.5)
    for columns in ({"big": 0.5}, {"hash": -1}):
        with pytest.raises(ShardsError, match="cannot hold all of its values"):
            append("c", **columns)
    assert Dataset(tmp_path).index(["big", "small", "hash"]).to_pydict() == {
        "big": [2**53 + 1, None],
        "small": [1, 0.5],
        "hash": [2**63 + 5, 7],
    }


@pytest.mark.parametrize("depth", [33, 100_000])
def test_a_column_that_nests_too_deeply_is_refused_by_every_way_in(tmp_path, depth):
    numbered(tmp_path, 1)
    before, deep, edit = files_of(tmp_path), nested(depth), Editor(tmp_path)
    for call in (
        lambda: write(tmp_path, ({"__key__": "a", "txt": ""}, {"x": deep}), mode="append"),
        lambda: edit.add_columns({"key": ["00000"], "x": [deep]}),
        lambda: edit.add_columns(
            pd.DataFrame({"key": ["00000"], "x": pd.Series([None]).map(lambda _: deep)})
        ),
        lambda: edit.add_columns({"key": ["00000"], "x": pa.array([nested(40)])}),
        lambda: edit.update("00000", columns={"n": deep}),
        lambda: shards.compute(
            Stream(tmp_path, batch_size=1), lambda b: {"x": [deep]}, fn_version=1
        ),
    ):
        with pytest.raises(ShardsError, match="limit of 32 levels"):
            call()
    assert files_of(tmp_path) == before
    write(tmp_path, ({"__key__": "a", "txt": ""}, {"x": nested(32)}), mode="append")
    assert column(tmp_path, "x") == [None, nested(32)]


@pytest.mark.parametrize("columnar", [False, True])
def test_a_number_that_is_too_large_for_its_column_does_not_become_infinite(tmp_path, columnar):
    convert({"x": pa.array([1], pa.float32())}, tmp_path, columnar=columnar)
    with Editor(tmp_path) as edit:
        edit.add_columns({"key": ["000000000"], "v": np.ones((1, 2), "f4")})
        for change in (
            {"columns": {"x": 1e300}},
            {"columns": {"v": [1, 1e300]}},
            {"fields": {"json": {"x": 1e300}}},
        ):
            with pytest.raises(ShardsError, match="cannot hold"):
                edit.update("000000000", **change)
        edit.update("000000000", columns={"x": float("inf")})
    assert column(tmp_path, "x") == [float("inf")]


def test_metadata_of_another_type_is_a_change_and_a_label_needs_its_class(tmp_path):
    numbered(tmp_path, 2, metadata={"classes": ["cat", "dog"], "checked": 1})
    with Editor(tmp_path) as edit:
        edit.metadata["checked"] = True
        with pytest.raises(ShardsError, match="no class 2 among the 2"):
            edit.update("00000", {"cls": 2})
    assert Dataset(tmp_path).metadata["checked"] is True
