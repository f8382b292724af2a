"""Deciding whether masks hold labels or colours, and which label each colour gets."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from shards.errors import SampleError, SourceError
from shards.storage import Storage

from . import mask_pixels, paired
from .mask_pixels import Colours

T = TypeVar("T")

_GREYS = {0x010101 * value: value for value in range(256)}


def find(storage: Storage, masks: Sequence[str]) -> tuple[Colours, bool]:
    """Return the labels of the masks' colours, and whether they had to be made up."""
    probes = [
        image for _, image in _inspect_masks(storage, paired.probes(masks), mask_pixels.decode)
    ]
    if any(map(mask_pixels.is_coloured, probes)):
        return _number_colours(_used_colours(storage, masks)), True
    if all(image.mode == "L" for image in probes):
        return Colours(_GREYS), False  # An optimiser may have given some a palette of greys.
    if not any(image.mode == "P" for image in probes):
        return Colours({}), False
    # Any one file may have its palette in another order.
    palettes = dict(_inspect_masks(storage, masks, mask_pixels.palette_of))
    counts = Counter(palettes.values())
    if len(counts) == 1:
        return Colours({}), False
    with_palette = [name for name, palette in palettes.items() if palette is not None]
    found = _inspect_masks(
        storage, with_palette, lambda data: mask_pixels.palette_in_use(mask_pixels.decode(data))
    )
    shown = {pair for _, colours in found for pair in colours.items()}
    indices = {colour: index for index, colour in shown}
    if None in counts and indices.keys() <= _GREYS.keys() and counts[None] > len(with_palette):
        return Colours(_GREYS), False
    if len(dict(shown)) == len(shown):  # No index has two colours.
        return Colours(indices if len(indices) == len(shown) else {}), False
    used = _used_colours(storage, masks)
    usual, count = counts.most_common(1)[0]
    if usual is not None and 2 * count > len(masks):
        entries = [int.from_bytes(usual[at : at + 3], "little") for at in range(0, len(usual), 3)]
        meant = {(index, colour) for index, colour in enumerate(entries)} & shown
        labels = {colour: index for index, colour in meant}
        if labels.keys() == used and len(labels) == len(meant):
            return Colours(labels, has_greys=True), False
    return _number_colours(used), True


def _number_colours(used: set[int]) -> Colours:
    order = sorted(used, key=lambda colour: colour.to_bytes(3, "little"))
    return Colours({colour: label for label, colour in enumerate(order)}, has_greys=True)


def _used_colours(storage: Storage, masks: Sequence[str]) -> set[int]:
    used: set[int] = set()
    for name, found in _inspect_masks(
        storage, masks, lambda data: mask_pixels.colours_of(mask_pixels.decode(data))
    ):
        used |= found
        if len(used) > mask_pixels.MOST_COLOURS:
            raise SourceError(
                f"The masks up to {storage.url(name)} have over {mask_pixels.MOST_COLOURS:,} "
                "colours, too many for classes. Export them as labels, or give --format images."
            )
    return used


def _inspect_masks(
    storage: Storage, masks: Sequence[str], inspect: Callable[[bytes], T]
) -> Iterator[tuple[str, T]]:
    """Yield what `inspect` finds in each mask. A bad one is reported when its sample is made."""

    def attempt(name: str) -> list[T]:
        with suppress(SampleError):
            return [inspect(storage.read(name))]
        return []

    for name, found in paired.inspect_files(storage, masks, attempt):
        if isinstance(found, list) and found:
            yield name, found[0]
