"""Moving a sample's boxes, points and arrays along with the crop of its image or its clip."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from shards.errors import OptionError
from shards.format import media
from shards.format.columns import MISSING
from shards.format.geometry import positions
from shards.format.geometry.chain import Movement

Windows = Mapping[str, list[Movement]]  # What was shown of the files in each field.

_NO_POSITIONS = frozenset({"cls", "txt", "width", "height", *media.BY_PLURAL})


def may_follow(field: str) -> bool:
    """Whether a field or a column can hold positions. The size stays that of the stored image."""
    return not (field in _NO_POSITIONS or field.startswith("__") or media.of_field(field))


def changes(
    key: Any, values: dict[str, Any], windows: Windows, files: Collection[str]
) -> dict[str, Any]:
    """The values that move. They describe the main image or video among `files`, or their lists."""
    mains = (media.IMAGE.main_field(files), media.VIDEO.main_field(files), *media.BY_PLURAL)
    shown = [window for field in filter(None, mains) for window in windows.get(field, ())]
    if all(window.changes_nothing for window in shown):
        return {}
    try:
        maps = {
            name: _cut(name, value, shown[0])
            for name, value in values.items()
            if isinstance(value, np.ndarray)
            and shown[0].image in (value.shape[:2], value.shape[-2:])
        }
        return maps | positions.moved({n: v for n, v in values.items() if n not in maps}, shown)
    except OptionError as error:
        raise OptionError(
            f"Sample {key!r} cannot be cropped or resized: {error}. Leave that field out with "
            "fields=. To get it as it is stored, name only the image in decode(crop, only=...), "
            "and add a plain decode()."
        ) from None


def _cut(name: str, array: np.ndarray, window: Movement) -> np.ndarray:
    """An array of the image's size, such as depths or a mask for each object."""
    axes = (0, 1) if array.shape[:2] == window.image else (-2, -1)
    array = np.moveaxis(array, axes, (0, 1))
    if array.dtype.kind == "f" and array.shape[2:] == (2,):
        raise OptionError(f"its {name!r} looks like a flow, whose vectors may be in any unit")
    return np.ascontiguousarray(np.moveaxis(window.cut(array), (0, 1), axes))


def row_of(columns: Mapping[str, Any], fields: Collection[str], row: int) -> dict[str, Any]:
    """The values that one sample has in these columns."""
    return {field: value for field in fields if (value := columns[field][row]) is not MISSING}
