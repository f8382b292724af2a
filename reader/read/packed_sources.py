"""The documents' lengths that `Pack` needs, read from the index, checked and packed."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shards.checks import counted
from shards.errors import OptionError, SampleError
from shards.format import media, pixel_inputs, tokens
from shards.format.pixel_inputs import PixelInputs

from ..dataset.view import View
from ..order.arrays import Ints
from ..order.options import EarlierPack, Pack
from ..order.sequences import RunOn, Sequences, Whole

_CHUNK = 4_000_000  # Lengths are read in pieces, since the index holds each in 8 bytes.
_MOST_TOKENS = 2**31 - 1

_log = logging.getLogger("shards")


class PackedSource(NamedTuple):
    """One source of a packed stream."""

    lengths: np.ndarray  # Of its documents, as the index has them.
    sequences: Sequences
    split: bool  # Whether its documents run on.
    digest: str  # Of the lengths and the settings, which decide the sequences.
    empty: int  # Documents without a token.
    oversize: int  # Documents that are truncated or dropped.
    lost_tokens: int


def packed(view: View, blocks: Ints, pack: Pack) -> PackedSource:
    """Pack a view's documents. `blocks` has the first row of each, and then the end."""
    url, is_replay = view.stores[0].storage.url(), isinstance(pack, EarlierPack)
    _check_fields(view, pack, url)
    split = tokens.MASK not in view.field_names if pack.split is None else pack.split
    if split and has_images(view) and not is_replay:
        raise OptionError(f"{url} has images, whose tokens cannot be split. Leave out split=True.")
    lengths = kept = _lengths(view, pack.by, url)
    _check_possible(view, lengths, pack, url)
    empty = len(lengths) - int(np.count_nonzero(lengths))
    over = np.zeros(0, np.int64) if split else np.flatnonzero(lengths > pack.length)
    dropping = len(over) > 0 and pack.oversize == "drop"
    hashed = xxhash.xxh3_128(lengths.data)
    hashed.update(repr((pack.length, split, pack.field, dropping)).encode())
    if len(over):
        kept = lengths.astype(np.min_scalar_type(pack.length))
        kept[over] = 0 if dropping else pack.length
        if pack.oversize == "truncate":
            kept[unlabelled := _without_labels(view, over, pack.length)] = 0
            hashed.update(unlabelled.astype("<i8").tobytes())
    lost = int(lengths[over].sum(dtype=np.int64) - kept[over].sum(dtype=np.int64))
    if empty and not is_replay:
        _log.warning("%s has %s, which give nothing.", url, counted(empty, "empty document"))
    if len(over) and not is_replay:
        _report_oversize(view, over, lost, pack, url)
    sequences = (RunOn if split else Whole)(kept, blocks, pack.length)
    return PackedSource(lengths, sequences, split, hashed.hexdigest(), empty, len(over), lost)


def has_images(view: View) -> bool:
    """Whether some of a view's tokens stand for its samples' images."""
    described = any(pixel_inputs.described_in(store.manifest.metadata) for store in view.stores)
    return described and bool(media.IMAGE.list_fields(view.field_names))


def pixel_inputs_of(views: Sequence[View]) -> PixelInputs | None:
    """What makes a model's inputs of the images of some sources, if they have any."""
    stores = [store for view in views if has_images(view) for store in view.stores]
    found = (pixel_inputs.described_in(store.manifest.metadata) for store in stores)
    return next(map(PixelInputs, filter(None, found)), None)


def _check_fields(view: View, pack: Pack, url: str) -> None:
    if pack.field == tokens.FIELD and tokens.has_pairs(view.field_names):
        raise OptionError(
            f"{url} has preference pairs, whose sides are scored one by one, so they take no pack. "
            "Give the Stream a batch_size, or Buckets(by='tokens')."
        )
    if len(view) and (pack.field not in view.field_names or pack.by not in view.readable_columns):
        raise OptionError(
            f"Pack needs the field {pack.field!r} and the column {pack.by!r}, but {url} has "
            f"{', '.join(view.field_names)} and {', '.join(view.column_names)}. Convert it with "
            "--tokenizer, or name others with Pack(field=, by=)."
        )


def _without_labels(view: View, rows: Ints, length: int) -> Ints:
    """Those of some documents that have no token in the loss among their first `length`."""
    if tokens.FIRST_LABEL not in view.column_names or tokens.MASK not in view.field_names:
        return rows[:0]
    firsts = view.take(rows).columns([tokens.FIRST_LABEL])[tokens.FIRST_LABEL]
    return rows[pc.fill_null(firsts, 0).to_numpy() >= length]


def _report_oversize(view: View, over: Ints, lost: int, pack: Pack, url: str) -> None:
    found = (
        f"{url} has {counted(len(over), 'document')} of over {pack.length:,} tokens, such as "
        f"{view.key_at(int(over[0]))!r}"
    )
    if has_images(view) and pack.oversize != "drop":
        raise OptionError(
            f"{found}. An image cannot be cut, so raise the length, or set oversize='drop'."
        )
    if pack.oversize == "raise":
        raise OptionError(f"{found}. Raise the length, or set oversize to 'truncate' or 'drop'.")
    said = counted(lost, "token")
    _log.warning("%s. With oversize=%r, %s are left out.", found, pack.oversize, said)


def _check_possible(view: View, lengths: np.ndarray, pack: Pack, url: str) -> None:
    """Refuse more tokens than the stored bytes could hold, before any memory is taken for them."""
    if not len(lengths) or not pack.field.endswith("npy"):
        return
    sizes = np.concatenate([store.blocks["raw_size"] for store in view.stores])
    too_many = view.rows is None and lengths.sum(dtype=np.int64) > sizes.sum()
    if too_many or lengths.max() > sizes.max():
        place = int(lengths.argmax())
        raise SampleError(
            f"Sample {view.key_at(place)!r}: the index says that it has {lengths[place]:,} tokens, "
            f"but {url} has too few bytes for its column {pack.by!r}. Mend it with shards.Editor."
        )


def _lengths(view: View, name: str, url: str) -> np.ndarray:
    lengths = np.empty(len(view), "<u4")
    for start in range(0, len(view), _CHUNK):
        stop = min(start + _CHUNK, len(view))
        piece = view if stop - start == len(view) else view.take(np.arange(start, stop))
        column = piece.columns([name])[name]
        if not pa.types.is_integer(column.type) and not pa.types.is_null(column.type):
            raise OptionError(f"Pack needs counts, but column {name!r} of {url} is {column.type}.")
        counts = column.cast(pa.int64(), safe=False).combine_chunks()
        counts = counts.fill_null(-1) if counts.null_count else counts
        # Arrow's `to_numpy` imports pandas, which takes longer than the rest of opening.
        values = np.frombuffer(counts.buffers()[1], np.int64)[counts.offset :][: len(counts)]
        if values.min() < 0 or values.max() > _MOST_TOKENS:
            place = int(((values < 0) | (values > _MOST_TOKENS)).argmax())
            raise OptionError(
                f"Pack needs each document's length, but {name!r} is {column[place].as_py()} for "
                f"{piece.key_at(place)!r} in {url}. Mend it, or filter such samples out."
            )
        lengths[start : start + _CHUNK] = values
    return lengths
