"""The core packs and gathers table rows as NumPy does, and declines spans that leave a block."""

import numpy as np
import pytest

from shards import native


@pytest.mark.parametrize("seed", range(20))
def test_records_come_back_as_the_rows_that_were_packed(seed):
    chance = np.random.default_rng(seed)
    rows, widths = int(chance.integers(1, 200)), chance.choice([0, 1, 3, 4, 7, 8, 13, 32, 70], 5)
    columns = [chance.integers(0, 256, (rows, width), np.uint8) for width in widths]
    packed = bytearray(rows * widths.sum())
    assert native.core.write_records(tuple(columns), rows, packed, 0)
    assert packed == np.hstack(columns).tobytes()

    places = chance.integers(0, rows, 50)
    blocks, starts = (packed,) * 50, (places * widths.sum()).tobytes()
    outputs = tuple(np.empty((50, width), np.uint8) for width in widths)
    owners = np.ones(50, np.int64).tobytes()
    assert native.core.gather_records((None, packed), starts, None, outputs, owners)
    assert all((out == own[places]).all() for out, own in zip(outputs, columns, strict=True))

    sizes = chance.integers(0, widths.sum() + 1, 50)
    joined = np.empty(sizes.sum(), np.uint8)
    assert native.core.gather_records(blocks, starts, sizes.tobytes(), (joined,))
    spans = zip(places * widths.sum(), sizes, strict=True)
    assert joined.tobytes() == b"".join(packed[start:][:size] for start, size in spans)


@pytest.mark.parametrize(
    ("block", "starts", "sizes", "room"),
    [
        (b"abcd", [3], None, 2),
        (b"abcd", [-1], None, 2),
        (b"abcd", [2**63 - 1], None, 2),
        (b"abcd", [0, 0], None, 2),
        (None, [0], None, 2),
        (b"abcd", [0], [3], 2),
        (b"abcd", [0], [1], 2),
        (b"abcd", [0], [-1], 0),
        (b"abcd", [1], [2**63 - 1], 2),
    ],
)
def test_spans_that_do_not_fit_are_declined(block, starts, sizes, room):
    given = sizes and np.array(sizes).tobytes()
    outputs = (np.empty(room, np.uint8),)
    assert not native.core.gather_records((block,), np.array(starts).tobytes(), given, outputs)


@pytest.mark.parametrize("owners", [[1], [-1], [0, 0], []])
def test_owners_that_are_no_block_are_declined(owners):
    owners, outputs = np.array(owners, np.int64).tobytes(), (np.empty(2, np.uint8),)
    assert not native.core.gather_records((b"abcd",), bytes(8), None, outputs, owners)


def test_columns_that_do_not_divide_into_rows_are_declined():
    assert not any(native.core.write_records((b"abc",), n, bytearray(9), 0) for n in (2, 0, -1))
    with pytest.raises(TypeError):
        native.core.write_records((b"ab", None), 2, bytearray(9), 0)


def test_records_are_written_only_within_their_buffer():
    columns, out = (np.array([1, 2], np.uint8), np.array([3, 4], np.uint8)), bytearray(5)
    assert native.core.write_records(columns, 2, out, 1) and out == bytes([0, 1, 3, 2, 4])
    for rows, at in [(2, 2), (2, -1), (2, 6), (3, 0)]:
        assert not native.core.write_records(columns, rows, out, at)
