"""From torchvision's transforms, v1 or v2, to our steps.

A row of `_KNOWN` gives the step for a class, or None for options that only torchvision has. A
subclass may do anything, so it is never known.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shards.errors import OptionError

from ..crops import Crop, RandomResizedCrop
from .conversions import FLOATS, Normalize, ToFloat
from .foreign import Foreign, Known
from .framing import Anywhere, AroundObjects, Cropping, DropSmallObjects, Flip, Middle, Scale
from .kernels import Colour
from .picture import Container
from .policies import AutoAugment, RandAugment, TrivialAugment
from .steps import (
    Adjust,
    Blur,
    Convert,
    Erase,
    InRandomOrder,
    InTurn,
    Jitter,
    OneOf,
    Rewrap,
    Sometimes,
    Step,
)

_PACKAGE = "torchvision.transforms"
_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}
_MOST_NESTING = 50


def translate(transform: Any, depth: int = 0) -> Step:
    """The step for a transform, for one of our crops, or for any function of an image."""
    if isinstance(transform, Step):
        return transform
    if isinstance(transform, Crop):
        return Known(Cropping(transform), None)
    if isinstance(transform, type) or not callable(transform):
        raise OptionError(f"Transform takes transforms such as v2.ToImage(); got {transform!r}.")
    if depth > _MOST_NESTING:
        raise OptionError(f"Transforms may be nested only {_MOST_NESTING} deep.")
    name = _name_in_torchvision(transform)
    if type(transform) is torch.nn.Sequential:
        return InTurn(tuple(translate(each, depth + 1) for each in transform))
    if name in _CONTAINERS:
        steps = tuple(translate(each, depth + 1) for each in transform.transforms)
        return _CONTAINERS[name](steps, transform)
    is_v2 = name != "Lambda" and any(
        kind.__module__.startswith(f"{_PACKAGE}.v2") for kind in type(transform).__mro__
    )
    original = Foreign(transform, is_v2, moves_pixels=name not in _KEEP_PIXELS_IN_PLACE)
    step = _KNOWN[name](transform) if name in _KNOWN else None
    return Known(step, original) if step else original


def first_container(step: Step) -> Container:
    """The class of image for which a transform was written.

    It is PIL's, as under ImageFolder, if a step turns that into a tensor, or if a function of the
    user's comes before any step that needs a tensor.
    """
    needs_tensor = False
    for each in step.walk():
        if isinstance(each, Rewrap) and ("pil" in each.old or each.new == "pil"):
            return "image" if each.new == "pil" else "pil"
        needs_tensor |= isinstance(each, Convert | Erase)
        if isinstance(each, Foreign) and not needs_tensor and _is_users_function(each):
            return "pil"
    return "image"


def _is_users_function(step: Foreign) -> bool:
    return not step.is_v2 and _name_in_torchvision(step.transform) in ("", "Lambda")


def _name_in_torchvision(transform: Any) -> str:
    kind = type(transform)
    return kind.__name__ if kind.__module__.startswith(_PACKAGE) else ""


def _is_v1(transform: Any) -> bool:
    return ".v2" not in type(transform).__module__


def _filter(transform: Any) -> str | None:
    kind = getattr(transform.interpolation, "value", transform.interpolation)
    return _PILLOW_FILTERS.get(kind) if isinstance(kind, int) else kind


def _numbers(values: Any) -> tuple[Any, ...]:
    return () if values is None else tuple(np.ravel(values).tolist())


def _colour(fill: Any) -> Colour | None:
    """A fill as three bytes, or None if it is anything else."""
    values = () if isinstance(fill, dict) else _numbers(fill)
    if len(values) not in (1, 3) or not all(value in range(256) for value in values):
        return None
    red, green, blue = map(int, values * (3 // len(values)))
    return red, green, blue


def _resizing(transform: Any, kind: Callable[..., Step], *arguments: Any) -> Step | None:
    if transform.antialias is not True or _filter(transform) not in ("bilinear", "bicubic"):
        return None
    return kind(*arguments, bicubic=_filter(transform) == "bicubic")


def _resized_crop(transform: Any) -> Step | None:
    scale, ratio = _numbers(transform.scale), _numbers(transform.ratio)
    if not all(0 < least <= most for least, most in (scale, ratio)):
        return None
    return _resizing(transform, Cropping, RandomResizedCrop(tuple(transform.size), scale, ratio))


def _resize(transform: Any) -> Step | None:
    sides, longest = _numbers(transform.size), transform.max_size
    if longest is not None and sides and (len(sides) == 2 or longest <= sides[0]):
        return None  # torchvision words the error.
    return _resizing(transform, Scale, sides, longest)


def _random_crop(transform: Any) -> Step | None:
    padding, fill = _numbers(transform.padding) or (0,), _colour(transform.fill)
    if len(padding) == 4 and not _is_v1(transform):  # v2 keeps left, right, top and bottom.
        padding = padding[0], padding[2], padding[1], padding[3]
    if fill is None or min(padding) < 0:
        return None
    return Anywhere(
        size=tuple(transform.size),
        padding=padding * (4 // len(padding)),
        pads_to_fit=transform.pad_if_needed,
        fill=fill,
        mode=transform.padding_mode,
    )


def _policy(transform: Any, kind: Callable[..., Step], **options: Any) -> Step | None:
    fill, interpolation = _colour(transform.fill), _filter(transform)
    if interpolation not in ("nearest", "bilinear") or (transform.fill is not None and not fill):
        return None
    bins = getattr(transform, "num_magnitude_bins", 10)
    return kind(bins=bins, bilinear=interpolation == "bilinear", fill=fill, **options)


def _auto_augment(transform: Any) -> Step | None:
    subpolicies = transform.policies if _is_v1(transform) else transform._policies
    return _policy(transform, AutoAugment, subpolicies=tuple(subpolicies))


def _erasing(transform: Any) -> Step | None:
    values = None if transform.value in (None, "random") else _numbers(transform.value)
    if values is not None and len(values) not in (1, 3):
        return None
    return _sometimes(transform, Erase(transform.scale, transform.ratio, values))


def _to_dtype(dtype: Any, scale: bool) -> Step | None:
    if dtype == torch.uint8:
        return InTurn(())  # It runs only on bytes, where there is nothing to do.
    return Convert(ToFloat(dtype, scale)) if dtype in list(FLOATS) else None


def _normalize(transform: Any) -> Step | None:
    mean, deviation = _numbers(transform.mean), _numbers(transform.std)
    fits = {len(mean), len(deviation)} <= {1, 3} and all(deviation)
    return Convert(Normalize(mean, deviation)) if fits else None


def _preset(transform: Any) -> Step | None:
    """What a classifier's `weights.transforms()` gives."""
    resize = _resizing(transform, Scale, _numbers(transform.resize_size), None)
    normalize, (side,) = _normalize(transform), transform.crop_size
    if not (resize and normalize and isinstance(side, int)):
        return None
    return InTurn((resize, Middle((side, side)), Convert(ToFloat(torch.float32)), normalize))


