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
_MOST_SHRINKING = 16  # Of an item's estimate: it may hold more than images.
_SIDES = ("height", "width")


def applied(split: Split, options: Options) -> Split:
    """The split with its images as the options ask."""
    if options.max_side is None and options.quality is None:
        return split
    if options.max_side is not None and pixel_inputs.described_in(split.metadata):
        raise OptionError(
            "--max-side cannot go with chats whose tokens were counted for their images' sizes. "
            "Convert them with a processor that takes smaller images."
        )
    masks = label_maps.fields_in(split.metadata)
    make = _Scaling(split.make, options.max_side, options.quality, masks)
    return replace(split.with_each_item(partial(_item, options.max_side)), make=make)


def _item(max_side: int | None, item: Item) -> Item:
    """An item that tells its worker where it is from, with its size after shrinking."""
    size = item.size
    if max_side is not None and (guess := item.samples * (max_side**2 // 3 + 3072)) < size:
        carried = len(pickle.dumps(item.value))  # A task's items are all in memory at once.
        size = min(size, max(guess, size // _MOST_SHRINKING, carried // 2))
    return item._replace(size=size, value=(item.where, item.value))


@dataclass(frozen=True)
class _Scaling:
    make: Make
    max_side: int | None
    quality: int | None
    masks: Sequence[str]

    def __call__(self, placed: tuple[str, Any]) -> Iterator[Record | Problem]:
        where, value = placed
        for made in self.make(value):
            assert not isinstance(made, RowBlock)  # A columnar source takes no --max-side.
            if not isinstance(made, Problem):
                name = f"sample {made[0].get('__key__')!r:.200}"
                try:
                    made = self._scaled(*made)
                except (SampleError, SourceError) as error:
                    made = Problem(where, f"{name}: {error}")
                except OptionError as error:  # Skipping would leave out every large image.
                    raise OptionError(f"{where}, {name}: {error}. {_ADVICE}") from None
            yield made

    def _scaled(self, sample: Mapping[str, Any], columns: Mapping[str, Any] | None) -> Record:
        done, windows = dict(sample), []
        if isinstance(listed := sample.get(media.IMAGE.plural), list):
            shrunk = [self._picture(images.MAIN, each) for each in listed]
            done[media.IMAGE.plural] = [value for _, value, _ in shrunk]
            windows += [window for _, _, window in shrunk]
        if field := media.IMAGE.main_field(sample):
            name, value, window = self._picture(field, sample[field])
            if name != field:
                del done[field]
            windows.append(window)
            if not window.changes_nothing:
                others = {f: v for f, v in done.items() if f != field and f not in self.masks}
                _refuse_companions(others, window)
                for mask in done.keys() & self.masks:
                    done[mask] = _scaled_mask(mask, codecs.encode(mask, done[mask]), window)
                sides = dict(zip(_SIDES, window.size, strict=True))
                columns = {name: sides.get(name, each) for name, each in (columns or {}).items()}
            done[name] = value
        if all(window.changes_nothing for window in windows):
            return done, columns
        changes = positions.moved(_decoded(done), windows)
        done |= {field: _encoded(field, value) for field, value in changes.items()}
        if columns:
            others = {name: value for name, value in columns.items() if name not in _SIDES}
            columns = {**columns, **positions.moved(others, windows)}
            if bands.COLUMN in columns and isinstance(table := changes.get("json"), dict):
                found = bands.of_table(table, *windows[-1].size[::-1])  # A thin band can close.
                columns[bands.COLUMN] = found is not None
        return done, columns

    def _picture(self, field: str, given: Any) -> tuple[str, Any, Window]:
        """The field and the value that an image is stored as, and how it was resized."""
        old = given if isinstance(given, Picture) else picture(codecs.encode(field, given))
        size = reencoding.fitted(old.header, self.max_side)
        window = Window.resizing((old.header.height, old.header.width), (size[1], size[0]))
        if window.changes_nothing and self.quality is None:
            return field, given, window
        new = reencoding.reencoded(old, size, self.quality)
        if isinstance(given, Picture):
            return field, new, window
        return _renamed(field, old, new), new.data, window


def _decoded(sample: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that may hold positions, as a reader would get them."""
    values = {}
    for field, value in sample.items():
        if not (field.startswith("__") or media.of_field(field) or field in media.BY_PLURAL):
            with suppress(Exception):  # It is a pickle, or is stored although nothing can read it.
                values[field] = codecs.decode(field, codecs.encode(field, value))
    return values


def _encoded(field: str, value: Any) -> bytes:
    """The usual encoder of JSON keeps NaN, but is slow on COCO's polygons."""
    if field == "json" and isinstance(value, dict) and "annotations" in value:
        return msgspec.json.encode(value)
    return codecs.encode(field, value)


def _scaled_mask(field: str, data: bytes, window: Window) -> bytes:
    labels = label_maps.decode(data)
    if labels.shape != window.image:
        raise SampleError(f"its mask {field!r} has another size than its image")
    return label_maps.encode(window.cut(labels))


def _refuse_companions(others: Mapping[str, Any], window: Window) -> None:
    """Nothing tells a mask, whose values must not be blended, from a second photo."""
    for field, value in others.items():
        is_map = field.endswith("npy") and {*window.image} <= {*_shape(field, value)}
        if is_map or images.is_image(field):
            raise OptionError(f"its field {field!r} would no longer line up with the smaller image")


def _shape(field: str, value: Any) -> tuple[int, ...]:
    file = io.BytesIO(codecs.encode(field, value))
    try:
        np.lib.format.read_magic(file)
        return np.lib.format.read_array_header_1_0(file)[0]
    except ValueError:
        return ()


def _renamed(field: str, old: Picture, new: Picture) -> str:
    """A stored field keeps its name, unless its extension would now be wrong."""
    stem, dot, extension = field.rpartition(".")
    if extension.lower() == images.MAIN or old.header.extension == new.header.extension:
        return field
    return f"{stem}{dot}{new.header.extension}"
