"""CSV and JSON Lines, as people save them."""

import csv
import gzip

import pyarrow as pa
import pytest

from shards.errors import OptionError, SourceError
from shards.storage import open_storage
from shards.writer.options import Options
from shards.writer.tables.table_files import rows_of
from tests.support.tables import converted, restored, samples, saved, stored

CLEAN = """id,name,price,count,ok,day
007,"Müller, Jo",1.5,3,true,2024-01-31
012,"two
lines",1234.25,1200,false,2024-02-01
100,NA,,,true,2023-12-25
"""
GERMAN = """id;name;price;count;ok;day
007;Müller, Jo;1,5;3;TRUE;31.01.2024
012;"two
lines";1.234,25;1.200;FALSE;01.02.2024
100;NA;#N/A;;TRUE;25.12.2023
"""
AMERICAN = """id,name,price,count,ok,day
007,"Müller, Jo",1.50,3,True,1/31/2024
012,"two
lines","1,234.25","1,200",False,2/1/2024
100,NA,NULL,NA,True,"Dec 25, 2023"
"""
HEADER, BODY = CLEAN.split("\n", 1)
VARIANTS = {
    "german": GERMAN,
    "american": AMERICAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n").replace("two\r", "two"),
    "cr": CLEAN.replace("\n", "\r").replace("two\r", "two\n"),
    "tabs": GERMAN.replace(";", "\t"),
    "hint": "sep=;\n" + GERMAN,
    "empty rows": f"\n{HEADER}\n,,,,,\n\n{BODY} \n,,,,,",
    "title": "Prices, March\n\n" + CLEAN,
    "padded title": "Prices;;;;;\n;;;;;\n" + GERMAN,
    "merged cells": "Goods,,Figures,,,\n" + CLEAN,
    "comments": "# by me\n# a, b\n" + CLEAN,
    "empty columns": f"{HEADER},,\n{BODY.replace('-31', '-31,,')}",
    "joined": CLEAN.replace("100,", HEADER + "\n100,"),
    "spaces": CLEAN.replace(",", ", ").replace(",  Jo", ", Jo"),
}


def read(tmp_path, content, name="t.csv", **options):
    return converted(saved(tmp_path / name, content), tmp_path, **options)


def test_a_clean_file_is_typed(tmp_path):
    dataset, done = read(tmp_path, CLEAN)
    assert [list(row.values()) for row in stored(dataset)] == [
        ["007", "Müller, Jo", 1.5, 3, True, "2024-01-31"],
        ["012", "two\nlines", 1234.25, 1200, False, "2024-02-01"],
        ["100", "NA", None, None, True, "2023-12-25"],
    ]
    assert restored(dataset)["day"].type == pa.date32()
    assert done.notes == []
    assert list(rows_of(open_storage(tmp_path), "t.csv", Options())) == stored(dataset)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_same_dataset(tmp_path, variant):
    clean, other = read(tmp_path, CLEAN)[0], read(tmp_path, VARIANTS[variant])[0]
    assert samples(other) == samples(clean)
    assert other.metadata == clean.metadata


def test_gzip_and_other_encodings(tmp_path):
    clean = stored(read(tmp_path, CLEAN)[0])
    packed = gzip.compress(CLEAN.encode())
    assert stored(read(tmp_path, packed, "T.CSV.GZ")[0]) == clean
    assert stored(read(tmp_path, CLEAN.encode("cp1252"), encoding="cp1252")[0]) == clean
    with pytest.raises(SourceError, match=r"line 2: .*--encoding"):
        read(tmp_path, CLEAN.encode("cp1252"))
    with pytest.raises(SourceError, match=r"t\.csv\.gz, line \d+: the compressed data is cut"):
        read(tmp_path, packed[:-12], "t.csv.gz")


def test_a_type_that_shows_late(tmp_path):
    early = "".join(f"{n},{n},,01/02/2024\n" for n in range(4200))
    dataset, done = read(tmp_path, f"a,b,c,d\n{early}0.5,x7,3,01/13/2024\n")
    assert dataset[1]["json"] == b'{"a":1.0,"b":"1","c":null,"d":"2024-01-02"}'
    assert dataset[4200]["json"] == b'{"a":0.5,"b":"x7","c":3,"d":"2024-01-13"}'
    (note,) = done.notes
    assert "'b' is kept as text" in note and "line 4202 has 'x7'" in note


