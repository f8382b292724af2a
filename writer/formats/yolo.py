"""The `yolo` format: a text file of boxes, polygons or keypoints for each image."""

import posixpath
from collections import defaultdict
from dataclasses import replace
from functools import partial

from shards.errors import SourceError
from shards.format import splits
from shards.storage import Entry

from ..annotations import class_lists, companions, file_lists, paired, yolo_file
from ..annotations.yolo_file import Config
from ..files import names, splitting
from ..files.gallery import Gallery, endings, nearby
from ..files.source_files import Files, text_of
from ..jobs.tasks import Problem
from ..options import Options
from ..source import Source
from . import Format

_CLASS_LISTS = ("classes.txt", "labels.txt", "_darknet.labels")

_Groups = dict[str, list[str | Problem]]  # The images of each split.


def recognise(files: Files, options: Options) -> bool:
    """Whether there is a dataset's YAML, or some text file holds labels."""
    probes = paired.probes(names.ending_in((e for e in files.non_images if e.size), "txt"))
    return bool(_configs(files)) or any(
        yolo_file.is_label(files.storage, name, options.encoding) for name in probes
    )


def claimed(files: Files, options: Options) -> set[str]:
    """The text files and the images."""
    return {*names.ending_in(files.non_images, "txt"), *companions.with_descriptions(files)}


def read(files: Files, options: Options) -> Source:
    """Make a sample for each image. One without a label file has no objects."""
    config, config_name = _config(files)
    home = posixpath.dirname(config_name)
    config_url = files.storage.url(config_name)
    files.account.use("class names and splits", files.storage, _configs(files))
    if config_name and not names.ending_in(files.non_images, "txt"):
        files, home = _dataset_of_yaml(files, posixpath.join(home, names.cleaned(config.path))), ""
    gallery = Gallery(files)
    if not gallery.sizes:
        raise SourceError(
            f"There are no images in {gallery.storage.url()}, or it cannot be listed. "
            "Give their folder or archive with --images."
        )
    texts = [name for name in names.ending_in(files.non_images, "txt") if not _is_class_list(name)]
    found = paired.images_of(gallery, dict.fromkeys(texts, ""))
    # Beside labels in their usual place, others are likely a model's predictions.
    found = {name: i for name, i in found.items() if _in_usual_place(name, i.name)} or found
    labels = {image.name: name for name, image in found.items()}
    if not labels:
        raise SourceError(
            f"No image in {gallery.storage.url()} has a label file of its name. Check the path, "
            "give the images' folder with --images, or use --format images."
        )
    notes = [f"Read {config_url}."] if config_name else []
    others = [name for name in texts if name not in found]
    lists = [n for n in others if splits.of_folder(names.stem(posixpath.basename(n)))]
    if config.splits:
        groups = _declared_splits(files, gallery, config, home, config_url, notes)
        _add_undeclared(groups, gallery, labels, options.default_split)
    else:
        if more := [name for name in others if name not in lists and splits.of_list(name)]:
            lists += file_lists.that_name_files(files, more, file_lists.Lookup(gallery.sizes))
        groups = _splits_by_list(files, gallery, lists if options.splits else [], labels)
        groups = groups or _splits_by_folder(gallery, labels, options.answer)
    used = {name for group in groups.values() for name in group if isinstance(name, str)}
    _account_for(files, gallery, groups, labels, [name for name in others if name not in lists])
    if bare := sorted(used - labels.keys()):
        notes.append(f"Kept with no objects, for want of a label file: {names.some(bare)}.")
    if not config.names:
        config = replace(config, names=_classes(files, list(found), notes))
    categories = [{"id": number, "name": name} for number, name in sorted(config.names.items())]
    objects = partial(yolo_file.objects, files.storage, options.encoding, config)
    make = paired.Maker(gallery.storage, objects)
    source = Source(format="yolo", splits=[], notes=notes)
    for split, group in sorted(groups.items()):
        pairs = {Entry(n, gallery.sizes[n], ""): labels.get(n) for n in group if isinstance(n, str)}
        problems = [each for each in group if isinstance(each, Problem)]
        source.splits.append(paired.split_of(split, pairs, problems, make, categories))
    return source


