"""A damaged block gives the same samples, or the same error, on both paths."""

import random

import numpy as np

from shards.format import columns
from tests.native import paths
from tests.native.fuzz import damaged


def case(seed):
    chance = random.Random(seed)
    samples = paths.random_samples(chance)
    whole = paths.packed(samples)
    headers = [at for at in range(0, len(whole), 512) if whole[at + 257 : at + 262] == b"ustar"]
    offsets = [*range(20), 99, *range(124, 136), 156, 257, 263, 345, *range(512, 524)]
    places = [header + offset for header in headers for offset in offsets]
    pieces = [b"\0", b".", b"%", b"%2", b"%FF", b"x", b"L", b"7" * 11, b"\x80\xff", b".__key__\0"]
    raw = damaged(chance, whole, places, pieces)
    rows = sorted(chance.choices(range(len(samples)), k=chance.randint(1, 12)))
    ours, python = paths.on_both_paths(paths.scanned_samples, raw, len(samples), rows)
    assert ours == python
    start = raw[: chance.randint(0, len(raw)) // 512 * 512]
    columns.scan_start(start, np.array(rows), lambda fields: columns.select(None, fields))
    return "refused" if isinstance(ours, str) else "read"
