"""What the classic image sets share: files with fixed names, and records of raw pixels."""

import posixpath
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from shards.errors import NotFoundError, SourceError
from shards.format import codecs, images, splits

from ..files import names
from ..files.source_files import Files, text_of
from ..jobs.tasks import Item, Problem, Record
from ..options import Options
from ..output.media_fields import Picture
from ..source import Split

UNLABELLED = -1
DIGITS = tuple("0123456789")
RUN_BYTES = 1 << 20

_FIELDS_BYTES = 2048
_SPLITS = {"data": "train", "t10k": "test"} | {
    s: s for s in ("train", "test", "extra", "unlabeled")
}


@dataclass(frozen=True, kw_only=True)
class Naming:
    """How a set's files are named, as patterns that ignore letter case."""

    title: str
    example: str
    data: str  # The files that hold images.
    others: str = ""  # Labels and class names.
    archive: str = ""  # As published.

    def recognise(self, files: Files, options: Options) -> bool:
        """Whether there is a file of images, or the published archive."""
        return bool(matching(files, f"{self.data}|{self.archive}"))

    def claimed(self, files: Files, options: Options) -> set[str]:
        """The set's files, packed or not."""
        return set(matching(files, f"{self.data}|{self.others}|{self.archive}"))

    def gather(self, files: Files) -> tuple[Files, list[str]]:
        """Return the files, unpacked if need be, and the names of those that hold images."""
        packed = matching(files, self.archive)
        if packed and not matching(files, self.data):
            files = only(files, packed).unpacked
        found = matching(files, self.data)
        if not found:
            raise SourceError(
                f"{files.storage.url()} holds no {self.title} file, such as {self.example}. "
                "Check the path and --format."
            )
        if len(homes := sorted(set(map(_home_folder, found)))) > 1:
            raise SourceError(
                f"{self.title} files lie in each of {names.some([*map(files.storage.url, homes)])}."
                " Name one of these as the source."
            )
        for name in matching(files, f"{self.data}|{self.others}"):
            split = _SPLITS.get(re.split(r"[-_.]", posixpath.basename(name).lower())[0])
            files.account.use(f"parts of {self.title}", files.storage, [name], split)
        files.account.leave_out(
            "whose contents lie beside it", files.storage, matching(files, self.archive), ""
        )
        return files, found


class Run(NamedTuple):
    """Consecutive records of one file."""

    url: str
    first: int  # The number of its first record in that file.
    pixels: np.ndarray  # Image, row, column and, unless they are grey, channel.
    labels: np.ndarray  # As stored.
    columns: Mapping[str, np.ndarray] = {}


def matching(files: Files, pattern: str) -> list[str]:
    """Return the files whose base names match a pattern."""
    compiled = re.compile(pattern, re.IGNORECASE)
    return [e.name for e in files.non_images if compiled.fullmatch(posixpath.basename(e.name))]


def only(files: Files, kept: Iterable[str]) -> Files:
    """Return the files that have one of these names."""
    return files.without({entry.name for entry in files.entries} - set(kept))


def _home_folder(name: str) -> str:
    """Return a file's folder, or its parent if the folder only wraps that file or that split."""
    folder, base_name = posixpath.split(name)
    inner = posixpath.basename(folder)
    wraps = splits.of_folder(inner) or inner.replace(".", "-") == base_name.replace(".", "-")
    return posixpath.dirname(folder) if wraps else folder


def find_beside(files: Files, name: str, *wanted: str) -> str | None:
    """Find the first of the `wanted` files that goes with `name`, even if SRC does not list it."""
    for base_name in wanted:
        for listed in matching(files, re.escape(base_name)):
            if _home_folder(listed) == _home_folder(name):
                return listed
    for base_name in wanted:
        with suppress(NotFoundError):
            files.storage.size(path := posixpath.join(posixpath.dirname(name), base_name))
            return path
    return None


def labels_beside(files: Files, name: str, *wanted: str) -> str:
    """Find the file of labels that goes with a file of images."""
    if found := find_beside(files, name, *wanted):
        return found
    raise SourceError(f"{files.storage.url(name)} has no labels. Put {wanted[0]} beside it.")


