"""Records hold their columns' bytes, and a span is either copied as a slice is or declined."""

import random

import numpy as np

from shards import native
from tests.native.fuzz import wrong_number


def case(seed):
    chance, core = random.Random(seed), native.core
    rows = chance.choice([1, 2, 63, 64, 65, 200])
    widths = chance.choices([0, 1, 2, 4, 8, 13, 600], k=chance.randint(1, 5))
    noise = np.random.default_rng(seed)
    columns = tuple(noise.integers(0, 256, (rows, width), np.uint8) for width in widths)
    records, tail = np.hstack(columns).tobytes(), chance.randbytes(chance.randint(0, 9))
    block = records + tail

    out = bytearray(len(records) + 2)
    at = chance.choice([1, wrong_number(chance, 2)])
    assert core.write_records(columns, rows, out, at) == (0 <= at <= 2)
    assert out == (bytes(at) + records + bytes(2 - at) if 0 <= at <= 2 else bytes(len(out)))
    if (count := wrong_number(chance, rows)) < 1 or any(own.size % count for own in columns):
        assert not core.write_records(columns, count, out, 0)

    width, is_ragged = sum(widths), chance.random() < 0.5
    starts = [chance.randrange(rows) * width for _ in range(chance.randint(1, 40))]
    sizes = [chance.randint(0, width) if is_ragged else width for _ in starts]
    shapes = [sum(sizes)] if is_ragged else [(len(starts), own) for own in widths]
    outputs = tuple(np.zeros(shape, np.uint8) for shape in shapes)
    if chance.random() < 0.5:
        numbers = chance.choice([starts, sizes]) if is_ragged else starts
        numbers[chance.randrange(len(starts))] = wrong_number(chance, len(block) - width)
    spans = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
    fits = all(0 <= span.start <= span.stop <= len(block) for span in spans)
    fits &= sum(sizes) == sum(own.size for own in outputs)
    given = np.array(starts).tobytes(), np.array(sizes).tobytes() if is_ragged else None
    assert core.gather_records((block,) * len(starts), *given, outputs) == fits
    assert not fits or np.hstack(outputs).tobytes() == b"".join(block[span] for span in spans)
    return "gathered" if fits else "declined"
