"""The `voc` format: Pascal VOC, an XML file for each image."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial

from shards.errors import SourceError
from shards.format import splits
from shards.format.images import Header
from shards.storage import Entry, Storage

from ..annotations import companions, detection, file_lists, paired, voc_file
from ..annotations.detection import Annotation
from ..files import names, splitting
from ..files.gallery import Gallery
from ..files.source_files import Files
from ..jobs.tasks import Problem
from ..options import Options
from ..source import Source
from . import Format

_LIST_FOLDERS = ("imagesets/main", "imagesets", "imagesets/cls-loc", "imagesets/segmentation")
# As published, VOC also holds masks, and images that only its other tasks use.
_OF_A_RELEASE = re.compile(
    r"(?:.*/)?(?:Segmentation(?:Class|Object)/\w+\.png|\w+/20[01]\d_\d{6}\.(?:xml|jpg))"
)

_Groups = dict[str, list[str | Problem]]  # The XML files of each split.


def recognise(files: Files, options: Options) -> bool:
    """Whether some XML file is VOC's."""
    probes = paired.probes(names.ending_in(files.non_images, "xml"))
    return any(voc_file.looks_right(files.storage, name, options.encoding) for name in probes)


def claimed(files: Files, options: Options) -> set[str]:
    """The XML files, the images, and the CSV copy of the boxes that many tutorials make."""
    taken = {
        *names.ending_in(files.non_images, "xml"),
        *_csv_copies(files),
        *companions.with_descriptions(files),
    }
    return taken.difference(names.ending_in(files.non_images, "txt"))  # They may be YOLO's labels.


def _csv_copies(files: Files) -> list[str]:
    tables = paired.probes(names.ending_in(files.non_images, "csv"))
    return [name for name in tables if b"xmin" in files.storage.read(name, 0, 256).lower()]


def read(files: Files, options: Options) -> Source:
    """Make a sample for each XML file. Categories are the sorted names in all splits, from 1."""
    storage = files.storage
    stated, faults, labels = _survey(files)
    gallery = Gallery(files)
    found = paired.images_of(gallery, stated)
    if not found:
        raise SourceError(
            f"The image of {storage.url(min(stated))} is not in {gallery.storage.url()}, nor are "
            "the others. Give their folder with --images."
        )
    notes = [f"Read {len(stated):,} XML files, with images in {gallery.storage.url()}."]
    groups = _splits_by_list(files, list(stated), notes) if options.splits else {}
    groups = groups or _splits_by_folder(list(stated), found, options.answer)
    for split in groups.keys() - splits.without_unions(groups, options.split):
        del groups[split]
        notes.append(f"Passed over {split}, beside train and val. --split {split} converts it.")
    account = files.account
    numbers = {label: number for number, label in enumerate(sorted(labels), 1)}
    categories = [{"id": number, "name": label} for label, number in numbers.items()]
    make = paired.Maker(gallery.storage, partial(_objects, storage, options.encoding, numbers))
    source = Source(format="voc", splits=[], notes=notes)
    for split, group in groups.items():
        pairs: dict[Entry, str | None] = {}
        problems = []
        for name in group:
            if isinstance(name, Problem):
                problems.append(name)
            elif name in faults or name not in found:
                absent = f"it has no image of its own in {gallery.storage.url()}"
                problems.append(Problem(storage.url(name), faults.get(name, absent)))
            else:
                pairs[found[name]] = name
        account.use(
            "annotations", storage, (name for name in group if isinstance(name, str)), split
        )
        account.use("images", gallery.storage, (image.name for image in pairs), split)
        source.splits.append(paired.split_of(split, pairs, problems, make, categories))
    for split, pictures in gallery.unlabelled(groups).items():
        account.use("images", gallery.storage, pictures, split)
        pairs = {Entry(name, gallery.sizes[name], ""): None for name in pictures}
        source.splits.append(paired.split_of(split, pairs, [], make, categories))
    unread = (found[name].name for name in faults if name in found)
    account.leave_out("whose XML cannot be read", gallery.storage, unread, "")
    _leave_out_others(files, gallery, stated, found)
    return source