def test_what_is_ambiguous_stays_text_with_a_note(tmp_path):
    content = "n;day\n1.234;01/02/2024\n"
    dataset, done = read(tmp_path, content)
    assert stored(dataset) == [{"n": "1.234", "day": "01/02/2024"}]
    assert "line 2 has '1.234'" in done.notes[0] and "--decimal" in done.notes[0]
    assert "line 2 has '01/02/2024'" in done.notes[1]
    assert stored(read(tmp_path, content, decimal=",")[0])[0]["n"] == 1234
    assert stored(read(tmp_path, content, decimal=".")[0])[0]["n"] == 1.234


@pytest.mark.parametrize("cell", ["+4930123", "9" * 20, "00.5", "0x1F", "1_000", "2024-02-30"])
def test_what_a_type_would_change_stays_text(tmp_path, cell):
    assert stored(read(tmp_path, f"a,b\n{cell},x\n")[0])[0]["a"] == cell


def test_keys_and_texts_are_taken_as_typed(tmp_path):
    dataset, _ = read(tmp_path, "k,t\n1.1,1.50\n1.10,2\n", key_column="K", text_column="t")
    assert [(s["__key__"], s["txt"]) for s in samples(dataset)] == [
        ("1.1", b"1.50"),
        ("1.10", b"2"),
    ]


def test_a_tsv_file_without_quoting(tmp_path):
    dataset, _ = read(tmp_path, 'a\tb\n"Hi", he said\t1\n"open\t2\n', "t.tsv")
    assert stored(dataset) == [{"a": '"Hi", he said', "b": 1}, {"a": '"open', "b": 2}]


def test_the_header_option(tmp_path):
    dataset, _ = read(tmp_path, "a.jpg,3\nb.jpg,4\n", header=0)
    assert stored(dataset)[0] == {"column_1": "a.jpg", "column_2": 3}
    assert stored(read(tmp_path, "by,me\na,b\n1,2\n", header=2)[0]) == [{"a": 1, "b": 2}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "gave no samples"),
        ("a.jpg,3\nb.jpg,4\n", "line 1: .*--header 0"),
        ("name;price, EUR\nx;1,5\n", "line 1: .*--delimiter"),
        ("a,b,c\n1,2,3\n4,5", r"t\.csv, line 3: '4,5' has 2 cells, not 3"),
        ("a,b\nr1,1,2\nr2,3,4\n", "line 2: .* has 3 cells, not 2"),
        ('a,b\n1,x\n2,"cut\n3,y\n', "lines 3 to 4: a quoted cell is cut"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    with pytest.raises(SourceError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("option", ["delimiter", "decimal", "encoding", "header"])
def test_a_wrong_option_is_named(tmp_path, option):
    with pytest.raises(OptionError, match=option):
        read(tmp_path, CLEAN, **{option: "wrong"})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "a,b\n1,x\nbad\n\n3,z\n4"),
        ("t.jsonl", '\n{"a": 1, "b": "x"}\n[2]\n\n{"a": 3, "b": "z"}\n{"a": 4'),
    ],
)
def test_skip_lists_the_bad_rows(tmp_path, name, content):
    dataset, done = read(tmp_path, content, name, on_error="skip")
    assert stored(dataset) == [{"a": 1, "b": "x"}, {"a": 3, "b": "z"}]
    assert [s["__key__"] for s in samples(dataset)] == ["000000000", "000000002"]
    assert [p.where for p in done.skipped] == [f"{tmp_path / name}, line {n}" for n in (3, 6)]


