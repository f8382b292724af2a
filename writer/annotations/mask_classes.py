"""The names and colours of a segmentation set's classes, from the lists that tools write."""

import posixpath
import re
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import msgspec

from shards.errors import SourceError

from ..files.source_files import Files, text_of
from ..tables.table_files import rows_of
from . import class_lists

_FILE = re.compile(
    r"(_?class(es|[-_ ]?(names|dict\w*|list))|label(s|[-_]?(map|colou?rs|class_dict))|codes"
    r"|objectinfo150)\.(txt|csv|tsv)"
)
# The columns of the name, the label, and red, green and blue.
_COLUMNS = (
    r"(class|label)?[ _]?names?|class(es)?|category",
    "(pixel )?value|(class|label)?[ _]?(idx|id|index)|label",
    "r|red",
    "g|green",
    "b|blue",
)
_HEADER = re.compile(
    rf'(^|[,;\t|]) *"?({_COLUMNS[0]})"? *([,;\t|]|\r?$)', re.IGNORECASE | re.MULTILINE
)
_TITLES = re.compile(
    r"((id|index|idx|value)\W+)?(name|class|label|category)(\W+id)?", re.IGNORECASE
)
_FORMS = (
    re.compile(r"(?P<numbers>\d+(?:[,;:|\s]+\d+)*)(?:[,;:|=\s]+(?:- )?|[.)] )(?P<name>\D.*)"),
    re.compile(
        r"(?P<name>.*?\D)\s*[,;:|=\t][\s(\[]*(?P<numbers>\d+(?:[,;|\s]+\d+)*)[)\]]?(?::.*)?"
    ),
    re.compile(r"(?P<name>.*?\D) +(?P<numbers>\d+ +\d+ +\d+)"),
)
_Whole = Annotated[int, msgspec.Meta(ge=0, lt=1 << 16)]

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
    """Find the files that are named like lists of classes."""
    return [e.name for e in files.entries if _FILE.fullmatch(posixpath.basename(e.name).lower())]


def read(files: Files, mask_url: str) -> Classes:
    """Read the classes from a source's lists, which must agree, or use a well-known set's."""
    listed = lists_among(files)
    found = {name: _read_list(files, name) for name in listed}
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


def _read_list(files: Files, name: str) -> Classes:
    text = text_of(files.storage, name, files.options.encoding)
    tabular = _HEADER.search(text) and re.search(r"[,;\t|]", text)
    if _HEADER.search(text) and _has_one_row(text):
        raise SourceError(
            f"{files.storage.url(name)} seems to have only a header, {text.strip()!r:.80}, and no "
            "classes. Write a line for each class, or remove the file."
        )
    entries = _table_entries(files, name) if tabular else _line_entries(text)
    named: dict[int, str] = {}
    colours: dict[int, int] = {}
    for place, (title, numbers) in enumerate(entries):
        try:
            whole = [msgspec.convert(number, _Whole, strict=False) for number in numbers]
            label = whole.pop(0) if len(whole) in (1, 4) else place
            if label in named or len(whole) not in (0, 3) or not title:
                raise ValueError(title)
            if whole:
                colours.setdefault(int.from_bytes(whole, "little"), label)
        except (ValueError, msgspec.ValidationError):
            raise SourceError(
                f"{files.storage.url(name)}: {[title, *numbers]!r:.80} is not a class with a label "
                "or a colour of its own. Write each as a name, 'label, name' or 'name, r, g, b'."
            ) from None
        named[label] = str(title).strip()
    return Classes([named.get(n, str(n)) for n in range(max(named, default=-1) + 1)], colours)


def _has_one_row(text: str) -> bool:
    return sum(bool(line.strip(",;|\t ")) for line in text.splitlines()) == 1


def _table_entries(files: Files, name: str) -> Iterator[tuple[Any, list[Any]]]:
    """Yield each class's name, with any label and colour, from a table with a header."""
    for row in rows_of(files.storage, name, files.options):
        found = (next((c for c in row if re.fullmatch(p, c, re.I)), None) for p in _COLUMNS)
        title, *numbers = found
        yield row.get(title or ""), [row[column] for column in numbers if column]


def _line_entries(text: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the same from plain lines. Numbers count as labels only if most lines have them."""
    kept = (line for line in text.splitlines() if not line.lstrip().startswith("#"))
    lines = [line for line in class_lists.lines("\n".join(kept)) if line not in ("", "__ignore__")]
    if len(lines) > 1 and _TITLES.fullmatch(lines[0]):
        del lines[0]
    matches = [
        next(filter(None, (form.fullmatch(line) for form in _FORMS)), None) for line in lines
    ]
    numbered = 2 * sum(map(bool, matches)) > len(lines)
    for line, match in zip(lines, matches, strict=True):
        if not numbered:
            yield line, []
        elif match:
            yield match["name"].strip("\"' "), re.findall(r"\d+", match["numbers"])
        else:
            yield line, ["no number"]
