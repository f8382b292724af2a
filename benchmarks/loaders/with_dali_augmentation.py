"""DALI on the CPU, with its own operators for the steps of with_augmentation.py."""

from collections.abc import Iterator
from typing import Any

from nvidia.dali import fn, math, types
from nvidia.dali.auto_aug import augmentations, auto_augment, rand_augment

from benchmarks.loaders import AUGMENTED_BATCH, DEVIATION, MEAN, SIDE, with_dali


def _around_one(spread: float) -> Any:
    return fn.random.uniform(range=(1 - spread, 1 + spread))


def _jittered(images: Any, saturation: float, hue: float) -> Any:
    return fn.color_twist(
        images,
        brightness=_around_one(0.4),
        contrast=_around_one(0.4),
        saturation=_around_one(saturation),
        hue=fn.random.uniform(range=(-360 * hue, 360 * hue)) if hue else 0,
    )


def _finished(images: Any) -> Any:
    """Flipped at random and normalised, in one operator."""
    mean, deviation = ([255 * value for value in values] for values in (MEAN, DEVIATION))
    return fn.crop_mirror_normalize(images, mean=mean, std=deviation, mirror=fn.random.coin_flip())


def _cropped(jpegs: Any) -> Any:
    images = fn.decoders.image_random_crop(jpegs, output_type=types.RGB, num_attempts=10)
    return fn.resize(images, size=(SIDE, SIDE))


def _supervised(jpegs: Any) -> list[Any]:
    images = rand_augment.rand_augment(_cropped(jpegs), 2, 9, shape=(SIDE, SIDE))
    images = _finished(_jittered(images, 0.4, 0))
    if fn.random.coin_flip(probability=0.25):
        sides = math.sqrt(fn.random.uniform(range=(0.02, 0.33), shape=2))
        corner = fn.random.uniform(range=(0, 1), shape=2) * (1 - sides)
        images = fn.erase(images, anchor=corner, shape=sides, normalized=True, axis_names="HW")
    return [images]


def _dino_view(images: Any, side: int, area: Any, blurs: float, solarizes: float = 0) -> Any:
    view = fn.random_resized_crop(
        images, size=side, random_area=area, interp_type=types.INTERP_CUBIC
    )
    if fn.random.coin_flip(probability=0.8):
        view = _jittered(view, 0.2, 0.1)
    if fn.random.coin_flip(probability=0.2):
        view = fn.hsv(view, saturation=0)
    if fn.random.coin_flip(probability=blurs):
        view = fn.gaussian_blur(view, window_size=9, sigma=fn.random.uniform(range=(0.1, 2)))
    if solarizes and fn.random.coin_flip(probability=solarizes):
        view = augmentations.solarize(view, num_magnitude_bins=3, magnitude_bin=1)
    return _finished(view)


def _dino(jpegs: Any) -> list[Any]:
    images = fn.decoders.image(jpegs, output_type=types.RGB)
    views = [_dino_view(images, SIDE, (0.4, 1), 1), _dino_view(images, SIDE, (0.4, 1), 0.1, 0.2)]
    return views + [_dino_view(images, 96, (0.05, 0.4), 0.5) for _ in range(8)]


def _classification(jpegs: Any) -> list[Any]:
    images = _jittered(_cropped(jpegs), 0.4, 0.1)
    return [_finished(auto_augment.auto_augment_image_net(images, shape=(SIDE, SIDE)))]


def augmented(url: str, work: str) -> Iterator[int]:
    steps = {"supervised": _supervised, "dino": _dino, "classification": _classification}[work]
    return with_dali.epoch(url, steps, AUGMENTED_BATCH, enable_conditionals=True)
