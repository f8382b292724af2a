"""`--max-side` and `--quality`, for any format: the main image, and what must line up with it."""

import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from shards.errors import OptionError, SampleError, SourceError
from shards.format import bands, codecs, images, label_maps, media, pixel_inputs
from shards.format.geometry import positions
from shards.format.geometry.window import Window

from ..jobs.tasks import Item, Make, Problem, Record
from ..options import Options
from ..output.columnar_shard import RowBlock
from ..output.media_fields import Picture
from ..source import Split, picture
from . import reencoding

_ADVICE = "Leave out --max-side, and resize both while training."
# An item's size estimate shrinks by at most this, since it may hold more than images.
_MOST_SHRINKING = 16
_SIDES = ("height", "width")


def with_scaling(split: Split, options: Options) -> Split:
    """Return the split with its images resized or re-encoded as the options ask."""
    if options.max_side is None and options.quality is None:
        return split
    if options.max_side is not None and pixel_inputs.described_in(split.metadata):
        raise OptionError(
            "--max-side cannot go with chats whose tokens were counted for their images' sizes. "
            "Convert them with a processor that takes smaller images."
        )
    masks = label_maps.fields_in(split.metadata)
    make = _Scaling(split.make, options.max_side, options.quality, masks)
    return replace(split.with_each_item(partial(_scaled_item, options.max_side)), make=make)


def _scaled_item(max_side: int | None, item: Item) -> Item:
    """Estimate an item's size after shrinking, and add its location to its value for errors."""
    size = item.size
    if max_side is not None and (guess := item.samples * (max_side**2 // 3 + 3072)) < size:
        pickled_bytes = len(pickle.dumps(item.value))  # A task's items are all in memory at once.
        size = min(size, max(guess, size // _MOST_SHRINKING, pickled_bytes // 2))
    return item._replace(size=size, value=(item.where, item.value))


@dataclass(frozen=True)
class _Scaling:
    make: Make
    max_side: int | None
    quality: int | None
    masks: Sequence[str]

    def __call__(self, located_value: tuple[str, Any]) -> Iterator[Record | Problem]:
        where, value = located_value
        for made in self.make(value):
            assert not isinstance(made, RowBlock)  # A columnar source takes no --max-side.
            if not isinstance(made, Problem):
                name = f"sample {made[0].get('__key__')!r:.200}"
                try:
                    made = self._scale_sample(*made)
                except (SampleError, SourceError) as error:
                    made = Problem(where, f"{name}: {error}")
                except OptionError as error:  # Skipping would leave out every large image.
                    raise OptionError(f"{where}, {name}: {error}. {_ADVICE}") from None
            yield made

    def _scale_sample(self, sample: Mapping[str, Any], columns: Mapping[str, Any] | None) -> Record:
        scaled, windows = dict(sample), []
        if isinstance(listed := sample.get(media.IMAGE.plural), list):
            shrunk = [self._scale_image(images.MAIN, each) for each in listed]
            scaled[media.IMAGE.plural] = [value for _, value, _ in shrunk]
            windows += [window for _, _, window in shrunk]
        if field := media.IMAGE.main_field(sample):
            name, value, window = self._scale_image(field, sample[field])
            if name != field:
                del scaled[field]
            windows.append(window)
            if not window.changes_nothing:
                others = {f: v for f, v in scaled.items() if f != field and f not in self.masks}
                _refuse_other_images(others, window)
                for mask in scaled.keys() & self.masks:
                    scaled[mask] = _scale_mask(mask, codecs.encode(mask, scaled[mask]), window)
                sides = dict(zip(_SIDES, window.size, strict=True))
                columns = {name: sides.get(name, each) for name, each in (columns or {}).items()}
            scaled[name] = value
        if all(window.changes_nothing for window in windows):
            return scaled, columns
        changes = positions.moved(_decode_annotations(scaled), windows)
        scaled |= {field: _encode_annotations(field, value) for field, value in changes.items()}
        if columns:
            others = {name: value for name, value in columns.items() if name not in _SIDES}
            columns = {**columns, **positions.moved(others, windows)}
            if bands.COLUMN in columns and isinstance(table := changes.get("json"), dict):
                found = bands.of_table(table, *windows[-1].size[::-1])  # A thin band can close.
                columns[bands.COLUMN] = found is not None
        return scaled, columns

    def _scale_image(self, field: str, given: Any) -> tuple[str, Any, Window]:
        """Return the field and the value to store an image as, and the window that resized it."""
        old = given if isinstance(given, Picture) else picture(codecs.encode(field, given))
        size = reencoding.size_within(old.header, self.max_side)
        window = Window.resizing((old.header.height, old.header.width), (size[1], size[0]))
        if window.changes_nothing and self.quality is None:
            return field, given, window
        new = reencoding.reencode(old, size, self.quality)
        if isinstance(given, Picture):
            return field, new, window
        return _field_for_format(field, old, new), new.data, window


def _decode_annotations(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Decode the fields that may hold positions, as a reader would."""
    values = {}
    for field, value in sample.items():
        if not (field.startswith("__") or media.of_field(field) or field in media.BY_PLURAL):
            with suppress(Exception):  # It is a pickle, or is stored although nothing can read it.
                values[field] = codecs.decode(field, codecs.encode(field, value))
    return values


def _encode_annotations(field: str, value: Any) -> bytes:
    """Encode a field.

    COCO's polygons go to msgspec, since the usual JSON encoder is slow on them.
    """
    if field == "json" and isinstance(value, dict) and "annotations" in value:
        return msgspec.json.encode(value)
    return codecs.encode(field, value)


def _scale_mask(field: str, data: bytes, window: Window) -> bytes:
    labels = label_maps.decode(data)
    if labels.shape != window.image:
        raise SampleError(f"its mask {field!r} has another size than its image")
    return label_maps.encode(window.cut(labels))


def _refuse_other_images(others: Mapping[str, Any], window: Window) -> None:
    """Refuse a second image or a map. It could be a mask, whose values must not be blended."""
    for field, value in others.items():
        is_map = field.endswith("npy") and {*window.image} <= {*_npy_shape(field, value)}
        if is_map or images.is_image(field):
            raise OptionError(f"its field {field!r} would no longer line up with the smaller image")


def _npy_shape(field: str, value: Any) -> tuple[int, ...]:
    file = io.BytesIO(codecs.encode(field, value))
    try:
        np.lib.format.read_magic(file)
        return np.lib.format.read_array_header_1_0(file)[0]
    except ValueError:
        return ()


def _field_for_format(field: str, old: Picture, new: Picture) -> str:
    """Return the field's name, with a new extension if the image's format has changed."""
    stem, dot, extension = field.rpartition(".")
    if extension.lower() == images.MAIN or old.header.extension == new.header.extension:
        return field
    return f"{stem}{dot}{new.header.extension}"
