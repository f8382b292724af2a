"""Reviewing the files that a format has left unused, to decide which of them are data."""

import posixpath
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from shards.errors import SourceError
from shards.format import splits
from shards.storage import Entry, Storage

from . import account, archives, names
from .source_files import Files, head_of

_ILLUSTRATION = re.compile(
    r"(?:\A|/)(?:(?:docs?|assets|figures?|figs)/|(?:cover|folder|logo|icon|banner|teaser|thumbnail"
    r"|preview|overview|diagram|figure|fig|plot|screenshot)(?![a-z])[^/]*\Z)",
    re.IGNORECASE,
)
_LIST = re.compile("list|ids|files|images|names")
MOST_ILLUSTRATIONS = 20
_README_BYTES = 1 << 18
_TAR_MEMBERS = 100  # To list all of a compressed tar, it would have to be read whole.
_NO_DATA = (
    *("py", "ipynb", "sh", "m", "c", "h", "cpp", "js", "css", "html", "md", "rst"),
    *("yaml", "yml", "toml", "cfg", "log", "cache", "lock", "idx", "index"),
)
_MANY_FILES, _MANY_BYTES = 20, 1 << 20


def review(files: Files, has_splits: bool) -> None:
    """Excuse the files that merely come with a download, and flag data of an unknown kind."""
    unused = [url for url in files.account.unused() if not names.is_paperwork(url)]
    if files.options.format and files.account.used("images"):
        others = files.account.unclaimed(
            url
            for url in unused
            if account.is_mask(url.removeprefix(files.account.exclusions.root))
            or names.extension(url) in ("xml", "json", "csv")
        )
        files.account.revise("of annotations that --format does not choose", others, "")
    pictures = [url for url in unused if names.is_image(url)]
    if shown := illustrations(files, pictures):
        of_samples = set(map(names.folder, files.account.used("images")))
        apart = (url for url in shown if names.folder(url) not in of_samples)
        files.account.revise("of illustrations", apart, "")
    if packed := {url for url in unused if archives.SUFFIX.search(url)}:
        files.account.revise("whose contents lie beside it", _unpacked_archives(files, packed), "")
    unknown = files.account.unclaimed(u for u in unused if account.remedy_by_kind(u) is None)
    if files.options.splits and not has_splits:
        files.account.revise(
            "that may list a split, in a way that is not understood",
            filter(_may_list_a_split, unknown),
            "Give each split a list such as test.txt, with a file's path on each line, or give "
            "--no-splits.",
        )
    files.account.revise(
        "of a kind that is not read, but that is most of the source",
        _dominant_files(files, [url for url in unknown if names.extension(url) not in _NO_DATA]),
        "Name them in a table, and store them with --field FIELD=COLUMN.",
    )


def _may_list_a_split(url: str) -> bool:
    name = posixpath.basename(url).lower()
    if names.extension(name) not in ("txt", "lst", "list"):
        return False
    if re.search(r"(?<![a-z])(?:split|partition)", name):
        return True
    is_held_out = splits.kind(splits.of_list(name) or "") not in (None, "train", "trainval")
    return is_held_out and bool(splits.of_folder(names.stem(name)) or _LIST.search(name))


def illustrations(files: Files, pictures: list[str]) -> list[str]:
    """Pick the images that are named like figures or shown in a README, if they are few."""
    if not pictures:
        return []
    readmes = [e.name for e in files.non_images if e.name.lower().endswith("readme.md")][:8]
    text = "".join(head_of(files.storage, name, _README_BYTES, None) for name in readmes)
    shown = set(re.findall(r"[^\s/()\"'<>=]+", text))
    root = files.account.exclusions.root
    found = [
        url
        for url in pictures
        if _ILLUSTRATION.search(url.removeprefix(root)) or posixpath.basename(url) in shown
    ]
    return found if len(found) <= MOST_ILLUSTRATIONS else []


def _unpacked_archives(files: Files, packed: set[str]) -> Iterator[str]:
    """Yield the archives whose contents also lie unpacked among the source's files."""
    loose = [entry for entry in files.entries if not archives.SUFFIX.search(entry.name)]
    known = {(posixpath.basename(entry.name), entry.size) for entry in loose}
    folders = {part for f in {names.folder(entry.name) for entry in loose} for part in f.split("/")}
    room = sum(entry.size + 4096 for entry in loose) + (1 << 16)
    for entry in files.non_images:
        if (url := files.storage.url(entry.name)) in packed and entry.size <= room:
            with suppress(SourceError), archives.reading(url):
                inside = [
                    e
                    for e in _list_archive(files.storage, entry.name)
                    if not names.is_hidden(e.name)
                ]
                members = [(posixpath.basename(each.name), each.size) for each in inside]
                # ImageNet's tar holds a tar for each class, and those become folders.
                if members and all(
                    each in known
                    or (archives.SUFFIX.search(each[0]) and names.stem(each[0]) in folders)
                    for each in members
                ):
                    yield url


def _list_archive(storage: Storage, name: str) -> list[Entry]:
    """List all the files of a zip, or the first files of a tar."""
    with storage.open(name) as file:
        if not archives.is_tar(name):
            listed = zipfile.ZipFile(file).infolist()
            return [
                Entry(names.cleaned(i.filename), i.file_size, "") for i in listed if not i.is_dir()
            ]
        first = islice(archives.tar_entries(archives.decompressed(file)), _TAR_MEMBERS)
        return [
            Entry(names.cleaned(each.name.decode(errors="surrogateescape")), each.size, "")
            for each in first
            if each.target is None
        ]


def _dominant_files(files: Files, unknown: list[str]) -> list[str]:
    """Return the files of an extension that makes up most of the source, by count or by size.

    Those that are named after a sample's file, as TIMIT's `.phn` are, only describe it.
    """
    if not unknown:
        return []
    wanted, by_kind = set(unknown), defaultdict[str, dict[str, int]](dict)
    for entry in files.non_images:
        if (url := files.storage.url(entry.name)) in wanted:
            by_kind[names.extension(entry.name)][url] = entry.size
    half = sum(entry.size for entry in files.entries) // 2
    large = [
        sizes
        for sizes in by_kind.values()
        if len(sizes) > max(_MANY_FILES, len(files.entries) // 2)
        or sum(sizes.values()) > max(_MANY_BYTES, half)
    ]
    stems = {_base_stem(url) for url in files.account.used()} if large else set()
    return [url for sizes in large for url in sizes if _base_stem(url) not in stems]


def _base_stem(url: str) -> str:
    return names.stem(posixpath.basename(url))