def _sometimes(transform: Any, step: Step) -> Step:
    return Sometimes((step,), transform.p)


_CONTAINERS: dict[str, Callable[[tuple[Step, ...], Any], Step]] = {
    "Compose": lambda steps, _: InTurn(steps),
    "RandomOrder": lambda steps, _: InRandomOrder(steps),
    "RandomChoice": lambda steps, t: OneOf(steps, _numbers(t.p) or None),
    "RandomApply": lambda steps, t: Sometimes(steps, t.p),
}
_GEOMETRY: dict[str, Callable[[Any], Step | None]] = {
    "RandomResizedCrop": _resized_crop,
    "Resize": _resize,
    "CenterCrop": lambda t: Middle(tuple(t.size)),
    "RandomCrop": _random_crop,
    "RandomIoUCrop": lambda t: AroundObjects(
        scale=(t.min_scale, t.max_scale),
        ratio=(t.min_aspect_ratio, t.max_aspect_ratio),
        overlaps=tuple(t.options),
        trials=t.trials,
    ),
    "SanitizeBoundingBoxes": lambda t: DropSmallObjects(t.min_size, t.min_area),
    "RandomHorizontalFlip": lambda t: _sometimes(t, Flip()),
    "RandomVerticalFlip": lambda t: _sometimes(t, Flip(upside_down=True)),
    "RandAugment": lambda t: _policy(t, RandAugment, operations=t.num_ops, level=t.magnitude),
    "TrivialAugmentWide": lambda t: _policy(t, TrivialAugment),
    "AutoAugment": _auto_augment,
    "ImageClassification": _preset,
}
_GREY = Adjust("saturation", 0)
_COLOURS: dict[str, Callable[[Any], Step | None]] = {
    "ColorJitter": lambda t: Jitter(t.brightness, t.contrast, t.saturation, t.hue),
    "Grayscale": lambda t: _GREY if t.num_output_channels == 3 else None,
    "RandomGrayscale": lambda t: _sometimes(t, _GREY),
    "GaussianBlur": lambda t: Blur(tuple(t.kernel_size), tuple(t.sigma)),
    "RandomSolarize": lambda t: _sometimes(t, Adjust("solarize", t.threshold)),
    "RandomInvert": lambda t: _sometimes(t, Adjust("solarize", 0)),
    "RandomPosterize": lambda t: _sometimes(t, Adjust("posterize", t.bits)),
    "RandomAdjustSharpness": lambda t: _sometimes(t, Adjust("sharpness", t.sharpness_factor)),
    "RandomAutocontrast": lambda t: _sometimes(t, Adjust("autocontrast")),
    "RandomEqualize": lambda t: _sometimes(t, Adjust("equalize")),
    "RandomErasing": _erasing,
    "RGB": lambda _: InTurn(()),
    "ToDtype": lambda t: _to_dtype(t.dtype, t.scale),
    "ConvertImageDtype": lambda t: _to_dtype(t.dtype, True),
    "Normalize": _normalize,
    "ToTensor": lambda _: Rewrap(("pil",), "tensor", (ToFloat(torch.float32),)),
    "PILToTensor": lambda _: Rewrap(("pil",), "tensor"),
    "ToImage": lambda _: Rewrap(("pil", "tensor"), "image"),
    "ToPureTensor": lambda _: Rewrap(("image",), "tensor"),
    "ToPILImage": lambda t: None if t.mode else Rewrap(("image", "tensor"), "pil"),
}
_KNOWN = _GEOMETRY | _COLOURS
_KEEP_PIXELS_IN_PLACE = {
    *_COLOURS,
    *("Identity", "RandomPhotometricDistort", "RandomChannelPermutation", "JPEG", "GaussianNoise"),
}
