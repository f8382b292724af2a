"""A small labelled set of images, made from nothing."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor

# Where each class has ink, given coordinates from the middle in radians.
PATTERNS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "bars": lambda x, y: np.sin(x + 0 * y) > 0,
    "dots": lambda x, y: np.sin(x) + np.sin(y) > 0.9,
    "rings": lambda x, y: np.sin(np.hypot(x, y)) > 0,
    "waves": lambda x, y: np.sin(y + np.sin(x / 2)) > 0,
}


def draw_set(folder: Path, count: int) -> None:
    """Write JPEGs into class folders, each with a caption beside it."""
    chance = np.random.default_rng(0)
    for number in range(count):
        name = list(PATTERNS)[number % len(PATTERNS)]
        height, width = chance.integers(32, 129, 2)
        period, hue = chance.integers(8, 15), chance.integers(360)
        y, x = np.ogrid[-height // 2 : height // 2, -width // 2 : width // 2]
        ink = PATTERNS[name](x * 2 * np.pi / period, y * 2 * np.pi / period)
        dark, light = (ImageColor.getrgb(f"hsl({hue}, 60%, {n}%)") for n in (35, 88))
        path = folder / name / f"{number:04d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.where(ink[..., None], dark, light).astype(np.uint8)).save(
            path, quality=92
        )
        path.with_suffix(".txt").write_text(f"{name.capitalize()}, {period} pixels apart")
