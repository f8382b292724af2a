"""The names and colours of a segmentation set's classes, from the lists that tools write."""

import csv
import posixpath
import re
from typing import NamedTuple

from shards.errors import SourceError

from ...files.source_files import Files, text_of

_FILE = re.compile(
    r"(_?class(es|[-_ ]?(names|dict\w*|list))|label(s|[-_]?(map|colou?rs|class_dict))|codes"
    r"|objectinfo150)\.(txt|csv|tsv)"
)
_HEADER = re.compile(r"(pixel value|idx|id|index|names?|class(es|[ _]?names?)?|r|red)\W", re.I)
_MOST_CLASSES = 1 << 16

# These two sets are published without a list.
_VOC = (
    "background,aeroplane,bicycle,bird,boat,bottle,bus,car,cat,chair,cow,diningtable,dog,horse,"
    "motorbike,person,pottedplant,sheep,sofa,train,tvmonitor"
)
_CITYSCAPES = (
    "unlabeled,ego vehicle,rectification border,out of roi,static,dynamic,ground,road,sidewalk,"
    "parking,rail track,building,wall,fence,guard rail,bridge,tunnel,pole,polegroup,traffic light,"
    "traffic sign,vegetation,terrain,sky,person,rider,car,truck,bus,caravan,trailer,train,"
    "motorcycle,bicycle"
)


class Classes(NamedTuple):
    names: list[str]  # By label. A label that the list leaves out is named by its number.
    colours: dict[int, int]  # The label of each colour, which is R + 256 G + 65,536 B.


def lists_among(files: Files) -> list[str]:
    """The files that are named as lists of classes are."""
    return [e.name for e in files.entries if _FILE.fullmatch(posixpath.basename(e.name).lower())]


def read(files: Files, mask_url: str) -> Classes:
    """The classes in a source's lists, which must agree, or else those of a well-known set."""
    listed = lists_among(files)
    found = {name: _parsed(files, name) for name in listed}
    files.account.use("class names", files.storage, listed)
    best = max(found.values(), key=lambda each: (len(each.colours), len(each.names)), default=None)
    for name, classes in found.items():
        if best and classes.names != best.names[: len(classes.names)]:
            other = next(other for other in found if found[other] is best)
            raise SourceError(
                f"{files.storage.url(name)} and {files.storage.url(other)} number the classes "
                "differently. Remove one, or convert their folders one at a time."
            )
    if best is not None:
        return best
    if re.search(r"_gt(fine|coarse)_labelids", mask_url.lower()):
        return Classes(_CITYSCAPES.split(","), {})
    return Classes(_VOC.split(",") if re.search(r"/voc20\d\d/", mask_url.lower()) else [], {})


def _parsed(files: Files, name: str) -> Classes:
    """Each line has a name, and maybe its label, its colour, or both in this order."""
    lines = map(str.strip, text_of(files.storage, name, files.options.encoding).splitlines())
    rows = [line for line in lines if line.strip(",;") and not line.startswith(("#", "__ignore__"))]
    if rows and _HEADER.match(rows[0]) and not re.search(r"\d", rows[0]):
        del rows[0]
    cells = list(map(_cells, rows))
    named: dict[int, str] = {}
    colours: dict[int, int] = {}
    plain = not all(len(row) > 1 and any(map(_is_number, row)) for row in cells[:2])
    for place, (line, row) in enumerate(zip(rows, cells, strict=True)):
        numbers = [] if plain else [cell for cell in row if _is_number(cell)]
        colour = numbers[-3:] if len(numbers) in (3, 4) and "." not in "".join(numbers) else []
        label = float(numbers[0]) if len(numbers) > len(colour) else place
        too_high = label >= _MOST_CLASSES or any(int(part) > 255 for part in colour)
        if label in named or label % 1 or too_high or not (plain or numbers):
            raise SourceError(
                f"{files.storage.url(name)}: {line!r:.80} is not a class with a label or a colour "
                "of its own. Write each line as a name, as 'label, name' or as 'name, r, g, b'."
            )
        words = [cell for cell in row if not _is_number(cell)]
        named[int(label)] = line if plain else " ".join(words) or str(int(label))
        if colour:
            colours.setdefault(int.from_bytes(map(int, colour), "little"), int(label))
    return Classes([named.get(n, str(n)) for n in range(max(named, default=-1) + 1)], colours)


def _cells(line: str) -> list[str]:
    if cvat := re.fullmatch(r"(.+?):(\d+),(\d+),(\d+):.*", line):
        return list(cvat.groups())
    mark = next((mark for mark in "\t;," if mark in line), " ")
    cells = [
        cell.strip() for cell in next(csv.reader([line], delimiter=mark, skipinitialspace=True))
    ]
    # CamVid sets a colour's numbers apart with spaces, and the name with a tab.
    return [
        p
        for cell in cells
        if cell
        for p in (cell.split() if re.fullmatch(r"[\d ]+", cell) else [cell])
    ]


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", cell) is not None