def names_beside(files: Files, name: str, wanted: str) -> list[str]:
    """Read the class names from a text file beside `name`, if there is such a file."""
    found = find_beside(files, name, wanted)
    text = text_of(files.storage, found, files.options.encoding) if found else ""
    return [line.strip() for line in text.splitlines() if line.strip()]


def damaged(where: str, why: str) -> SourceError:
    """Return the error for a file that is not as it was published."""
    return SourceError(f"{where}: {why}. Download the file again.")


@contextmanager
def inflating(where: str) -> Iterator[None]:
    """Report compressed data that is cut or damaged."""
    try:
        yield
    except (EOFError, OSError, zlib.error) as error:
        raise damaged(where, f"the compressed data is cut or damaged ({error})") from None


def count_records(url: str, file_bytes: int, record_bytes: int) -> int:
    """Count the records in a file without a header."""
    count, rest = divmod(file_bytes, record_bytes)
    if rest or not count:
        raise damaged(f"{url}, record {count}", f"it has {rest} of its {record_bytes} bytes")
    return count


def check_counts(url: str, count: int, labels_url: str, labels: int) -> None:
    """Make sure that each image has one label."""
    if count != labels:
        raise SourceError(
            f"{url} holds {count:,} images, but {labels_url} holds {labels:,} labels: "
            f"record {min(count, labels)} lacks one of the two. Download both again."
        )


def records(
    file: IO[bytes], url: str, count: int, record_bytes: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the rest of a file as rows of bytes, in batches, each with its first row's number."""
    step = max(1, RUN_BYTES // (record_bytes + _FIELDS_BYTES))
    for first in range(0, count, step):
        wanted = min(step, count - first) * record_bytes
        data = bytearray()
        while len(data) < wanted:
            where = f"{url}, record {first + len(data) // record_bytes}"
            with inflating(where):
                piece = file.read1(wanted - len(data))  # type: ignore[attr-defined]
            if not piece:
                raise damaged(where, f"the file ends here, short of its {count:,} records")
            data += piece
        yield first, np.frombuffer(data, np.uint8).reshape(-1, record_bytes)
    with inflating(url):  # Reading to the end also tests the checksum.
        if file.read(1):
            raise damaged(f"{url}, record {count}", f"the file should end after {count:,} records")


def column_major(
    file: IO[bytes], url: str, size: tuple[int, int], labels: np.ndarray
) -> Iterator[Run]:
    """Read the rest of a file as colour images of this height and width, in MATLAB's order."""
    height, width = size
    for first, rows in records(file, url, len(labels), 3 * height * width):
        pixels = rows.reshape(-1, 3, width, height).transpose(0, 3, 2, 1)
        yield Run(url, first, pixels, labels[first : first + len(rows)])


def split(
    name: str,
    runs: Iterable[Run],
    count: int | None,
    classes: Mapping[int, int],
    metadata: Mapping[str, Sequence[str]],
) -> Split:
    """Make a split of PNG images, numbered in order. `classes` maps stored labels to `cls`."""

    def items() -> Iterator[Item]:
        start = 0
        for run in runs:
            length = len(run.pixels)
            size = run.pixels.nbytes + length * _FIELDS_BYTES
            yield Item(f"{run.url}, from record {run.first}", size, (start, run), length)
            start += length

    known = {key: list(value) for key, value in metadata.items() if value}
    make = partial(_make, name, classes)
    return Split(name=name, items=items(), make=make, count=count, metadata=known)


def _make(
    split: str, classes: Mapping[int, int], value: tuple[int, Run]
) -> Iterator[Record | Problem]:
    start, run = value
    height, width = run.pixels.shape[1:3]
    header = images.Header("png", width, height, 1)
    for at, (pixels, label) in enumerate(zip(run.pixels, run.labels.tolist(), strict=True)):
        if label not in classes:
            reason = f"its label is {label}, not one of {min(classes)} to {max(classes)}"
            yield Problem(f"{run.url}, record {run.first + at}", reason)
            continue
        sample: dict[str, Any] = {
            "__key__": f"{split}_{start + at:06d}",  # With the split, so that splits can be joined.
            "image": Picture(codecs.encode("png", pixels), header),
            "cls": classes[label],
        }
        yield sample, {name: int(values[at]) for name, values in run.columns.items()}
