"""The `images` format: image files, with what their folders and the files beside them say."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from shards.errors import SourceError
from shards.storage import Entry, Storage

from ....jobs.tasks import Item, Problem, Record
from ...base import Options, Source, Split, picture
from ...files import folders, names, splits
from ...files.source_files import Files, text_of
from ...source_format import Format
from . import image_rows


class _Image(NamedTuple):
    name: str
    key: str
    cls: int | None
    sides: dict[str, str]  # The file for each further field.
    row: bytes | None
    entry: Entry  # By which a rerun sees that the file has changed.


def recognise(files: Files, options: Options) -> bool:
    """Whether there is any image."""
    return any(names.is_image(entry.name) for entry in files.entries)


def claimed(files: Files, options: Options) -> set[str]:
    """The images, and the files that describe them."""
    paths = [entry.name for entry in files.entries]
    sides = {side for found in names.side_files(paths).values() for side in found.values()}
    return sides | {path for path in paths if names.is_image(path) or image_rows.is_table(path)}


def read(files: Files, options: Options) -> Source:
    """A sample for each image."""
    entries = {entry.name: entry for entry in files.entries}
    images = list(filter(names.is_image, entries))
    if not images:
        raise SourceError(
            f"{files.storage.url()} has no images among {names.some(entries)}. "
            "Check the path and the files' extensions."
        )
    found = folders.arrange(images)
    chosen = splits.select(found.splits, options.split)
    sides = names.side_files(list(entries))
    tables = [entry.name for entry in files.non_images if image_rows.is_table(entry.name)]
    rows = image_rows.read(files.storage, tables, images, options)
    numbers = {label: number for number, label in enumerate(found.classes)}

    def items(split: str) -> Iterator[Item]:
        for path, problem in rows.problems:
            if _split_of(path, found, chosen[0]) == split:
                yield Item(problem.where, 0, problem, 0)
        placed = found.splits[split]
        keyed = list(zip(names.keys_of([image.path for image in placed]), placed, strict=True))
        if options.shuffle:
            keyed.sort(key=lambda pair: shuffle_rank(pair[0], options.seed))
        for key, (name, _, label) in keyed:
            cls = None if label is None else numbers[label]
            image = _Image(
                name, key, cls, sides.get(name, {}), rows.by_image.get(name), entries[name]
            )
            lengths = [entries[each].size for each in (name, *image.sides.values())]
            lengths += [0] * (cls is not None) + [len(image.row or b"")] * bool(image.row)
            yield Item(files.storage.url(name), sum(lengths) + 1024 * len(lengths), image)

    notes = found.notes + rows.notes
    if tables and (bare := [name for name in images if name not in rows.by_image]):
        notes.append(f"In no row of {names.some(tables)}, but kept: {names.some(bare)}.")
    account, storage = files.account, files.storage
    for split, placed in found.splits.items():
        account.use("images", storage, (image.name for image in placed), split)
        beside = (side for image in placed for side in sides.get(image.name, {}).values())
        account.use("text or JSON beside an image", storage, beside, split)
    account.use("rows on the images", storage, tables)
    account.leave_out(
        "outside the splits' folders",
        storage,
        found.outside,
        "Move those that are samples into a split.",
    )
    make = partial(_make, files.storage, options.encoding)
    metadata = {"classes": found.classes} if found.classes else {}
    return Source(
        format="images",
        splits=[
            Split(name=s, items=items(s), make=make, count=len(found.splits[s]), metadata=metadata)
            for s in chosen
        ],
        notes=notes,
    )


def _split_of(path: str, found: folders.Arrangement, default: str) -> str:
    """The split in whose folder a file would lie."""
    for split, placed in found.splits.items():
        if path.startswith(placed[0].name.removesuffix(placed[0].path)):
            return split
    return default


def shuffle_rank(key: str, seed: int) -> bytes:
    """A place in the random order. A hash, since NumPy's shuffles may change with its version."""
    return xxh3_128_digest(f"{seed}/{key}".encode(errors="surrogateescape"))


def _make(
    storage: Storage, encoding: str | None, image: _Image | Problem
) -> Iterator[Record | Problem]:
    if isinstance(image, Problem):
        yield image
        return
    sample: dict[str, Any] = {"__key__": image.key, "image": picture(storage.read(image.name))}
    if image.cls is not None:
        sample["cls"] = image.cls
    for field, name in image.sides.items():
        sample[field] = text_of(storage, name, encoding).replace("\r\n", "\n")
    if "json" in sample:
        sample["json"] = _joined(sample["json"], image.row, storage.url(image.sides["json"]))
    elif image.row is not None:
        sample["json"] = image.row
    yield sample, None


def _joined(text: str, row: bytes | None, url: str) -> Any:
    """The `json` field, from an image's own file and its row."""
    try:
        own = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{url} is not valid JSON ({error})") from None
    if row is None:
        return text.encode()
    shared = json.loads(row)
    if not isinstance(own, dict):
        raise SourceError(f"{url} holds no JSON object, so it cannot be joined with its row")
    if disputed := [name for name in shared if own.get(name, shared[name]) != shared[name]]:
        raise SourceError(f"{url} and its row of metadata differ in {names.some(disputed)}")
    return shared | own


FORMAT = Format(
    name="images",
    evidence="there are images, and no annotations",
    recognise=recognise,
    read=read,
    options=("shuffle", "seed", "delimiter", "decimal", "header"),
    claimed=claimed,
)