def test_json_lines_keep_values_of_any_shape(tmp_path):
    content = (
        '\ufeff{"n": 1, "o": {"a": []}, "mixed": 1, "big": 18446744073709551616, "e": {}}\r\n'
        '{"n": NaN, "o": {"a": [2], "b": "x"}, "mixed": {"k": ["1"]}, "late": true}\r\n'
    )
    dataset, _ = read(tmp_path, gzip.compress(content.encode()), "t.jsonl.gz")
    assert [list(row.values()) for row in stored(dataset)] == [
        [1.0, {"a": [], "b": None}, 1, 2**64, {}, None],
        ["NaN", {"a": [2], "b": "x"}, {"k": ["1"]}, None, None, True],
    ]
    table = restored(dataset)
    assert table["mixed"].to_pylist() == ["1", '{"k":["1"]}']
    assert table["o"].type == pa.struct({"a": pa.list_(pa.int64()), "b": pa.string()})


def test_a_long_cell_is_read_and_the_programs_own_limit_stays(tmp_path):
    limit = csv.field_size_limit()
    dataset, _ = read(tmp_path, f"a,b\n1,{'x' * (limit + 1)}\n")
    assert dataset.index()["b_length"].to_pylist() == [csv.field_size_limit() + 1] == [limit + 1]


def test_a_json_document_is_not_taken_for_lines(tmp_path):
    with pytest.raises(SourceError, match=r"line 1: .*one whole object on each line"):
        read(tmp_path, '{\n"rows": {"b":\n{"a": 1}\n}}\n', "t.json", on_error="skip")


@pytest.mark.parametrize(
    "content",
    [
        '{"lines": [{"a": 1}, {"a": 2}]}',
        '{"version": "1",\n "data": [{"a": 1},\n{"a": 2}], "n": 2}\n',
    ],
)
def test_records_under_one_key_are_the_rows(tmp_path, content):
    assert restored(read(tmp_path, content, "t.json")[0])["a"].to_pylist() == [1, 2]


@pytest.mark.parametrize("rest", [', "test": [{"a": 2}]}', ""], ids=["more records", "cut"])
def test_records_under_a_further_key_are_not_lost(tmp_path, rest):
    with pytest.raises(SourceError, match="more follows the array"):
        read(tmp_path, '{"train": [{"a": 1}]' + rest, "t.json")


@pytest.mark.parametrize("row", ["Total,,1235.75,1203,,", ',Grand total:,"$1,235.75",3 items,-,'])
def test_a_last_row_of_totals_stops_the_conversion_until_it_is_dropped(tmp_path, row):
    for ending in ("\n,,,,,\n", "\nPrices of March\n"):
        with pytest.raises(SourceError, match=r"line 6 looks like a row of totals.*--totals drop"):
            read(tmp_path, CLEAN + row + ending, on_error="skip")
    clean = read(tmp_path, CLEAN)[0]
    for content in (CLEAN + row, CLEAN):
        dropped, done = read(tmp_path, content, totals="drop")
        assert (samples(dropped), dropped.metadata) == (samples(clean), clean.metadata)
        assert done.notes == []


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("name,n\nShell,1\nTotal,2\n", {"totals": "keep"}),
        ("name,n\nTotal,2\nShell,1\n", {}),
        ("name,seat,n\nShell,London,1\nTotal,Paris,2\n", {}),
        ("name\nShell\nTotal\n", {}),
    ],
)
def test_a_sample_may_be_named_total(tmp_path, content, options):
    dataset, _ = read(tmp_path, content, **options)
    assert sorted(row["name"] for row in stored(dataset)) == ["Shell", "Total"]
    assert len(list(rows_of(open_storage(tmp_path), "t.csv", Options()))) == 2


def test_labels_that_look_alike_and_totals_get_a_note(tmp_path):
    content = "y,n,m\ncaf\u00e9,?,a\n cafe\u0301 ,1,b\nCaf\u00e9.,2,c\nTotal,3,all\n"
    dataset, done = read(tmp_path, content, label_column="y")
    assert dataset.metadata["classes"] == ["Caf\u00e9.", "Total", "caf\u00e9"]
    assert [sample["cls"] for sample in samples(dataset)] == [b"2", b"2", b"0", b"1"]
    totals, text, alike = done.notes
    assert "line 5 looks like a row of totals" in totals
    assert "line 2 has '?'" in text
    assert "'Caf\u00e9.', 'caf\u00e9'" in alike