def _account_for(
    files: Files, gallery: Gallery, groups: _Groups, labels: dict[str, str], strays: list[str]
) -> None:
    account, storage = files.account, files.storage
    for split, group in groups.items():
        pictures = [name for name in group if isinstance(name, str)]
        account.use("images", gallery.storage, pictures, split)
        account.use("labels", storage, filter(None, map(labels.get, pictures)), split)
    account.use(
        "class names and splits", storage, filter(_is_class_list, (e.name for e in files.entries))
    )
    remedy = splitting.NO_SPLIT
    photos = (name for name in gallery.sizes if "masks/" not in name.lower())
    account.leave_out("in no split", gallery.storage, photos, remedy)
    account.leave_out("in no split", storage, labels.values(), remedy)
    boxes = any(
        yolo_file.is_label(storage, name, files.options.encoding) for name in paired.probes(strays)
    )
    remedy = "Check that their images are there, under the same names." * boxes
    account.leave_out("of text, as no image's labels", storage, strays, remedy)


def _configs(files: Files) -> list[str]:
    probes = paired.probes(names.ending_in(files.non_images, "yaml", "yml"))
    return [
        name for name in probes if yolo_file.is_config(files.storage, name, files.options.encoding)
    ]


def _config(files: Files) -> tuple[Config, str]:
    """Return the dataset's YAML and its name, which is "" if there is none."""
    found = _configs(files)
    configs = [yolo_file.config(files.storage, name, files.options.encoding) for name in found]
    if any(config != configs[0] for config in configs):
        raise SourceError(
            f"{files.storage.url()} has several YAML files that differ: {names.some(found)}. "
            "Give one of them as SRC."
        )
    return (configs[0], found[0]) if found else (Config(), "")


def _dataset_of_yaml(files: Files, path: str) -> Files:
    """List the dataset of a YAML that was named alone: at its `path`, or else in its folder."""
    if files.place is None or files.place.on_web:
        return files
    stated = files.place._replace(path=posixpath.normpath(posixpath.join(files.place.path, path)))
    for place in (stated, files.place):
        storage = place.open(files.options.storage_options)
        if entries := nearby(files, storage):
            files.seen.extend(entries)
            return replace(files, storage=storage, entries=entries, place=place)
    return files


def _in_usual_place(label: str, image: str) -> bool:
    """Whether a label file is beside its image, or in `labels` where that is in `images`."""
    here, there = (f"/{names.folded(posixpath.dirname(name))}/" for name in (label, image))
    return here in (there, "/labels/".join(there.rsplit("/images/", 1)))


def _declared_splits(
    files: Files, gallery: Gallery, config: Config, home: str, url: str, notes: list[str]
) -> _Groups:
    """Return the splits that the YAML names. One that is wholly absent is passed over."""
    folders = {""}
    for folder in set(map(posixpath.dirname, gallery.sizes)):
        parts = folder.split("/")
        folders |= {"/".join(parts[: depth + 1]) for depth in range(len(parts))}
    groups: _Groups = defaultdict(list)
    for split, paths in config.splits.items():
        absent = []
        for path in map(names.cleaned, paths):
            is_list = names.extension(path) == "txt"
            found = _resolve_path(
                config.path,
                path,
                home,
                {*names.ending_in(files.non_images, "txt")} if is_list else folders,
            )
            if not found and not is_list:
                found = _resolve_respelled(config.path, path, home, folders)
            if len(found) > 1:
                raise SourceError(f"{url}: {path} could be {names.some(found)}. Name its folder.")
            if not found:
                absent.append(path)
            elif is_list:
                listed = _read_image_list(files, gallery, found[0])
                if any(isinstance(each, str) for each in listed):
                    groups[split] += listed
                else:  # Such as COCO's optional test images.
                    absent.append(path)
            else:
                prefix = posixpath.join(found[0], "")
                groups[split] += [name for name in gallery.sizes if name.startswith(prefix)]
        if absent and split in groups:
            groups[split] += [Problem(url, f"{path} has no images") for path in absent]
        elif absent:
            notes.append(f"Passed over the split {split}: {names.some(absent)} has no images.")
    if not groups:
        raise SourceError(
            f"{url} names paths, such as {next(iter(config.splits.values()))[0]}, that are not in "
            f"{gallery.storage.url()}. Mend them, or give the dataset's folder with --images."
        )
    return groups


def _add_undeclared(
    groups: _Groups, gallery: Gallery, labels: dict[str, str], default: str | None
) -> None:
    """Add a folder of test images that the YAML does not name, and put the rest in `default`."""
    declared = {each for group in groups.values() for each in group}
    more = {name: split for split, found in gallery.unlabelled(groups).items() for name in found}
    for name, split in (dict.fromkeys(labels, default) | more).items():
        if split and name not in declared:
            groups[split].append(name)


