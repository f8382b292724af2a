"""`Dataset`: a stored dataset, or a view of some, read by row or by key."""

import copy
import operator
import os
import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shards.checks import byte_size
from shards.errors import NoSuchKeyError, NoSuchRowError, OptionError
from shards.format import label_maps, labels, origins, pixel_inputs, tokens
from shards.format.blocks import Sample
from shards.format.recordings.cutting import with_bytes
from shards.lazy import cached_property
from shards.storage import Location
from shards.threads import in_threads

from . import segments, splitting
from .cache import Cache
from .conditions import columns_in, meeting
from .join import join
from .opening import Opening
from .row_reader import RowReader
from .view import View, chain

if TYPE_CHECKING:
    from ..transform.decode.decoded_dataset import DecodedDataset
    from ..transform.decode.decoder import Handler


class Dataset:
    """The dataset or the Parquet files at a path or URL. Opening reads the manifest, or footers.

    It goes on showing the version that it opened, whatever is published afterwards. It supports
    `len`, iteration and `key in dataset`. `dataset[row]` and `dataset[key]` give a dict with
    "__key__" and the bytes of each field.

    Args:
        url: A folder, or an HTTP, S3, `hf://datasets/` or fsspec URL. For Parquet also a file, a
            glob, braces, or a list of those.
        version: One of those that `shards history` lists. By default the latest.
        data: Where the tars are, for an index that is kept apart from them, or where an index's
            Parquet files have moved.
        config: For Parquet, one of the configurations that the dataset's card declares.
        split: For Parquet that has several, the one to open, or "all".
        field: For Parquet, the column for each of some fields, as in `{"image": "photo"}`.
        storage_options: Credentials and settings for the URL's kind of storage.
        cache_dir: A local folder that keeps fetched blocks, for any number of jobs.
        cache_size: The most bytes that it keeps. By default, half of the free disk.

    Example:
        >>> photos = shards.Dataset("data/photos", version=1)
        >>> photos[0]["__key__"]
    """

    def __init__(
        self,
        url: Location | Sequence[Location],
        *,
        version: int | None = None,
        data: Location | None = None,
        config: str | None = None,
        split: str | None = None,
        field: Mapping[str, str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: Location | None = None,
        cache_size: int | str | None = None,
    ) -> None:
        cache = None
        if cache_dir is not None:
            if not isinstance(cache_dir, str | os.PathLike) or "://" in os.fspath(cache_dir):
                raise OptionError("cache_dir must be a folder on this machine.")
            limit = None if cache_size is None else byte_size("cache_size", cache_size)
            cache = Cache(cache_dir, limit)
        elif cache_size is not None:
            raise OptionError("cache_size needs a cache_dir.")
        opening = Opening(
            version=version,
            data=data,
            config=config,
            split=split,
            field=field,
            storage_options=storage_options,
            cache=cache,
        )
        self._show(View((opening.open(url),)))

    def _show(self, view: View) -> None:
        self._view = view
        self._rows, self._has_excerpts = RowReader(view), view.has_excerpts

    @staticmethod
    def _of(view: View) -> "Dataset":
        dataset = Dataset.__new__(Dataset)
        dataset._show(view)
        return dataset

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset._of, (self._view,)

    def __len__(self) -> int:
        return len(self._view)

    def __repr__(self) -> str:
        urls = ", ".join(repr(store.storage.url()) for store in self._view.stores)
        return f"<Dataset {urls}: {len(self):,} samples with {', '.join(self.fields) or 'nothing'}>"

    @property
    def fields(self) -> list[str]:
        """The names of the stored fields."""
        return self._view.field_names

    @property
    def columns(self) -> list[str]:
        """The names of the index's columns."""
        view = self._view  # Parquet without an index lacks some that other datasets have.
        unmeasured = {name for store in view.stores for name in store.unmeasured}
        return [name for name in view.column_names if name in view.joined or name not in unmeasured]

    @property
    def content_id(self) -> str:
        """A digest of the samples' bytes. A view's also covers which rows it shows."""
        whole = self._view.rows is None and len(self._view.stores) == 1
        return self._view.stores[0].manifest.content_id if whole else self._view.fingerprint()

    @property
    def version(self) -> int | None:
        """The number of the version that is shown, from 1. None for several datasets together."""
        return self._view.stores[0].version if len(self._view.stores) == 1 else None

    @property
    def metadata(self) -> dict[str, Any]:
        """The writer's metadata. Of several datasets: what none dispute, masks and tokenizer."""
        merged: dict[str, Any] = {}
        disputed = set()
        for store in self._view.stores:
            for name, value in store.metadata.items():
                if merged.setdefault(name, value) != value:
                    disputed.add(name)
        agreed = {name: value for name, value in merged.items() if name not in disputed}
        # These say how the samples are read, so a copy of several datasets must not lose them.
        if masks := label_maps.METADATA in disputed and sorted(self._view.mask_names):
            agreed[label_maps.METADATA] = masks
        found = (tokens.tokenizer_of(store.metadata) for store in self._view.stores)
        if tokenizers := list(filter(None, found)):
            agreed[tokens.METADATA] = max(tokenizers, key=lambda own: pixel_inputs.MEMBER in own)
        return copy.deepcopy(agreed)

    def __getitem__(self, item: int | str) -> Sample:
        """A sample by row or by key: "__key__" and the bytes of each field."""
        sample = self._rows.sample(self._position_of(item))
        return with_bytes(sample) if self._has_excerpts else sample

    def __iter__(self) -> Iterator[Sample]:
        return map(with_bytes, self._rows.samples()) if self._has_excerpts else self._rows.samples()

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._search(key) is not None

    def index(self, columns: str | Sequence[str] | None = None) -> pa.Table:
        """Read the index, which has a row for each sample.

        Args:
            columns: The name of a column, or several. By default all.

        Returns:
            A `pyarrow.Table`, in this dataset's order.

        Example:
            >>> sizes = shards.Dataset("data/photos").index(["key", "width", "height"])
        """
        names = [columns] if isinstance(columns, str) else columns
        return self._view.columns(self.columns if names is None else list(names))

    def filter(self, condition: pc.Expression | Sequence[bool] | np.ndarray) -> "Dataset":
        """Choose samples by the index, without reading any.

        Args:
            condition: An Arrow expression over the index's columns, or a boolean for each sample.

        Returns:
            A view of the samples that meet it. A view is a Dataset too.

        Example:
            >>> import pyarrow.compute as pc
            >>> large = shards.Dataset("data/photos").filter(pc.field("width") >= 256)
        """
        if isinstance(condition, pc.Expression):
            view, datasets = self._view, [store.names for store in self._view.stores]
            rows = meeting(condition, view.readable_columns, view.columns, len(self), datasets)
            edited = [n for store in view.stores for n in origins.of(store.manifest).changed]
            used = columns_in(condition, [name for name in edited if name not in view.joined])
            chosen = view.take(rows)
            return Dataset._of(replace(chosen, unsettled=used[0]) if used else chosen)
        mask = np.asarray(condition)
        if mask.shape != (len(self),) or (mask.size and mask.dtype != bool):
            raise OptionError(
                "filter takes an expression, such as pyarrow.compute.field('width') >= 256, "
                f"or {len(self):,} booleans."
            )
        return Dataset._of(self._view.take(np.flatnonzero(mask)))

    def take(self, rows: Iterable[int]) -> "Dataset":
        """Choose samples by their row numbers.

        Args:
            rows: The numbers, which may repeat. Negative ones count from the end.

        Returns:
            A view of these rows, in this order.

        Example:
            >>> first_ten = shards.Dataset("data/photos").take(range(10))
        """
        positions = np.asarray(list(rows) if isinstance(rows, Iterator | set) else rows)
        if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
            raise OptionError("take needs a list of row numbers, such as range(100).")
        if positions.size:
            self._position(positions.min())
            self._position(positions.max())
        return Dataset._of(self._view.take(positions.astype(np.int64) % max(len(self), 1)))

    def join(
        self, table: Any, on: str = "key", *, missing: str = "raise", repeated: str = "raise"
    ) -> "Dataset":
        """Add a table's columns to the index, in memory. `Editor.add_columns` stores them instead.

        Args:
            table: An Arrow table, a DataFrame or a dict of columns.
            on: The column by which its rows are matched to the samples.
            missing: For samples that have no row: "raise", "drop" or "null".
            repeated: For samples that have several rows: "raise", "first" or "last".

        Returns:
            A view with the table's other columns.

        Example:
            >>> photos = shards.Dataset("data/photos")
            >>> rated = photos.join({"key": [photos[0]["__key__"]], "stars": [5]}, missing="null")
        """
        return Dataset._of(join(self._view, table, on, missing, repeated))

    def windows(
        self, seconds: float, hop: float | None = None, *, drop_last: bool = False
    ) -> "Dataset":
        """Cut each sample's sounds and videos into windows, without reading any.

        Args:
            seconds: How long a window is.
            hop: The seconds from the start of one to that of the next. By default `seconds`.
            drop_last: Whether to leave out a recording's last window if it is shorter.

        Returns:
            A view with a sample for each window, as `segments` gives.

        Example:
            >>> windows = shards.Dataset("data/speech").windows(seconds=1, hop=0.5)
            >>> train, val = windows.split([0.8, 0.2], group="recording")
        """
        return Dataset._of(segments.windows(self._view, seconds, hop, drop_last))

    def segments(self, table: Any) -> "Dataset":
        """Choose parts of the samples' sounds and videos by their times, without reading any.

        Args:
            table: An Arrow table, a DataFrame or a dict of columns, with a sample's `key`, and
                `start` and `end` in seconds. Its other columns join the index.

        Returns:
            A view with a sample for each row, in the table's order. Each has a key of its own, the
            columns `recording`, `start`, `end` and `duration`, and its recording's other fields.

        Example:
            >>> speech = shards.Dataset("data/speech")
            >>> key = speech[0]["__key__"]
            >>> table = {"key": [key], "start": [0.1], "end": [0.4], "word": ["hi"]}
            >>> speech.segments(table).index(["key", "duration", "word"])
        """
        return Dataset._of(segments.segments(self._view, table))

    def split(
        self,
        shares: Sequence[float],
        *,
        stratify: str | None = None,
        group: str | None = None,
        seed: int = 0,
    ) -> list["Dataset"]:
        """Divide the samples at random. The result depends on their keys, not on their order.

        No append or edit moves a sample to another part.

        Args:
            shares: The relative size of each part. `[1] * 5` gives five folds.
            stratify: A column whose classes are each divided in these shares.
            group: A column, such as a patient's id. Samples with the same value stay together, so
                the sizes are only as near as whole groups allow.
            seed: Another seed gives another division.

        Returns:
            A view for each share. Every sample is in exactly one, in this dataset's order.

        Example:
            >>> photos = shards.Dataset("data/photos")
            >>> train, val = photos.split([0.9, 0.1], stratify="cls")
        """
        return list(map(Dataset._of, splitting.split(self._view, shares, stratify, group, seed)))

    def class_weights(self, column: str = "cls", power: float = 1.0) -> np.ndarray:
        """A weight for each sample that balances the classes, for `Stream(weights=...)`.

        Args:
            column: The index column that holds the classes.
            power: 1 makes all classes equally frequent, 0 changes nothing, and 0.5 lies between.

        Returns:
            For each sample, 1 / (the size of its class) ** power.

        Example:
            >>> train = shards.Dataset("data/photos")
            >>> weights = train.class_weights("cls", power=0.5)
            >>> shards.Stream(train, batch_size=16, shuffle=True, weights=weights)
        """
        return splitting.class_weights(self._view, column, power)

    def decode(
        self,
        *handlers: "Handler | str",
        only: str | Collection[str] | None = None,
        allow_pickle: bool = False,
        masks: str | Collection[str] | None = None,
    ) -> "DecodedDataset":
        """The samples decoded, for a notebook or for torch's samplers. A Stream is much faster.

        Args:
            handlers: Decoders, image specs such as "pil", or functions, as for `Stream.decode`.
                Random ones draw from Python's global generator.
            only, allow_pickle, masks: As for `Stream.decode`.

        Returns:
            A map-style torch dataset that takes a row, a key or a slice. A sample has its fields,
            its main files also as "image", "audio" and "video", and its index columns.

        Example:
            >>> shards.Dataset("data/photos").decode("pil")[3]["image"].size
        """
        from ..transform.decode.decoded_dataset import DecodedDataset  # These import torch.
        from ..transform.decode.decoder import Decoder
        from ..transform.decode.masks import mask_fields

        masks = mask_fields(masks, self._view.mask_names, self.fields, handlers)
        decoder = Decoder(
            handlers,
            pre=None,
            post=None,
            only=only,
            columns=(),
            allow_pickle=allow_pickle,
            masks=masks,
        )
        return DecodedDataset(self, decoder, masks)

    def _position_of(self, item: int | str) -> int:
        return self._position_of_key(item) if isinstance(item, str) else self._position(item)

    def _position(self, item: Any) -> int:
        """Check a row number, which may be negative, and return its position."""
        try:
            position = operator.index(item)
        except TypeError:
            raise OptionError(f"Give a row or a key, or use take(); got {item!r}.") from None
        if not -len(self) <= position < len(self):
            raise NoSuchRowError(f"There is no row {position} among {len(self):,} samples.")
        return position % len(self)

    @cached_property
    def _sorted_keys(self) -> tuple[pa.Array, np.ndarray]:
        """The keys, and the order that sorts them."""
        keys = self._view.stored_keys()
        keys = keys.cast(pa.large_string() if self._view.key_digits is None else pa.int64())
        keys = keys.combine_chunks()
        return keys, pc.sort_indices(keys).to_numpy()

    def _search(self, text: str) -> int | None:
        """Return the position of the sample with a key, or None."""
        key: Any = text
        if (digits := self._view.key_digits) is not None:
            key = int(text) if re.fullmatch(r"-?[0-9]{1,20}", text) else 0
            if str(key).zfill(digits) != text:
                return None
        keys, order = self._sorted_keys
        at = bisect_left(order, key, key=lambda position: keys[position].as_py())
        return int(order[at]) if at < len(order) and keys[order[at]].as_py() == key else None

    def _position_of_key(self, key: str) -> int:
        position = self._search(key)
        if position is None:
            raise NoSuchKeyError(f"{self!r} has no sample with the key {key!r}.")
        return position


def concat(datasets: Iterable[Dataset | Location]) -> Dataset:
    """Put datasets one after another, without copying them.

    Their classes and categories are matched by name. The first dataset's keep their numbers.

    Args:
        datasets: Datasets, paths or URLs.

    Returns:
        A view of them all.

    Example:
        >>> both = shards.concat(["data/photos", "data/drawings"])
    """
    return Dataset._of(chain(views_of(datasets)))


def views_of(datasets: Iterable[Dataset | Location]) -> list[View]:
    """Open datasets or URLs that are to be read together, and return their views.

    Their tokenizers must agree, and their labels get one numbering.
    """
    if isinstance(datasets, str | Dataset) or not isinstance(datasets, Iterable):
        raise OptionError(f"Expected a list of datasets or URLs, got {datasets!r}.")
    opened = in_threads(lambda d: d if isinstance(d, Dataset) else Dataset(d), list(datasets))
    if not opened:
        raise OptionError("Expected at least one dataset, got none.")
    by_tokenizer = {
        str(t["digest"]): (d, t) for d in opened if (t := tokens.tokenizer_of(d.metadata))
    }
    if len(by_tokenizer) > 1:
        (one, first), (other, second), *_ = by_tokenizer.values()
        raise OptionError(
            f"{one!r} has the tokenizer {first.get('name')!r}, and {other!r} another, "
            f"{second.get('name')!r}. Their tokens mean different things, so convert both with one."
        )
    processed = [(d, own) for d in opened if (own := pixel_inputs.described_in(d.metadata))]
    for dataset, description in processed:
        if description != processed[0][1]:
            raise OptionError(
                f"{processed[0][0]!r} and {dataset!r} have other processors, whose images cannot "
                "share a batch. Convert both with one."
            )
    return _with_shared_labels([dataset._view for dataset in opened])


def _with_shared_labels(views: list[View]) -> list[View]:
    """Return the views with one number for each class or category name among them all."""
    stores = list(dict.fromkeys(store for view in views for store in view.stores))
    labels.check_other_lists((store.metadata, store.storage.url()) for store in stores)
    lists, shared = labels.joined(store.metadata for store in stores), {}
    for store in stores:
        if any(store.metadata.get(name, names) != names for name, names in lists.items()):
            shared[store] = replace(store, shared_lists=lists)
            _ = shared[store].renumbering  # If they cannot be matched, this says why.
    return [
        replace(v, stores=tuple(shared.get(s, s) for s in v.stores)) if shared else v for v in views
    ]
