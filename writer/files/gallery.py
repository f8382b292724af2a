"""Finding the images that an annotation file names, wherever the two were put."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from urllib.parse import unquote

from shards.errors import SourceError, StorageError
from shards.format import splits
from shards.storage import Entry, Storage, listing

from . import names
from .account import is_mask
from .source_files import Files, open_files

_ANNOTATION_FOLDERS = ("annot", "label", "json")
_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages", "data")
_USUAL_BYTES = 200_000  # Of an image on a web server, which would take a request to measure.


class Gallery:
    """The images of a source: at `--images`, or else among its files, in its archives or nearby."""

    def __init__(self, files: Files) -> None:
        self._given, self._account = files.options.images is not None, files.account
        self._annotations_in = ""  # The source's folder, seen from the gallery's.
        found = self._find_image_files(files)
        self.storage = found.storage
        self._is_in_source = not self._given and _has_images(_unpack_until_images(files))
        self.on_web = found.place is not None and found.place.on_web and not _has_images(found)
        self.sizes = {e.name: e.size for e in found.entries if names.is_image(e.name)}
        self._by_ending: dict[str, list[str]] = defaultdict(list)  # Without the extension.
        for name in self.sizes:
            for ending in endings(names.stem(name)):
                self._by_ending[ending].append(name)

    def _find_image_files(self, files: Files) -> Files:
        options, place = files.options, files.place
        if self._given:
            place = listing.Place.of(options.images)
            if not (place.on_web and not names.extension(place.path)):
                given = files.stack.enter_context(
                    open_files(options.images, options, account=files.account)
                )
                files.seen.extend(given.seen)
                return _unpack_until_images(given)
        elif _has_images(inside := _unpack_until_images(files)) or place is None:
            return inside
        elif (folder := posixpath.basename(place.path)).lower().startswith(_ANNOTATION_FOLDERS):
            place, self._annotations_in = place.parent, folder
        storage = place.open(options.storage_options)
        entries = [] if place.on_web else nearby(files, storage)
        files.seen.extend(entry for entry in entries if names.is_image(entry.name))
        return replace(files, storage=storage, entries=entries, place=place)

    def leave_out_others(
        self, why: str, unused: Collection[str], *, all_splits: bool = True, bad_records: int = 0
    ) -> None:
        """Account for images without annotations. After --split, they may be another split's.

        Each of the `bad_records` may have described one of them, and is reported by itself.
        """
        remedy = "Add their annotations, or convert them with --format images."
        if not all_splits:
            why, remedy = "that the chosen split does not name", ""
        elif (
            bad_records
            and len(self._account.unclaimed(map(self.storage.url, unused))) <= bad_records
        ):
            why, remedy = "whose records cannot be read", ""
        self._account.leave_out(why, self.storage, unused, remedy)

    def unlabelled(self, described: Collection[str]) -> dict[str, list[str]]:
        """Return the test images, by split, of the splits that are not among those `described`.

        Their labels are withheld, and they become samples without annotations.
        """
        taken, found = set(map(splits.kind, described)), defaultdict(list)
        for name in self.sizes if self._is_in_source and all(described) else ():
            split = splits.of_path(f"{names.folder(name)}/") or ""
            is_test = splits.kind(split) in {"test", "unlabeled"} - taken and not is_mask(name)
            if is_test and self._account.unclaimed([self.storage.url(name)]):
                found[split].append(name)
        return found

    def find(
        self, wanted: Sequence[str], source: str, split: str, *, stems: bool = False
    ) -> list[Entry | None]:
        """Find the file for each path that the annotation file `source` gives, or None.

        A path may start with folders of another machine. All are looked up in one folder, so that a
        missing image is not mistaken for its namesake in another. With `stems`, any extension fits.
        """
        home = posixpath.dirname(posixpath.join(self._annotations_in, source))
        if posixpath.basename(home).lower().startswith(_ANNOTATION_FOLDERS):
            home = posixpath.dirname(home)
        home = "" if self._given else home
        wanted = [names.cleaned(path) for path in wanted]
        if self.on_web:
            return self._probe(wanted, home, split)
        kind = splits.kind(split)
        # Label Studio writes its paths as in URLs.
        choices = [
            self._candidates(p, kind, stems) or self._candidates(unquote(p), kind, stems)
            for p in wanted
        ]
        if all(len(found) < 2 for found in choices):
            paths = [next(iter(found.values()), None) for found in choices]
        else:
            folder = self._best_folder(
                Counter(f for found in choices for f in found), home, split, source
            )
            paths = [found.get(folder) for found in choices]
        return [None if path is None else Entry(path, self.sizes[path], "") for path in paths]

    def _candidates(self, path: str, kind: str | None, stems: bool) -> dict[str, str]:
        """Find the files that share the longest ending with a path, by the folder before that."""
        for ending in endings(names.stem(path)):
            found: dict[str, str] = {}
            for name in self._by_ending.get(ending, ()):
                if not stems and names.extension(name) != names.extension(path):
                    continue
                folder = "/".join(name.split("/")[: -ending.count("/") - 1])
                exact = posixpath.basename(name) == posixpath.basename(path)
                if not of_another_split(folder, kind) and (exact or folder not in found):
                    found[folder] = name
            if found:
                return found
        return {}

    def _best_folder(self, counts: Counter[str], home: str, split: str, source: str) -> str:
        def merit(folder: str) -> tuple[int, ...]:
            parts = folder.lower().split("/")
            shared = posixpath.commonpath([folder, home])
            return (
                split.lower() in parts if split else False,
                bool(splits.kind(split)) and splits.kind(split) in map(splits.kind, parts),
                len(shared),
                folder == home or any(part in _IMAGE_FOLDERS for part in parts),
                counts[folder],
                folder == home,
            )

        most = max(counts.values())
        merits = {folder: merit(folder) for folder in counts if 2 * counts[folder] >= most}
        best = sorted(folder for folder in merits if merits[folder] == max(merits.values()))
        if len(best) > 1:
            raise SourceError(
                f"The images that {source} names could be those in any of "
                f"{names.some([self.storage.url(folder) for folder in best])}. "
                "Choose the folder with --images."
            )
        return best[0]

    def _probe(self, wanted: list[str], home: str, split: str) -> list[Entry | None]:
        """A web server cannot be listed, so ask it for the first image in the usual places."""
        usual = ["", split, f"images/{split}", "images"]
        for folder in dict.fromkeys(posixpath.join(home, f).rstrip("/") for f in usual):
            for keep in (str, posixpath.basename):
                paths = [posixpath.join(folder, keep(path).lstrip("/")) for path in wanted]
                try:
                    self.storage.size(paths[0])
                except StorageError:
                    continue
                return [Entry(path, _USUAL_BYTES, "") for path in paths]
        return [None] * len(wanted)


def nearby(files: Files, storage: Storage) -> list[Entry]:
    """List a folder that SRC does not name, without the files that `--exclude` names."""
    entries = {storage.url(entry.name): entry for entry in listing.visible(storage)}
    excluded = files.account.exclusions.excluded_among(entries)
    return [entry for url, entry in entries.items() if url not in excluded]


def _unpack_until_images(files: Files) -> Files:
    while not _has_images(files) and files.has_archives:
        files = files.unpacked
    return files


def _has_images(files: Files) -> bool:
    return any(names.is_image(entry.name) for entry in files.entries)


def endings(path: str) -> list[str]:
    """Return a folded path, and each suffix of it that starts at a folder."""
    parts = names.folded(path).split("/")
    return ["/".join(parts[at:]) for at in range(len(parts))]


def of_another_split(folder: str, kind: str | None) -> bool:
    """Whether a folder's path names a split of another kind than this one."""
    kinds = set(filter(None, map(splits.kind, folder.split("/"))))
    # `trainval` holds both `train` and `val`.
    return bool(kind and kinds and not any(k in kind or kind in k for k in kinds))