def _resolve_path(root: str, path: str, home: str, known: set[str]) -> list[str]:
    """Find what a path in the YAML means here. It may start with folders of another machine."""
    whole = names.cleaned(posixpath.join(home, names.cleaned(root), path))
    if (exact := "" if whole == "." else whole) in known:
        return [exact]
    if path == ".":
        return [home] if home in known else []
    # `test/images` must not come down to the `images` of another split.
    parts = path.split("/")
    least = next((n for n in range(1, len(parts) + 1) if splits.of_folder(parts[-n])), 1)
    for ending in (ending for ending in endings(whole) if ending.count("/") + 1 >= least):
        found = sorted(name for name in known if f"/{names.folded(name)}".endswith(f"/{ending}"))
        if found:
            at_home = names.folded(posixpath.join(home, ending))
            return [name for name in found if names.folded(name) == at_home] or found
    return []


def _resolve_respelled(root: str, path: str, home: str, known: set[str]) -> list[str]:
    """Resolve a path whose split has another spelling, such as `valid` for the folder `val`."""

    def plain(name: str) -> str:
        return "/".join((part.isalpha() and splits.kind(part)) or part for part in name.split("/"))

    spelled = {plain(name): name for name in known}
    return [spelled[name] for name in _resolve_path(root, plain(path), home, set(spelled))]


def _read_image_list(files: Files, gallery: Gallery, name: str) -> list[str | Problem]:
    """Return the images that a text file lists."""
    files.account.use("class names and splits", files.storage, [name])
    lines = text_of(files.storage, name, files.options.encoding).splitlines()
    paths = {number: line.strip() for number, line in enumerate(lines, 1) if line.strip()}
    found = gallery.find(list(paths.values()), name, "")
    url = files.storage.url(name)
    return [
        image.name if image else Problem(f"{url}, line {number}", f"{path:.200} was not found")
        for (number, path), image in zip(paths.items(), found, strict=True)
    ]


def _splits_by_list(
    files: Files, gallery: Gallery, lists: list[str], labels: dict[str, str]
) -> _Groups:
    """Return the splits of Darknet's train.txt and valid.txt."""
    contents = {}
    for name in lists:
        lines = _read_image_list(files, gallery, name)
        contents[name] = file_lists.Listed(
            {each: "" for each in lines if isinstance(each, str)},
            [each for each in lines if isinstance(each, Problem)],
        )
    return file_lists.of_splits(files, contents, labels) if contents else {}


def _splits_by_folder(gallery: Gallery, labels: dict[str, str], answer: splits.Answer) -> _Groups:
    """Group images by folder. A folder counts if it has labels or a split's name."""
    folders = set(map(posixpath.dirname, labels))
    kept = [
        name
        for name in gallery.sizes
        if posixpath.dirname(name) in folders or any(map(splits.of_folder, name.split("/")[:-1]))
    ]
    return {split: [*group] for split, group in paired.by_folders(kept, answer).items()}


def _is_class_list(name: str) -> bool:
    return posixpath.basename(name).lower() in _CLASS_LISTS or names.extension(name) == "names"


def _classes(files: Files, labels: list[str], notes: list[str]) -> dict[int, str]:
    """Read Darknet's or labelImg's list of classes, or else use the labels' numbers."""
    storage, encoding = files.storage, files.options.encoding
    lists = {
        tuple(class_lists.names(text_of(storage, entry.name, encoding))): entry.name
        for entry in files.entries
        if _is_class_list(entry.name) and entry.size
    }
    longest = max(lists, key=len, default=())
    for classes, name in lists.items():
        if classes != longest[: len(classes)]:
            raise SourceError(
                f"{storage.url(name)} and {storage.url(lists[longest])} number the classes "
                "differently. Convert their folders one at a time."
            )
    if longest:
        notes.append(f"The classes are the lines of {storage.url(lists[longest])}.")
        return dict(enumerate(longest))
    notes.append("No YAML or classes.txt names the classes, so their numbers are their names.")
    surveyed = paired.inspect_files(
        storage, labels, lambda name: {row[1] for row in yolo_file.rows(storage, name, encoding)}
    )
    return {n: str(n) for _, found in surveyed if isinstance(found, set) for n in found}


FORMAT = Format(
    name="yolo",
    priority=42,
    evidence="a YAML file names classes, or text files hold boxes",
    recognise=recognise,
    read=read,
    options=("images",),
    claimed=claimed,
)
