"""The `segmentation` format: images, and masks that give each of their pixels a label."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from shards.errors import SampleError, SourceError
from shards.format import label_maps, splits
from shards.storage import Storage

from ..annotations import (
    companions,
    file_lists,
    mask_classes,
    mask_colours,
    mask_pairs,
    mask_pixels,
    paired,
    unnamed_masks,
)
from ..annotations.mask_pixels import Colours
from ..files import names, splitting
from ..files.source_files import Files
from ..jobs.tasks import Item, Problem, Record
from ..options import Options
from ..source import Source, Split, picture
from ..transforms.shuffling import shuffle_rank
from . import Format

_Value = tuple[str, str, dict[str, str]]  # A key, its image, and its masks by field.


def _pairs(files: Files) -> mask_pairs.Pairs:
    paths = [entry.name for entry in files.entries]
    named = mask_pairs.pair_up(list(filter(names.is_image, paths)))
    return named if named.masks else unnamed_masks.pair_up(files.storage, paths) or named


def _recognise(files: Files, options: Options) -> bool:
    paths = [entry.name for entry in files.entries]
    return _has_named_masks(files, paths) or bool(unnamed_masks.pair_up(files.storage, paths))


def _has_named_masks(files: Files, paths: list[str]) -> bool:
    """Whether names mark masks. `mask` and `face` may be two classes, so then the pixels decide."""
    if not any(map(mask_pairs.may_be_mask, paths)):
        return False
    pairs = mask_pairs.pair_up(list(filter(names.is_image, paths)))
    if not pairs.masks or 2 * len(pairs.masks) < len(pairs.orphans):
        return mask_pairs.are_side_by_side(pairs.bare, list(pairs.orphans))
    probes = [(image, min(pairs.masks[image].values())) for image in paired.probes([*pairs.masks])]
    homes = set(map(posixpath.dirname, pairs.masks))
    among_photos = any(posixpath.dirname(mask) in homes for _, mask in probes)
    if among_photos and sum(posixpath.dirname(n) in homes for n in pairs.bare) > 10 * len(
        pairs.masks
    ):
        return False  # A few photos merely have such names.
    if all(mask_pairs.names_leave_no_doubt(image, mask) for image, mask in probes):
        return True
    if any(mask_pairs.is_jpeg(mask) for _, mask in probes):
        return False
    with suppress(SampleError):
        shown = (mask_pixels.decode(files.storage.read(mask)) for _, mask in probes)
        return all(len(mask_pixels.colours_of(mask)) <= mask_pixels.FEW_COLOURS for mask in shown)
    return False


def _claimed(files: Files, options: Options) -> set[str]:
    return companions.with_descriptions(files) | set(mask_classes.lists_among(files))


def _read(files: Files, options: Options) -> Source:
    """Make a sample for each image with a mask, and for each image of a split without masks."""
    storage, account, pairs = files.storage, files.account, _pairs(files)
    if not pairs.masks:
        raise SourceError(
            f"{storage.url()} has no image with a mask. Put them in images/ and masks/ under one "
            "name, or name the mask of a.jpg a_mask.png. If there are none, give --format images."
        )
    notes: list[str] = []
    groups = _splits_by_list(files, pairs, notes) or _splits_by_folder(pairs, options.answer)
    for split in groups.keys() - splits.without_unions(groups, options.split):
        del groups[split]
        notes.append(f"Passed over {split}, beside train and val. --split {split} converts it.")
    main = [masks[label_maps.FIELD] for masks in pairs.masks.values() if label_maps.FIELD in masks]
    metadata, colours = _classes(files, main, notes)
    fields = {field for masks in pairs.masks.values() for field in masks}
    metadata[label_maps.METADATA] = sorted(fields, key=lambda f: (f != label_maps.FIELD, f))
    sizes = {entry.name: entry.size for entry in files.entries}

    def items(split: str, faults: list[str]) -> Iterator[Item]:
        for mask in faults:
            yield Item(storage.url(mask), 0, Problem(storage.url(mask), pairs.orphans[mask]), 0)
        folder = posixpath.commonpath([posixpath.dirname(name) for name in groups[split]])
        keys = names.keys_of([name[len(folder) :].lstrip("/") for name in groups[split]])
        keyed = list(zip(keys, groups[split], strict=True))
        if options.shuffle is not False:
            keyed.sort(key=lambda pair: shuffle_rank(pair[0], options.seed))
        for key, name in keyed:
            masks = pairs.masks.get(name, {})
            size = sum(sizes[each] + 1024 for each in (name, *masks.values()))
            yield Item(storage.url(name), size, (key, name, masks))

    result, chosen = [], splits.select(groups, options.split)
    for split, group in groups.items():
        account.use("images", storage, group, split)
        account.use(
            "masks", storage, (m for n in group for m in pairs.masks.get(n, {}).values()), split
        )
        if split in chosen:
            homes = {mask: _folder_split(mask) for mask in pairs.orphans}
            faults = [
                m for m, home in homes.items() if (home if home in groups else chosen[0]) == split
            ]
            make = partial(_make, storage, colours)
            result.append(
                Split(
                    name=split,
                    items=items(split, faults),
                    make=make,
                    count=len(group),
                    metadata=metadata,
                )
            )
    account.use("masks", storage, pairs.orphans)  # Each is an error.
    account.leave_out(
        "of images without a mask",
        storage,
        pairs.bare,
        "Add their masks, or move them to a folder named test.",
    )
    account.leave_out("in no split", storage, [*pairs.masks, *main], splitting.NO_SPLIT)
    outlines = (entry.name for entry in files.entries if entry.name.endswith("_polygons.json"))
    account.leave_out("with other forms of the masks", storage, [*pairs.spare, *outlines], "")
    return Source(format="segmentation", splits=result, notes=notes, is_shuffled=True)


def _splits_by_folder(pairs: mask_pairs.Pairs, answer: splits.Answer) -> dict[str, list[str]]:
    """Group images by folder. One without a mask is kept if its split has none, or in `good/`."""
    groups: dict[str, list[str]] = defaultdict(list)
    for folder, group in paired.by_folders(sorted([*pairs.masks, *pairs.bare]), answer).items():
        split = splits.of_path(folder) or folder  # train_images gives train.
        if any(name in pairs.masks for name in group):
            groups[split] += [n for n in group if n in pairs.masks or "/good/" in f"/{n}"]
        elif splits.kind(split):
            groups[split] += group
    return dict(sorted(groups.items()))


def _splits_by_list(
    files: Files, pairs: mask_pairs.Pairs, notes: list[str]
) -> dict[str, list[str]]:
    """Return the splits that lists such as VOC's ImageSets/Segmentation/train.txt give."""
    photos = [*pairs.masks, *pairs.bare]
    named = [name for name in file_lists.candidates(files, photos) if splits.of_list(name)]
    if not named or not files.options.splits or any(map(_folder_split, pairs.masks)):
        return {}
    lookup = file_lists.Lookup(photos)
    of_voc = [
        name
        for name in named
        if "imagesets/segmentation/" in name.lower()
        and splits.of_folder(names.stem(posixpath.basename(name)))
    ]
    others = (name for name in named if "imagesets/" not in name.lower())
    lists = of_voc or file_lists.that_name_files(files, others, lookup)
    contents = {name: file_lists.read(files, name, lookup, "image", notes) for name in lists}
    groups = {}
    for split, group in (
        file_lists.of_splits(files, contents, pairs.masks).items() if contents else ()
    ):
        if isinstance(group[0], Problem):
            raise SourceError(f"{group[0].where}: {group[0].reason}. Mend the list.")
        listed = [name for name in group if isinstance(name, str)]
        groups[split] = [name for name in listed if name in pairs.masks] or listed
    if of_voc:
        unlisted = set(pairs.bare).difference(*(each.files for each in contents.values()))
        files.account.leave_out("of VOC's other tasks", files.storage, sorted(unlisted), "")
    return groups


