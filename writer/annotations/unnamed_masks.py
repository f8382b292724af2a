"""Masks whose names do not call them that, such as `a_matte.png` or `outlines/a.png`.

A few images are compared with the files that are named like them. Where one of those looks like a
mask, the words in which the two paths differ say which other files are masks, and of which images.
"""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from shards.errors import SampleError
from shards.format import images, label_maps
from shards.storage import Storage

from ..files import names
from . import mask_pairs, mask_pixels, paired

_WORD = re.compile(r"\d+|[^\W\d_]+")
_MOST_NAMESAKES = 6  # An image and a mask in each of three splits.
_MATTE_SHARE = 0.8  # At least this share of a matte's pixels are black or white.


def pair_up(storage: Storage, listed: Sequence[str]) -> mask_pairs.Pairs | None:
    """Pair these files, if at least half of the images are photos and their masks."""
    few = filter(names.is_image, [*listed[:2], *paired.probes(listed), *listed[-2:]])
    exact = [name for name in few if not mask_pairs.is_jpeg(name)]
    lines = "\n".join(listed).lower() + "\n" if exact else ""
    for mask in dict.fromkeys(exact[:2] + exact[-2:]):
        for image in _namesakes(mask, listed, lines):
            if not _is_mask_of(storage, image, mask):
                continue
            files = list(filter(names.is_image, listed))
            pairs = _pairs_like(image, mask, files)
            probes = ((i, pairs.masks[i][label_maps.FIELD]) for i in paired.probes([*pairs.masks]))
            if 4 * len(pairs.masks) >= len(files) and _are_masks(storage, list(probes)):
                return pairs
    return None


def _words(name: str) -> list[str]:
    return _WORD.findall(names.folded(names.stem(name)))


def _namesakes(name: str, listed: Sequence[str], lines: str) -> list[str]:
    """Find the images whose names have this one's numbers, or else its first or last word."""
    words = _words(posixpath.basename(name))
    numbers = [word for word in words if word.isdecimal()]
    for wanted in filter(None, [numbers] if numbers else [words[:1], words[-1:]]):
        near = (
            n for n in _files_with_word(max(wanted, key=len), listed, lines) if names.is_image(n)
        )
        alike = (n for n in near if n != name and {*wanted} <= {*_words(posixpath.basename(n))})
        if 0 < len(found := list(islice(alike, _MOST_NAMESAKES))) < _MOST_NAMESAKES:
            return found
    return []


def _files_with_word(word: str, listed: Sequence[str], lines: str) -> Iterator[str]:
    """Yield the files with a word in their base names. One search of `lines` is quick."""
    number = at = 0
    for match in re.finditer(rf"{word}(?<!\d{word})(?!\d)[^/\n]*\n", lines):
        number, at = number + lines.count("\n", at, match.start()), match.start()
        yield from listed[number : number + 1]


def _pairs_like(image: str, mask: str, files: Sequence[str]) -> mask_pairs.Pairs:
    """Find all pairs whose paths differ as these two do."""
    of_images, of_masks = {*_words(image)} - {*_words(mask)}, {*_words(mask)} - {*_words(image)}
    photos, masks = {}, {}
    for name in files:
        words = _words(name)
        is_mask = (
            names.extension(name) == names.extension(mask)
            and of_masks.issubset(words)
            and not (of_images and of_images.issubset(words))
        )
        rest = tuple(word for word in words if word not in of_images and word not in of_masks)
        if is_mask:
            masks[name] = rest
        else:
            photos[rest] = name
    pairs = mask_pairs.Pairs({}, [], {}, [])
    for name, rest in masks.items():
        if rest in photos and photos[rest] not in pairs.masks:
            pairs.masks[photos[rest]] = {label_maps.FIELD: name}
        else:
            pairs.orphans[name] = "it is a mask, but no image of its own has its name"
    pairs.bare.extend(name for name in files if name not in masks and name not in pairs.masks)
    return pairs


def _are_masks(storage: Storage, probes: list[tuple[str, str]]) -> bool:
    """Whether most probed pairs are an image and its mask, so that one odd file decides nothing."""
    return sum(_is_mask_of(storage, *pair) for pair in probes) > 0.8 * len(probes)


def _is_mask_of(storage: Storage, image: str, mask: str) -> bool:
    """Whether `mask` has few colours or is a matte, and `image` has its size and far more."""
    with suppress(SampleError):
        shown = mask_pixels.decode(storage.read(mask))
        count = len(mask_pixels.colours_of(shown))
        is_matte = shown.mode == "L" and np.isin(np.asarray(shown), (0, 255)).mean() > _MATTE_SHARE
        if count <= mask_pixels.FEW_COLOURS or is_matte:
            photo = images.decode(storage.read(image))
            fewest = max(mask_pixels.FEW_COLOURS, 8 * count)
            return sorted(photo.size) == sorted(shown.size) and photo.getcolors(fewest) is None
    return False
