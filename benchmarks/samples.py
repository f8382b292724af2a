"""The samples that every loader is given."""

import os
import random
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

TEXT_BYTES = 660
ROWS_READ = 50_000


def small(count: int, start: int = 0) -> Iterator[tuple[str, str, int]]:
    """A key, a text and a label."""
    return ((f"{n:08d}", TEXTS[n % len(TEXTS)], n % 1000) for n in range(start, start + count))


def at_random(dataset: Any) -> Iterator[int]:
    """Read some of a dataset's rows in random order."""
    for row in random.Random(0).choices(range(len(dataset)), k=ROWS_READ):
        yield bool(dataset[row])


def _texts(count: int) -> list[str]:
    """Runs of four words from Python's manual, which compress about threefold, as prose does."""
    words = " ".join(topics.values()).encode("ascii", "ignore").decode().split()
    runs = [" ".join(words[at : at + 4]) for at in range(len(words))]
    chance = random.Random(0)
    return [" ".join(chance.choices(runs, k=40))[:TEXT_BYTES] for _ in range(count)]


TEXTS = _texts(20_000)  # They repeat after 13 MB, which is beyond any compressor's window here.


def repeat_photos(source: Path, folder: Path, count: int) -> None:
    """Make class folders of links. Sorted, a photo's copies are too far apart to help zstd."""
    originals = sorted(path.resolve() for path in source.iterdir())
    for n in range(count):
        copy, place = divmod(n, len(originals))
        (folder / f"{copy:04d}").mkdir(parents=True, exist_ok=True)
        os.symlink(originals[place], folder / f"{copy:04d}" / f"{place:04d}.jpg")


def photos(folder: Path | str) -> Iterator[tuple[str, Path, int]]:
    """A key, a path and a label."""
    for path in sorted(Path(folder).glob("*/*.jpg")):
        yield f"{path.parent.name}/{path.stem}", path, int(path.parent.name)