def _folder_split(name: str) -> str:
    """Find the split in the name of the innermost folder that has one, such as `train_masks`."""
    return next(filter(None, map(splits.of_path, reversed(name.split("/")[:-1]))), "")


def _classes(files: Files, masks: list[str], notes: list[str]) -> tuple[dict[str, Any], Colours]:
    """Return the classes' metadata and each colour's label, from a list or from all masks."""
    storage = files.storage
    named, listed = mask_classes.read(files, storage.url(masks[0]) if masks else "")
    colours, is_made_up = (Colours(listed), False) if listed else mask_colours.find(storage, masks)
    if is_made_up:
        unused = " The list of names has no colours, so it was not used." * bool(named)
        named = [f"#{colour.to_bytes(3, 'little').hex()}" for colour in colours.labels]
        notes.append(f"Numbered the masks' {len(named):,} colours: {names.some(named, 5)}.{unused}")
    if any(map(mask_pairs.is_jpeg, masks)):
        notes.append("JPEG has blurred the masks, so each pixel is set to the nearer of 0 and 255.")
    return {"classes": named} if named else {}, colours


def _make(
    storage: Storage, colours: Colours, value: _Value | Problem
) -> Iterator[Record | Problem]:
    if isinstance(value, Problem):
        yield value
        return
    key, name, masks = value
    image = picture(storage.read(name))
    sample: dict[str, Any] = {"__key__": key, "image": image}
    for field, mask in masks.items():
        try:
            field_colours = colours if field == label_maps.FIELD else Colours({})
            sample[field] = mask_pixels.to_png(storage.read(mask), image.header, field_colours)
        except SampleError as error:
            raise SourceError(f"its mask {storage.url(mask)}: {error}") from None
    yield sample, None


FORMAT = Format(
    name="segmentation",
    priority=60,
    media_only=True,
    evidence="images have masks of their names",
    recognise=_recognise,
    read=_read,
    claimed=_claimed,
)
