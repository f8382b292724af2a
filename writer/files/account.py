"""The account of what became of each source file. Data that nothing uses stops a conversion."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shards.errors import SourceError
from shards.format import images, media, splits
from shards.storage import Entry, Storage

from . import exclusions, names

_NAMES_SHOWN = 5
_MASKS = re.compile(r"segmentation(class|object)|masks?[/.]|gtfine")

# The kinds of file that look like data: their extensions, and what to do if they were left out.
_KINDS = {
    "Convert the images by themselves, or give the --image-column of a table that names them.": (
        " ".join(images.EXTENSIONS)
    ),
    "Save the images as JPEG, PNG or another format that is read.": (
        "heic heif jxl cr2 cr3 nef arw dng orf raf rw2 psd exr dcm nii nrrd mha svg"
    ),
    "Convert the tables or annotations by themselves, or choose their --format.": (
        "csv tsv jsonl ndjson json parquet parq pq arrow arrows feather ipc xml tfrecord tfrecords"
    ),
    "Save the tables as CSV or Parquet.": "xlsx xlsm xls ods sqlite db orc avro",
    "Unpack the archives, or convert them by themselves.": "zip tar tgz tbz2 txz tzst 7z rar",
    "Convert the sounds with --format audio, or name them in a table.": (
        " ".join(media.AUDIO.extensions)
    ),
    "Convert the videos with --format video, or name them in a table.": (
        " ".join(media.VIDEO.extensions)
    ),
    "Name the files in a table, and store them with --field FIELD=COLUMN.": (
        "npy npz pt pth safetensors h5 hdf5 mat pkl pickle cls"
    ),
}
_REMEDIES = {extension: remedy for remedy, each in _KINDS.items() for extension in each.split()}


@dataclass(frozen=True, kw_only=True)
class FileGroup:
    """Files of a source that met the same end.

    Attributes:
        used: Whether they went into the dataset.
        what: What they became, such as "images", or why they were left out.
        count: How many there are.
        names: The first few, relative to the source.
        remedy: What to do, if they are data that would be passed over. That stops a conversion,
            so only a dry run has one.
        exclude: With a remedy, the patterns for `exclude=` that leave the files out.

    Example:
        >>> done = shards.convert("photos/", "data/copy")
        >>> left_out = sum(group.count for group in done.files if not group.used)
    """

    used: bool
    what: str
    count: int
    names: list[str]
    remedy: str | None = None
    exclude: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        count = "1 file" if self.count == 1 else f"{self.count:,} files"
        shown = ", ".join(self.names[:3]) + f" and {self.count - 3:,} more" * (self.count > 3)
        if self.used:
            return f"Read {count} as {self.what}: {shown}."
        return f"{'Would pass' if self.remedy else 'Passed'} over {count} {self.what}: {shown}."

    @property
    def warning(self) -> str:
        """Why these files stop a conversion, and what to do about it."""
        return f"{self} {self.remedy} Or go on without them: {exclusions.as_flags(self.exclude)}"


class _Fate(NamedTuple):
    """What became of a file, or why it was left out."""

    used: bool
    what: str
    split: str | None = None
    # None takes the remedy for the file's kind. "" means that no data is lost.
    remedy: str | None = None
    is_listed: bool = True


_UNCLAIMED = _Fate(False, "of another kind")
_UNWANTED = _Fate(False, "at --images that nothing names", remedy="")
_HIDDEN = _Fate(False, "of a hidden kind", remedy="")
_EXCLUDED = _Fate(False, "that --exclude names", remedy="")
_OTHER_SPLIT = _Fate(False, "of another split", remedy="")
_UNREADABLE = _Fate(False, "that could not be read", remedy="")  # They are listed one by one.


class Account:
    """The files that were listed for a conversion, by URL, and the fate of each."""

    def __init__(self, exclude: Sequence[str] = (), root: str = "") -> None:
        self.exclusions = exclusions.Exclusions(exclude, root)
        self._fates: dict[str, _Fate] = {}

    def admit(
        self,
        storage: Storage,
        entries: list[Entry],
        hidden: Iterable[str] = (),
        *,
        is_source: bool = True,
    ) -> list[Entry]:
        """Add files to the account, and return those that `--exclude` does not name.

        With `is_source=False`, they are only a place where the source's files are looked for, so
        leaving one unused loses nothing.
        """
        urls = [storage.url(entry.name) for entry in entries]
        excluded = self.exclusions.excluded_among(urls)
        self._fates |= dict.fromkeys(sorted(excluded), _EXCLUDED)
        listed = _UNCLAIMED if is_source else _UNWANTED
        for each, fate in ((urls, listed), (map(storage.url, hidden), _HIDDEN)):
            for url in each:
                self._fates.setdefault(url, fate)
        if excluded:
            return [entry for entry, url in zip(entries, urls, strict=True) if url not in excluded]
        return entries

    def use(
        self, what: str, storage: Storage, used: Iterable[str], split: str | None = None
    ) -> None:
        """Record what some files become, and in which split if they belong to one."""
        fate = _Fate(True, what, split)
        for url in map(storage.url, used):
            earlier = self._fates.get(url, _UNCLAIMED)
            shared = earlier.used and earlier.split != split
            self._fates[url] = fate._replace(split=None) if shared else fate

    def leave_out(
        self, why: str, storage: Storage, unused: Iterable[str], remedy: str | None = None
    ) -> None:
        """Record why some files are unused, unless they already have a fate.

        Without a `remedy`, they get the one for their kind. With "", they do not stop the
        conversion.
        """
        fate = _Fate(False, why, remedy=remedy)
        for url in map(storage.url, unused):
            if (earlier := self._fates.get(url)) is _UNCLAIMED or earlier is _UNWANTED:
                self._fates[url] = fate

    def use_listed(self, what: str, urls: Iterable[str]) -> None:
        """Record what some files become. URLs that were never listed are ignored."""
        self._fates |= dict.fromkeys(self._fates.keys() & urls, _Fate(True, what))

    def report_missing(
        self, why: str, storage: Storage, absent: Iterable[str], remedy: str
    ) -> None:
        """Record that the dataset would lack something that is not among the listed files."""
        for url in map(storage.url, absent):
            self._fates.setdefault(url, _Fate(False, why, remedy=remedy, is_listed=False))

    def revise(self, why: str, urls: Iterable[str], remedy: str) -> None:
        """Give some of the `unused` files another reason and remedy."""
        self._fates |= dict.fromkeys(urls, _Fate(False, why, remedy=remedy))

    def used(self, what: str | None = None) -> list[str]:
        """Return the URLs of the used files, or only of those that become `what`."""
        return [url for url, fate in self._fates.items() if fate.used and what in (None, fate.what)]

    def unused(self) -> list[str]:
        """Return the URLs of the unused listed files, except those known to be harmless."""
        fates = self._fates.items()
        return [
            url for url, fate in fates if not fate.used and fate.remedy != "" and fate.is_listed
        ]

    def unclaimed(self, urls: Iterable[str]) -> list[str]:
        """Return those of some files that have no fate yet."""
        return [url for url in urls if self._fates.get(url) in (_UNCLAIMED, _UNWANTED)]

    def check(self, chosen: Collection[str] | None) -> None:
        """Stop if data would be passed over.

        `chosen` has the splits, if only some are converted.
        """
        if not any(
            self._final_fate(url, fate, chosen).remedy
            for url, fate in self._fates.items()
            if not fate.used and fate.remedy != ""
        ):
            return
        lost = [group for group in self.groups(chosen, ()) if group.remedy]
        patterns = list(dict.fromkeys(pattern for group in lost for pattern in group.exclude))
        raise SourceError(
            f"Some data of {self.exclusions.root or 'the source'} would be missing, so nothing was "
            "converted.\n"
            + "".join(f"  {group} {group.remedy}\n" for group in lost)
            + f"To go on without it, give {exclusions.as_flags(patterns)}\n"
            + f"In Python, that is exclude={patterns!r}."
        )

    def groups(self, chosen: Collection[str] | None, failed: Iterable[str]) -> list[FileGroup]:
        """Group the files by fate. `chosen` is as in `check`, and `failed` has unreadable files."""
        fates = self._fates | {url: _UNREADABLE for url in failed if url in self._fates}
        grouped: dict[tuple[bool, str, str | None, bool], list[str]] = defaultdict(list)
        root = self.exclusions.root
        for url, fate in fates.items():
            if chosen is not None or not fate.used:
                fate = self._final_fate(url, fate, chosen)
            key = fate.used, fate.what, fate.remedy or None, fate.is_listed
            grouped[key].append(url.removeprefix(root))
        any_lost = any(remedy for _, _, remedy, _ in grouped)
        staying = (n for key, found in grouped.items() if any_lost and not key[2] for n in found)
        offers = exclusions.Suggestions(n for n in staying if not names.is_hidden(n))
        groups = []
        for (used, what, remedy, is_listed), found in grouped.items():
            offer = offers.to_exclude if is_listed else exclusions.for_unused
            groups.append(
                FileGroup(
                    used=used,
                    what=what,
                    count=len(found),
                    names=found[:_NAMES_SHOWN],
                    remedy=remedy,
                    exclude=offer(found) if remedy else [],
                )
            )
        return sorted(groups, key=lambda group: not group.used)

    def _final_fate(self, url: str, fate: _Fate, chosen: Collection[str] | None) -> _Fate:
        """Return a file's fate, with a remedy only if it stops the conversion."""
        name = url.removeprefix(self.exclusions.root)
        if chosen is not None and _of_another_split(name, fate, chosen):
            return _OTHER_SPLIT
        if fate.used or fate.remedy == "":
            return fate
        return fate._replace(remedy="" if self.exclusions.allow(url) else _remedy_for(name, fate))


def _of_another_split(name: str, fate: _Fate, chosen: Collection[str]) -> bool:
    if fate.used:
        return fate.split is not None and fate.split not in chosen
    kind = splits.kind(splits.of_path(name) or "")
    return kind is not None and kind not in {splits.kind(splits.of_path(s) or "") for s in chosen}


def is_mask(name: str) -> bool:
    """Whether a file is named like the masks that come with another kind of annotation."""
    return names.is_image(name) and _MASKS.search(name.lower()) is not None


def remedy_by_kind(name: str) -> str | None:
    """Return the advice for an unused file, or None if it is no known kind of data."""
    return _REMEDIES.get(names.extension(names.uncompressed(name)))


def _remedy_for(name: str, fate: _Fate) -> str | None:
    if names.is_paperwork(name):
        return None
    if fate is _UNCLAIMED and is_mask(name):
        return "To convert the masks, give --format segmentation."
    return fate.remedy or remedy_by_kind(name)
