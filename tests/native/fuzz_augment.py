"""Every change of an image gives the same bytes in vector code and plain C, or is declined."""

import math
import random

import numpy as np

from shards import native

COLOURS = "brightness contrast saturation hue solarize posterize autocontrast equalize other"
WILD = [0, -1, 255, 256, 1e6, -1e6, 1e7, 1e300, 1e-300, math.nan, math.inf]


def number(chance, least, most):
    return chance.choice(WILD) if chance.random() < 0.1 else chance.uniform(least, most)


def arguments_of(chance):
    radii = chance.choices([0, 1, 1, 4, 4, 11, 255, 256, -1], k=2)
    matrix = [number(chance, -side, side) for side in (1.5, 1.5, 20) * 2]
    return {
        "adjust": (chance.choice(COLOURS.split()), number(chance, -0.5, chance.choice([0.5, 9]))),
        "mirror": (),
        "sharpen": (number(chance, 0, 2),),
        "blur": (*radii, number(chance, 0.1, chance.choice([2, 200]))),
        "warp": (matrix, chance.random() < 0.5, chance.randbytes(chance.choice([0, 3]))),
    }


def case(seed):
    chance, noise = random.Random(seed), np.random.default_rng(seed)
    size = chance.sample([chance.choice([1, 2, 3, 17]), chance.choice([1, 5, 31, 33, 300])], 2)
    least = chance.choice([0, 100, 255])
    image = noise.integers(least, chance.randint(least, 255) + 1, (3, *size), np.uint8)
    declined = 0
    for name, arguments in arguments_of(chance).items():
        vector, plain, function = image.copy(), image.copy(), getattr(native.core, name)
        done = function(vector, *arguments)
        assert function(plain, *arguments, False) == done
        np.testing.assert_array_equal(vector, plain if done else image)
        declined += not done
    tables = noise.integers(0, 99, (3, 256), chance.choice(["u1", "u2", "u4", "u8"]))
    out = np.zeros(image.size + (chance.random() < 0.1), tables.dtype)
    fits = tables.itemsize in (2, 4) and out.size == image.size
    assert native.core.look_up(image, tables, out) == fits
    if fits:
        np.testing.assert_array_equal(
            out, np.take_along_axis(tables, image.reshape(3, -1), 1).ravel()
        )
    return f"{declined} declined"
