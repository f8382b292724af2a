"""The core's encoder, packer and scanner, with the Python path and tarfile as the oracles."""

import io
import random
import sys
import tarfile
from functools import partial

import numpy as np
import pytest

from shards import Dataset, Writer
from shards.errors import SampleError
from shards.format import blocks, columns, keys, tar
from shards.writer.output.encoding import Encoder
from tests.native import fuzz_blocks
from tests.native.paths import on_both_paths, packed, random_samples, scanned_samples

EVERYTHING = partial(columns.select, None)


def test_both_paths_pack_the_same_bytes_and_tarfile_reads_them(core):
    for seed in range(300):
        samples = random_samples(random.Random(seed))
        ours, python = on_both_paths(packed, samples)
        assert ours == python
        with tarfile.open(fileobj=io.BytesIO(ours + tar.END_MARKER)) as oracle:
            assert [(m.name, oracle.extractfile(m).read()) for m in oracle] == [
                (f"{keys.escape(sample['__key__'])}.{field}", sample[field])
                for sample in samples
                for field in list(sample)[1:]
            ]
    assert len(core.pack_block(("a",), (("txt",),), (b"x",), bytes(512))) == 1024


def test_both_paths_encode_the_same_values():
    values = [0, 7, -1, 2**63 - 1, -(2**63), 2**63, True, 1.5, "", "7", "é猫", "\ud800", b"8", None]

    def encoded(field, value):
        encoder = Encoder()
        encoder.encode({"__key__": "first", field: b"1"}, None)
        result = encoder.encode({"__key__": "a", field: value}, None)
        return result.contents, result.size, result.cls

    for field in ("cls", "count", "txt", "bin", "json", "id"):
        for value in values:
            ours, python = on_both_paths(encoded, field, value)
            assert ours == python