def _survey(files: Files) -> tuple[dict[str, str], dict[str, str], set[str]]:
    """Return the image that each VOC file names, the files' errors, and the classes."""
    stated, faults, labels = {}, {}, set()
    load = partial(voc_file.load, files.storage, encoding=files.options.encoding)
    for name, contents in paired.inspect_files(
        files.storage, names.ending_in(files.non_images, "xml"), load
    ):
        if isinstance(contents, SourceError):
            stated[name], faults[name] = "", str(contents)
        elif contents is not None:
            stated[name] = contents.filename
            labels |= {unicodedata.normalize("NFC", label) for label, _ in contents.objects}
    if len(faults) == len(stated):
        for name, fault in faults.items():
            raise SourceError(f"{files.storage.url(name)}: {fault.rstrip('.')}. Mend it.")
        raise SourceError(
            f"{files.storage.url()} holds no VOC file, which is XML with <annotation> at its root. "
            "Check the path."
        )
    return stated, faults, labels


def _lists(files: Files) -> dict[str, list[str]]:
    """Find the files in ImageSets that each list a split, by the folder that they are for."""
    ranked: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names.ending_in(files.non_images, "txt"):
        folder, file = posixpath.split(name)
        for rank, usual in enumerate(_LIST_FOLDERS):
            if f"/{folder.lower()}".endswith(f"/{usual}") and splits.of_folder(names.stem(file)):
                ranked[folder[: -len(usual)]][rank].append(name)
    return {root: found[min(found)] for root, found in ranked.items()}


def _splits_by_list(files: Files, described: list[str], notes: list[str]) -> _Groups:
    """Return the splits that ImageSets or other lists give. Those of several years are joined."""
    contents: dict[str, file_lists.Listed] = {}
    for root, lists in _lists(files).items():
        lookup = file_lists.Lookup(name for name in described if name.startswith(root))
        contents |= {
            name: file_lists.read(files, name, lookup, "XML file", notes) for name in lists
        }
    if not contents and (
        others := [*filter(splits.of_list, file_lists.candidates(files, described))]
    ):
        lookup = file_lists.Lookup(described)
        for name in file_lists.that_name_files(files, others, lookup):
            contents[name] = file_lists.read(files, name, lookup, "XML file", notes)
    return file_lists.of_splits(files, contents, described) if contents else {}


def _splits_by_folder(
    described: list[str], found: Mapping[str, Entry], answer: splits.Answer
) -> _Groups:
    """Return the splits that the folders of the XML files give, or else those of their images."""
    groups: _Groups = {s: [*group] for s, group in paired.by_folders(described, answer).items()}
    if "" in groups:
        owners = {image.name: name for name, image in found.items()}
        if "" not in (by_image := paired.by_folders(owners, answer)):
            groups = {split: [owners[i] for i in group] for split, group in by_image.items()}
            groups[min(groups)] += [name for name in described if name not in found]
    return groups


def _leave_out_others(
    files: Files, gallery: Gallery, stated: Collection[str], found: Mapping[str, Entry]
) -> None:
    """Account for the files that no split has used."""
    account, storage = files.account, files.storage
    if any("imagesets/segmentation/" in entry.name.lower() for entry in files.non_images):
        for place, paths in ((storage, stated), (gallery.storage, gallery.sizes)):
            others = (name for name in paths if _OF_A_RELEASE.fullmatch(name))
            account.leave_out("of VOC's other tasks", place, others, "")
    account.leave_out("in no split", storage, stated, splitting.NO_SPLIT)
    described = [image.name for image in found.values()]
    account.leave_out("in no split", gallery.storage, described, splitting.NO_SPLIT)
    account.leave_out("of other XML", storage, names.ending_in(files.non_images, "xml"))
    account.leave_out("that repeat the boxes", storage, _csv_copies(files), "")
    folders = set(map(posixpath.dirname, described))
    beside = [name for name in gallery.sizes if posixpath.dirname(name) in folders]
    gallery.leave_out_others("that no XML file describes", beside)


def _objects(
    storage: Storage, encoding: str | None, numbers: Mapping[str, int], name: str, header: Header
) -> list[Annotation]:
    try:
        contents = voc_file.load(storage, name, encoding)
        if contents is None:
            raise SourceError("it changed during the conversion")
        return [
            detection.align(annotation, header, contents.size)
            | {"category_id": numbers[unicodedata.normalize("NFC", label)]}
            for label, annotation in contents.objects
        ]
    except SourceError as error:
        raise SourceError(f"{storage.url(name)}: {error}") from None


FORMAT = Format(
    name="voc",
    priority=41,
    evidence="XML files have <annotation> at their root",
    recognise=recognise,
    read=read,
    options=("images",),
    claimed=claimed,
)
