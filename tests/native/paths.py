"""Running the same input through the compiled core and through the Python path."""

import io
from functools import partial
from unittest import mock

import numpy as np
from PIL import Image

from shards import ShardsError, native
from shards.format import codecs, columns, keys, tar
from shards.reader.transform.decode import pixels


def on_both_paths(function, *arguments):
    """What the function gives with the core and without it. An error is given as its message."""

    def outcome():
        try:
            return function(*arguments)
        except ShardsError as error:
            return f"{type(error).__name__}: {error}"

    with_core = outcome()
    with mock.patch.object(native, "core", None):
        return with_core, outcome()


def random_samples(chance):
    """Samples with odd keys, fields that come and go, and values around every limit of size."""
    alphabet = chance.choice(["ab01", "ab.%/é猫_\\\n"])
    fields = ["bin", "cls", "jpg", "mask.png", "png", "txt", "é"]
    usual = chance.sample(fields, chance.randint(1, 4))
    samples = []
    for n in range(chance.randint(1, 12)):
        key = "".join(chance.choices(alphabet, k=chance.choice([1, 5, 5, 5, 5, 95, 300]))) + str(n)
        own = usual if chance.random() < 0.8 else chance.sample(fields, chance.randint(1, 7))
        sizes = [0, 1, 30, 511, 512, 513, 768, 769, 40_000]
        values = {field: chance.randbytes(chance.choice(sizes)) for field in sorted(own)}
        samples.append({"__key__": key, **values})
    return samples


def packed(samples):
    fields = [tuple(sample)[1:] for sample in samples]
    contents = [codecs.encode(f, s[f]) for s, own in zip(samples, fields, strict=True) for f in own]
    return tar.pack_samples(keys.escaped([s["__key__"] for s in samples]), fields, contents)


def scanned_samples(raw, count, rows, wanted=None):
    block = columns.scan(raw, count, np.array(rows), partial(columns.select, wanted))
    found = columns.gather([block] * len(rows), np.arange(len(rows)), release=True)
    return columns.samples_of(*found)


def random_jpeg(chance, largest=200):
    """Smooth colours with some noise, saved in one of the ways that the format allows."""
    size = chance.randint(1, largest), chance.randint(1, largest)
    noise = np.random.default_rng(chance.getrandbits(32))
    coarse = Image.fromarray(noise.integers(0, 256, (9, 9, 3), np.uint8)).resize(size)
    grain = noise.integers(-9, 9, (size[1], size[0], 3))
    image = Image.fromarray((np.asarray(coarse) + grain).clip(0, 255).astype(np.uint8))
    options = {
        "quality": chance.choice([30, 75, 100]),
        "subsampling": chance.choice([0, 1, 2]),
        "progressive": chance.random() < 0.25,
        "optimize": chance.random() < 0.5,
        "restart_marker_blocks": chance.choice([0, 0, 1, 7]),
    }
    if chance.random() < 0.4:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = chance.randint(0, 9)
    file = io.BytesIO()
    image.convert(chance.choice(["RGB", "RGB", "L"])).save(file, "JPEG", **options)
    return file.getvalue()


def random_framing(chance):
    """A box anywhere in an image of any size, and a size from far smaller to far larger."""
    across, down = sorted([chance.random(), chance.random()]), sorted([chance.random(), 1.0])
    if chance.random() < 0.5:
        across, down = down, across
    if chance.random() < 0.2:
        across = down = [0, 1]
    size = tuple(chance.choice([1, 3, 8, 17, 64, 150]) for _ in range(2))
    return lambda h, w: ((across[0] * w, down[0] * h, across[1] * w, down[1] * h), size)


def cropped(data, framing, bicubic=False):
    image = pixels.EncodedImage(data)
    box, size = framing(*image.size)
    out = np.empty((3, *size), np.uint8)
    image.cut(pixels.whole_box(box, *image.size), out, False, bicubic)
    return out.astype(int)