def test_both_paths_write_the_same_dataset_and_refuse_the_same_samples(tmp_path_factory):
    odd = [
        *({"__key__": key} for key in ("7", "590", "é.", "", "\ud800", "k" * 4097, 5)),
        *({"cls": label} for label in (b"3", b"x", "4", True, 2**63, -(2**63))),
        *({"txt": text} for text in (b"bytes", "\ud800", None, "x" * 30_000)),
        {"json": b"[" * 300},
        {"more": "x"},
    ]

    def written():
        folder, refusals = tmp_path_factory.mktemp("plain"), []
        with Writer(folder, block_size=20_000, shard_size=90_000) as writer:
            writer._publication.keys._limit = 50  # So that most keys are known only by hashes.
            for n in range(1200):
                sample = {"__key__": str(n), "txt": "text" * (n % 200), "cls": n % 7}
                sample |= odd[(n - 600) // 30 % len(odd)] if n >= 600 and not n % 30 else {}
                try:
                    writer.write(sample, {"n": n} if n % 100 == 5 else None)
                except SampleError as error:
                    refusals.append(str(error))
        files = {path.name: path.read_bytes() for path in folder.glob("shard-*")}
        return files, Dataset(folder).index(), refusals

    ours, python = on_both_paths(written)
    assert ours == python and sum("is repeated" in each for each in ours[2]) == 3


def test_the_core_decodes_text_and_numbers_as_python_does_or_declines(core):
    numbers, texts = [b"0", b"007", b"9" * 18], [b"", b"a\0", "é猫".encode()]
    assert core.decode_plain(numbers, int) == list(map(int, numbers))
    assert core.decode_plain(texts, str) == list(map(bytes.decode, texts))
    for unusual in (b"", b"-1", b" 1", b"1_0", b"9" * 19, "1"):
        assert core.decode_plain([b"1", unusual], int) is None
    assert core.decode_plain([b"\xff"], str) is core.decode_plain(numbers, None) is None


def test_both_paths_make_the_same_dicts_of_columns(core):
    found = {"__key__": ["a", "b"], "txt": [columns.MISSING, None], "cls": [1, 2]}
    ours, python = on_both_paths(columns.samples_of, found, True)
    assert str(ours) == str(python) and list(ours[0]) == ["__key__", "cls"]
    for wrong in ({"cls": [1]}, {"cls": (1, 2)}, {5: [1, 2]}):
        assert core.samples_of(found | wrong, None) is None


def test_a_range_of_a_file_is_read_whole_or_declined(core, tmp_path):
    (path := tmp_path / "é").write_bytes(b"0123456789")
    assert core.read_range(str(path), 3, 7) == b"3456789"
    wrong = [(path, 3, 8), (path, -1, 1), (path, 0, -1), (tmp_path, 0, 1), (path / "no", 0, 1)]
    for name, start, size in [*wrong, ("\0", 0, 1), (path, 2**64, 1)]:
        assert core.read_range(str(name), start, size) is None


def test_a_large_batch_is_gathered_in_its_order():
    samples = [
        {"__key__": str(n), **{f"f{k}": b"%d" % n for k in range(n % 11 + 1)}} for n in range(40)
    ]
    block = columns.scan(blocks.pack(samples), 40, np.arange(40), EVERYTHING)
    rows = np.random.default_rng(0).integers(40, size=1100)
    found = columns.gather([block] * len(rows), rows, release=False)
    assert columns.samples_of(*found) == [samples[row] for row in rows]


def test_the_core_scans_all_that_our_writer_makes(core):
    for seed in range(300):
        chance = random.Random(seed)
        samples = random_samples(chance)
        raw, count = packed(samples), len(samples)
        rows = sorted(chance.choices(range(count), k=chance.randint(1, 20)))
        assert core.scan_block(raw, count, np.array(rows), EVERYTHING) is not None
        assert scanned_samples(raw, count, rows) == [samples[row] for row in rows]
        wanted = tuple(chance.sample(["image", "cls", "txt", "png", "none"], chance.randint(0, 3)))
        ours, python = on_both_paths(scanned_samples, raw, count, rows, wanted)
        assert ours == python


def test_small_samples_may_be_followed_by_other_fields_large_values_or_odd_names():
    small = [{"__key__": str(n), "txt": b"%d" % n} for n in range(50)]
    for last in ({}, {"txt": bytes(999)}, {"z": b"1"}, {"z": bytes(2 << 20)}, {"__key__": "é"}):
        samples = [*small, {"__key__": "last", "txt": b""} | last]
        for selector in (EVERYTHING, columns.BriefSelector(columns.select, None)):
            block = columns.scan(packed(samples), 51, np.arange(51), selector)
            found = columns.gather([block] * 51, np.arange(51), release=True)
            assert not isinstance(block, list) and columns.samples_of(*found) == samples


def test_the_start_of_a_block_gives_whole_samples_or_nothing():
    found = 0
    for seed in range(40):
        samples = random_samples(random.Random(seed))
        raw, row = packed(samples), len(samples) // 3
        for size in range(0, min(len(raw), 60_000), 512):
            block = columns.scan_start(raw[:size], np.array([row]), EVERYTHING)
            if block is not None:
                gathered = columns.gather([block], np.array([0]), release=False)
                assert columns.samples_of(*gathered) == [samples[row]]
                found += 1
    assert found > 100


def test_one_batch_gathers_from_scanned_and_declined_blocks():
    samples = [{"__key__": "a", "txt": b"1"}, {"__key__": "b", "bin": bytes(999)}]
    scanned = columns.scan(packed(samples), 2, np.arange(2), EVERYTHING)
    listed = [{"__key__": "c", "txt": b"3"}]
    found = columns.gather([scanned, listed, scanned], np.array([1, 0, 0]), release=True)
    assert columns.samples_of(*found) == [samples[1], {"__key__": "c", "txt": b"3"}, samples[0]]
    assert listed == [None]


def test_a_large_value_is_shared_by_its_repeats_and_leaves_with_them():
    raw = packed([{"__key__": "a", "bin": bytes(9999)}])
    block = columns.scan(raw, 1, np.zeros(3, int), EVERYTHING)
    values = columns.gather([block] * 3, np.arange(3), release=True)[0]["bin"]
    assert values[0] is values[1] is values[2] and sys.getsizeof(block) < 2000
    references = sys.getrefcount(values[0])
    assert references == 4  # The list's three, and the argument.
    with pytest.raises(ValueError, match="released"):
        columns.gather([block], np.arange(1), release=True)


def test_wrong_arguments_are_errors_and_not_crashes(core):
    raw, row = packed([{"__key__": "a", "txt": b"1"}]), np.arange(1)
    block = core.scan_block(raw, 1, row, EVERYTHING)
    for wrong in (-1, 1, 2**62):
        assert core.scan_block(raw, 1, np.array([wrong]), EVERYTHING) is None
    assert core.gather([block, "text"], np.zeros(2, int), None, True) is None
    calls = [
        lambda: core.scan_block(raw, 1, row.astype(np.int32), EVERYTHING),
        lambda: core.scan_block(raw, 1, row, lambda fields: (("a",), (1,))),
        lambda: core.scan_block(raw, 1, row, lambda fields: (("a", "b"), (0,))),
        lambda: core.gather([block], np.array([1]), None, False),
        lambda: core.gather([block], np.array([-1]), None, False),
        lambda: core.gather([block], np.arange(2), None, False),
        lambda: core.pack_block(("a",), (("x", "y"),), (b"",), bytes(512)),
        lambda: core.pack_block(("a",), (("x",),), (b"", b""), bytes(512)),
        lambda: core.pack_block(("a",), (("x",),), ("text",), bytes(512)),
        lambda: core.pack_block(("a",), (("x",),), (b"",), b""),
        lambda: core.encode_plain({}, ("a",), ()),
        lambda: core.add_plain({}, (), (), 1),
    ]
    for call in calls:
        with pytest.raises((TypeError, ValueError, IndexError)):
            call()


def test_a_damaged_block_gives_the_same_samples_or_error_on_both_paths():
    assert set(map(fuzz_blocks.case, range(1500))) == {"read", "refused"}
