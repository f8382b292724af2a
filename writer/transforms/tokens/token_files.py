"""What is shared by the formats whose files already hold tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from shards.errors import SampleError, SourceError
from shards.format import tar, tokens
from shards.storage import Storage, listing

from ...files import splitting
from ...files.source_files import Files
from ...jobs.tasks import Item, Problem, Record
from ...options import Options
from ...source import Split
from . import documents
from .tokenizer import Tokenizer

ITEM_TOKENS = 1 << 19

Documents = Iterator[tuple[str, str, np.ndarray]]  # The key, the place and the tokens of each.


def splits_of(
    files: Files,
    options: Options,
    used: Mapping[str, Sequence[str]],
    items: Callable[[str], Iterator[Item]],
    read: Callable[[Any], Documents],
    counts: Mapping[str, int] | None = None,
) -> list[Split]:
    """Make the splits of some token files.

    `used` maps each file to itself and the files that go with it. `items` cuts a file into items,
    and `read` reads an item's value in a worker.
    """
    tokenizer = None if options.tokenizer is None else Tokenizer(options.tokenizer)
    splits = []
    for split, group in splitting.by_split(
        files, sorted(used, key=listing.natural), "tokens"
    ).items():
        files.account.use("tokens", files.storage, (n for name in group for n in used[name]), split)
        splits.append(
            Split(
                name=split,
                items=chain.from_iterable(map(items, group)),
                make=partial(_make, read, tokenizer.size if tokenizer else None),
                count=sum(counts[name] for name in group) if counts else None,
                metadata={tokens.METADATA: tokenizer.describe()} if tokenizer else {},
                schema=documents.schema_with({}),
                stamp=tokenizer.stamp() if tokenizer else "",
            )
        )
    return splits


def tar_bytes(count: int, samples: int) -> int:
    """Estimate the tar bytes of `count` tokens in `samples` documents."""
    return 3 * count + 2 * tar.RECORD * samples


def read_tokens(
    storage: Storage, name: str, dtype: np.dtype, offset: int, low: int, high: int
) -> np.ndarray:
    """Read tokens `low` to `high` of an array that starts at byte `offset` of a file."""
    size = (high - low) * dtype.itemsize
    data = storage.read(name, offset + low * dtype.itemsize, size) if size else b""
    if len(data) != size:
        raise SourceError("the file has become shorter while it was converted")
    return np.frombuffer(data, dtype)


def _make(
    read: Callable[[Any], Documents], size: int | None, item: Any
) -> Iterator[Record | Problem]:
    for key, where, ids in read(item):
        try:
            fields, columns = documents.fields_and_columns(
                documents.Document(documents.validate_ids(ids, size))
            )
        except SampleError as error:
            yield Problem(where, str(error))
        else:
            yield {"__key__": key} | fields, columns
