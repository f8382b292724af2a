"""Which Parquet files a URL, a configuration and a split mean."""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from shards.errors import NotFoundError, OptionError, SourceError
from shards.format import splits
from shards.format.parquet import SUFFIXES, cards
from shards.storage import Entry, Location, Storage, is_on_hub, listing, open_storage, within
from shards.storage.listing import Place, StorageOptions

ALL_SPLITS = "all"

_PATTERN = re.compile(r"[*?\[{]")
_OF_A_DATASET = re.compile(r"manifest\.json|version-\d{6,}\.json|blocks-\d{6,}(-\d+)?\.parquet")
_INDEX_FILE = re.compile(r"(?:\A|/)(?:blocks|index|origins|extents)-\d{6,}(-\d+)?\.parquet\Z")
_UNFINISHED = re.compile(r"(?:\A|/)_temporary/")  # Where Spark's tasks write.
_WITH_A_LOG = re.compile(r"(?:\A|/)(?:_delta_log/|metadata/[^/]*\.metadata\.json\Z)")


def names_files(url: Any) -> bool:
    """Whether a URL is a list, a pattern or a Parquet file's name, and so hardly a folder."""
    if isinstance(url, list | tuple):
        return True
    path = Place.of(url).path
    return path.lower().endswith(SUFFIXES) or bool(_PATTERN.search(path))


def find(
    url: Location | Sequence[Location],
    options: StorageOptions,
    config: str | None,
    split: str | None,
) -> tuple[Storage, list[Entry]]:
    """Return a folder, and one split's files in it, with part-2 before part-10.

    Raises NotFoundError if there are none.
    """
    given: list[Any] = list(url) if isinstance(url, list | tuple) else [url]
    shown = " and ".join(open_storage(each, options).url() for each in given[:2])
    urls, declared = _pin_revisions(given, options), {"": [""]}
    if not names_files(url) and not Place.of(url).on_web:
        if configs := cards.read(open_storage(urls[0], options)):
            declared = cards.choose(configs, config, shown).patterns
        elif config is not None:  # As in the Hub's own conversions to Parquet.
            declared = {"": [config]}
    elif config is not None:
        raise OptionError(f"config chooses within a dataset's folder, but {shown} names files.")
    if "" not in declared:
        chosen = _choose_splits(declared, split, shown)
        declared = {"": [pattern for name in chosen for pattern in declared[name]]}
        split = ALL_SPLITS
    urls = [within(each, pattern) if pattern else each for each in urls for pattern in declared[""]]
    try:
        listed = listing.gather(urls, options)
    except SourceError as error:  # An empty folder.
        raise NotFoundError(str(error)) from None
    storage, found = listed.storage, _parquet_among(listed.storage, listed.entries)
    try:
        groups = splits.group(found, splits.Answer(splits=split != ALL_SPLITS))
    except splits.UnsureError as error:
        raise OptionError(
            f"{shown} may hold several splits. {error} Name one's files with a pattern, or join "
            f"them all with split={ALL_SPLITS!r}."
        ) from None
    if list(groups) == [""] and split == "train":  # As Hugging Face calls files without a split.
        split = None
    names = [name for each in _choose_splits(groups, split, shown) for name in groups[each]]
    if not listed.is_choice and (missing := splits.missing_parts(names)):
        raise SourceError(
            f"{shown} lacks {len(missing):,} of its numbered files, such as {missing[0]}. Download "
            "them, or pick the others by name or number, as with 'train-0000[0-3]-*.parquet'."
        )
    return storage, [found[name] for name in sorted(names, key=listing.natural)]


def _pin_revisions(urls: list[Any], options: StorageOptions) -> list[Any]:
    """Pin URLs on the Hub to their revision's commit, so that all requests see the same files."""
    places = {url: Place.of(url) for url in urls if isinstance(url, str) and is_on_hub(url)}
    origins = {place.origin for place in places.values()}
    commits = {origin: open_storage(origin, options).pinned_url() for origin in origins}
    return [commits[places[u].origin] + places[u].path if u in places else u for u in urls]


def _choose_splits(groups: Mapping[str, Collection[str]], split: str | None, url: str) -> list[str]:
    if split == ALL_SPLITS or (split is None and len(groups) == 1):
        return list(groups)
    shown = ", ".join(name or "none" for name in list(groups)[:20])
    if split is None:
        raise OptionError(
            f"{url} holds several splits: {shown}. Choose one with split= or a pattern, or join "
            f"them with split={ALL_SPLITS!r}."
        )
    try:
        return splits.select(groups, split)
    except OptionError:
        raise OptionError(f"{url} has no split {split!r}. It has {shown}.") from None


def _parquet_among(storage: Storage, entries: list[Entry]) -> dict[str, Entry]:
    """Return the Parquet files by name, without those that are the index of a dataset of ours."""
    parts = (entry.name.rpartition("/") for entry in entries)
    datasets = {folder for folder, _, name in parts if _OF_A_DATASET.fullmatch(name)}
    found = {
        entry.name: entry
        for entry in entries
        if entry.name.lower().endswith(SUFFIXES)
        and not _UNFINISHED.search(entry.name)
        and not (posixpath.dirname(entry.name) in datasets and _INDEX_FILE.search(entry.name))
    }
    if not found:
        copy = " The Hub may have a copy as Parquet, at the revision @refs/convert/parquet."
        raise NotFoundError(
            f"{storage.url()} has no Parquet file among {entries[0].name!r} and the others. "
            f"Other files need `shards convert`.{copy * is_on_hub(storage.url())}"
        )
    if log := next((entry.name for entry in entries if _WITH_A_LOG.search(entry.name)), None):
        raise SourceError(
            f"{storage.url(log)} belongs to a Delta or Iceberg table, whose files also hold rows "
            "that it has deleted or replaced. Export the table as plain Parquet."
        )
    return found
