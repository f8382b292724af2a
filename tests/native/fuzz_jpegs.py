"""A damaged JPEG gives pixels, or the same error, on both paths."""

import random

from shards import native
from shards.reader.transform.decode import pixels
from tests.native import paths
from tests.native.fuzz import damaged


def case(seed):
    chance = random.Random(seed)
    whole = paths.random_jpeg(chance, 120)
    markers = [at for at in range(len(whole) - 1) if whole[at] == 0xFF and whole[at + 1]]
    places = [at + n for at in markers[:12] for n in range(20)]
    places = chance.choice([places, range(len(whole))])
    pieces = [
        b"\0",
        b"\1",
        b"\x41",
        b"\xff",
        b"\xff\xd9",
        b"\xff\xd3",
        b"\xff\xc4",
        b"\xc2",
        b"\xc3",
    ]
    data = damaged(chance, whole, places, pieces)
    header = native.core.jpeg_header(data)
    if header is None or header[0] * header[1] > 4_000_000:  # Both would only run Pillow, or long.
        return "declined"
    for function, *more in [
        (paths.cropped, paths.random_framing(chance), seed % 2),
        (pixels.decode,),
    ]:
        ours, python = paths.on_both_paths(function, data, *more)
        if isinstance(ours, str) or isinstance(python, str):
            assert str(ours) == str(python)
        else:  # Garbage may overflow differently in two builds of libjpeg.
            assert ours.shape == python.shape
    return "refused" if isinstance(ours, str) else "read"
