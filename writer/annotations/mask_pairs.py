"""Pairing a segmentation set's masks with their images, by their names alone."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from shards.format import label_maps

from ..files import names

_MASK_WORDS = (
    r"segmentationclass(?:aug|png|raw)?|segmentationobject(?:png)?|gtfine|gtcoarse|labeledapproved"
    r"|ground[-_ ]?truths?|segmentations?|annotations?|annot|ann_dir|trimaps?|masks?|labels?"
    r"|segs?|gts?"
)
_IMAGE_WORDS = r"leftimg8bit|jpegimages|img_dir|images?|imgs?|photos?|frames?|rgb|semantic|original"
_MASK_FOLDER = re.compile(rf"(?:(?<![a-z])|train|val|test)(?:{_MASK_WORDS})(?![a-z])")
_FOLDER_WORDS = re.compile(rf"{_MASK_WORDS}|{_IMAGE_WORDS}|[-_ /]")
_MASK_STEM = re.compile(
    r"[-_.](?:gt(?:fine|coarse)_[a-z]+|mask|seg|segmentation|label|gt|l)\Z|\A(?:mask|label)[-_]"
)
_IMAGE_STEM = re.compile(r"_(?:leftimg8bit|sat|image|img)\Z|\A(?:image|img)[-_]")
_DRAWN = re.compile(r"visuali[sz]ation[^/]*/|_gt(?:fine|coarse)_color\.|_parts_\d\.")
# The masks that an image may have besides its main one.
_FIELDS = {
    "instances.png": re.compile(r"segmentationobject|_instanceids\."),
    "train_ids.png": re.compile(r"_labeltrainids\."),
}
_HINT = re.compile(r"seg|gt|label|truth|ann|trimap|mask|[-_.]l\.")
_SECOND_CHOICE = re.compile(r"gtcoarse|segmentationclass(?:aug|raw)")


class Pairs(NamedTuple):
    masks: dict[str, dict[str, str]]  # For each image that has any, its masks by field.
    bare: list[str]  # Images without a mask.
    orphans: dict[str, str]  # Masks without an image, each with what is wrong.
    spare: list[str]  # Drawings of masks, and second choices.


def may_be_mask(name: str) -> bool:
    """A quick filter that every mask's name passes, for listings of millions."""
    return _HINT.search(name.lower()) is not None


def _is_mask(name: str) -> bool:
    """Whether an image file's name, or that of a folder above it, calls it a mask."""
    folder, _, base_name = name.lower().rpartition("/")
    return _holds_masks(folder) or _MASK_STEM.search(base_name.rpartition(".")[0]) is not None


@lru_cache(maxsize=4096)
def _holds_masks(folder: str) -> bool:
    for part in reversed(folder.split("/")):  # The innermost folder with such a word decides.
        if _MASK_FOLDER.search(part):
            return True
        if re.search(_IMAGE_WORDS, part):
            return False
    return False


def is_jpeg(name: str) -> bool:
    """Whether a file is named as a JPEG, which masks seldom are."""
    return names.extension(name) in ("jpg", "jpeg")


def names_leave_no_doubt(image: str, mask: str) -> bool:
    """Whether two files are an image and its mask, and not photos such as tee.jpg and tee_l.jpg."""
    apart = posixpath.dirname(image) != posixpath.dirname(mask) and not is_jpeg(mask)
    return place_of(image) == place_of(mask) and (apart or "mask" in mask.lower())


def place_of(name: str) -> str:
    """Return a file's folders without the words for images and masks."""
    return _FOLDER_WORDS.sub("", posixpath.dirname(name).lower())


def are_side_by_side(images: Sequence[str], masks: Sequence[str]) -> bool:
    """Whether a folder of masks lies beside one that is named for images."""
    folders = {posixpath.dirname(name).lower() + "/" for name in images}
    named = {place_of(f) for f in folders if re.search(_IMAGE_WORDS, f[:-1].rpartition("/")[2])}
    others = {posixpath.dirname(name).lower() + "/" for name in masks} - folders
    return not named.isdisjoint(map(place_of, others))


def pair_up(files: Sequence[str]) -> Pairs:
    """Match each mask to the image of its name. Of several, that in the matching folder counts."""
    pairs = Pairs({}, [], {}, [])
    masks, photos = [], []
    # A folder above them all, such as `brain-segmentation`, makes none of them a mask.
    shared = len(posixpath.commonpath(list({posixpath.dirname(name) for name in files}) or [""]))
    for name in files:
        if _DRAWN.search(name[shared:].lower()):
            pairs.spare.append(name)
        elif _is_mask(name[shared:]):
            masks.append(name)
        else:
            photos.append(name)
    by_stem, by_place = defaultdict(list), defaultdict(list)
    for name in photos if masks else ():
        by_stem[stem := _pairing_stem(name)].append(name)
        by_place[stem, place_of(name)].append(name)
    places = {place for _, place in by_place}
    for mask in sorted(masks, key=lambda name: bool(_SECOND_CHOICE.search(name.lower()))):
        stem, place = _pairing_stem(mask), place_of(mask)
        if place not in places:  # MVTec's masks are those of its test images.
            place = place_of(mask.replace("ground_truth/", "test/"))
        found = by_place.get((stem, place), []) if place in places else by_stem.get(stem, [])
        field = next((f for f, mark in _FIELDS.items() if mark.search(mask.lower())), None)
        field = field or label_maps.FIELD
        if len(found) != 1:
            many = f"it could be the mask of {names.some(found)}"
            pairs.orphans[mask] = many if found else "it is a mask, but no image has its name"
        elif (first := pairs.masks.setdefault(found[0], {}).setdefault(field, mask)) != mask:
            if _SECOND_CHOICE.search(mask.lower()):
                pairs.spare.append(mask)
            else:
                pairs.orphans[mask] = f"{found[0]} has the mask {first} already"
    pairs.bare.extend(name for name in photos if name not in pairs.masks)
    return pairs


def _pairing_stem(name: str) -> str:
    stem = names.folded(names.stem(posixpath.basename(name)))
    stem = names.stem(stem) if names.is_image(stem) else stem  # As in a.jpg.png.
    return _IMAGE_STEM.sub("", _MASK_STEM.sub("", stem))
