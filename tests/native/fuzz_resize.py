"""Any box within an image is resized alike by vector code and plain C. Any other is refused."""

import math
import random

import numpy as np
import pytest

from shards import native


def random_span(chance, side):
    """Two places, which are often whole, at an edge, or closer than any pixel."""
    start = chance.choice([0, side - 1, chance.randrange(side), chance.uniform(0, side)])
    stops = [side, chance.uniform(start, side), math.nextafter(start, side), min(start + 1, side)]
    return start, chance.choice(stops)


def case(seed):
    chance = random.Random(seed)
    height, width = chance.choice([1, 2, 3, 17, 90]), chance.choice([1, 2, 15, 16, 17, 64, 900])
    height, width = chance.choice([(height, width), (width, height)])
    image = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    image[..., 0] = 255  # The weights add up to one, so this colour must stay as it is.
    (left, right), (top, bottom) = random_span(chance, width), random_span(chance, height)
    box = [left, top, right, bottom]
    if chance.random() < 0.2:
        box[chance.randrange(4)] = chance.choice([-1e-9, 901, 1e300, math.nan, -math.inf])
    size = chance.choices([1, 2, 7, 8, 9, 31, 130], k=2)
    vector, plain = (np.zeros((3, *size), np.uint8) for _ in range(2))
    if not (0 <= box[0] < box[2] <= width and 0 <= box[1] < box[3] <= height):
        with pytest.raises(ValueError, match="within"):
            native.core.resize(image, tuple(box), vector)
        return "refused"
    bicubic = chance.random() < 0.5
    padded = np.concatenate([image, image[..., :1]], 2)[..., :3]
    planes = np.ascontiguousarray(image.transpose(2, 0, 1)).transpose(1, 2, 0)
    laid_out = chance.choice([image, padded, planes, image[::-1, ::-1].copy()[::-1, ::-1]])
    native.core.resize(laid_out, tuple(box), vector, True, bicubic)
    native.core.resize(image, tuple(box), plain, False, bicubic)
    np.testing.assert_array_equal(vector, plain)
    assert (plain[0] == 255).all()
    return "resized"
