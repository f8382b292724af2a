"""Files that are one run of tokens, in which an end token follows each document.

They are .npy files, or bare arrays as nanoGPT's and OLMo's are, or those of llm.c.
"""

import io
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from shards.errors import OptionError, SourceError
from shards.storage import Storage

from ..files import names
from ..files.source_files import Files
from ..jobs.tasks import Item
from ..options import Options
from ..source import Source
from ..transforms.tokens import token_files
from ..transforms.tokens.token_files import ITEM_TOKENS, Documents
from ..transforms.tokens.tokenizer import Tokenizer
from . import Format

_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}  # By the first number of its header.
_LLM_C_HEADER_BYTES = 1024
_HEAD_BYTES = 1 << 16
_MOST_TOKENS = 1 << 26  # Of a document. A longer one means that the end token is another.
_USUAL_LENGTH = 500


class _Run(NamedTuple):
    name: str
    key: str
    dtype: str
    offset: int  # In bytes.
    tokens: int
    end: int  # The end token.

    def read(self, storage: Storage, low: int, high: int) -> np.ndarray:
        dtype, high = np.dtype(self.dtype), min(high, self.tokens)
        return token_files.read_tokens(storage, self.name, dtype, self.offset, low, high)


def _arrays(files: Files, options: Options) -> list[str]:
    return names.ending_in(files.non_images, "npy", "bin")


def read(files: Files, options: Options) -> Source:
    """Make a sample for each document, keyed by its file and the place of its first token."""
    storage, found = files.storage, _arrays(files, options)
    tokenizer = None if options.tokenizer is None else Tokenizer(options.tokenizer)
    end = tokenizer.end if tokenizer and options.end_token is None else options.end_token
    if end is None:
        raise OptionError(
            "Runs of tokens are cut at an end token. Give --end-token or --tokenizer."
        )
    if not found:
        raise SourceError(f"{storage.url()} has no file that ends in .npy or .bin.")
    bare_type = options.token_type
    if tokenizer and not bare_type:
        bare_type = "uint16" if tokenizer.size <= 2**16 else "uint32"
    splits = token_files.splits_of(
        files,
        options,
        {name: [name] for name in found},
        lambda name: _items(storage, _read_header(storage, name, bare_type, end)),
        partial(_documents, storage),
    )
    return Source(format="tokens", splits=splits)


def _read_header(storage: Storage, name: str, bare_type: str | None, end: int) -> _Run:
    url, size, head = storage.url(name), storage.size(name), storage.read(name, 0, _HEAD_BYTES)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        dtype, offset, count = _npy_header(head, url)
    elif (kind := _LLM_C_TYPES.get(int.from_bytes(head[:4], "little"))) is not None:
        dtype = np.dtype(kind)
        offset = _LLM_C_HEADER_BYTES
        count = int.from_bytes(head[8:12], "little")
    elif bare_type is None:
        raise OptionError(f"{url} does not say its type. Give --token-type uint16 or uint32.")
    else:
        dtype = np.dtype(bare_type).newbyteorder("<")
        offset, count = 0, size // dtype.itemsize
        halves = np.frombuffer(head, dtype, len(head) // dtype.itemsize)[1::2]
        if len(halves) > 8 and not halves.any():
            raise OptionError(
                f"Every other token of {url} is 0 as {bare_type}. Give a wider --token-type."
            )
    if offset + count * dtype.itemsize != size:
        raise SourceError(
            f"{url} has {size:,} bytes, which are not {count:,} tokens of {dtype.name}. It is cut, "
            "or has another --token-type."
        )
    return _Run(name, names.stem(name), dtype.str, offset, count, end)


def _npy_header(head: bytes, url: str) -> tuple[np.dtype, int, int]:
    """Read an .npy header: the type, the header's size and the number of values."""
    file, npy = io.BytesIO(head), np.lib.format
    try:
        is_first = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, by_columns, dtype = read_header(file)
    except ValueError as error:
        raise SourceError(f"{url} has a damaged header ({error!s:.200}). Copy it again.") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or (by_columns and min(shape) > 1):
        raise SourceError(f"{url} holds {dtype} {list(shape)}, which is no run of tokens.")
    return dtype, file.tell(), math.prod(shape)


def _items(storage: Storage, run: _Run) -> Iterator[Item]:
    """Cut a file into equal stretches without reading it, which is left to the workers."""
    url = storage.url(run.name)
    if run.tokens and _next_end(storage, run, 0) is None:
        raise OptionError(f"{url} does not hold the end token {run.end}. Give its --end-token.")
    for low in range(0, run.tokens, ITEM_TOKENS):
        count = min(ITEM_TOKENS, run.tokens - low)
        documents = -(-count // _USUAL_LENGTH)
        where = f"{url}, tokens {low} to {low + count - 1}"
        yield Item(where, token_files.tar_bytes(count, documents), (run, low), documents)


def _documents(storage: Storage, item: tuple[_Run, int]) -> Documents:
    """Yield the documents that start in a stretch. The last may end long after it."""
    run, low = item
    before, high = max(low - 1, 0), min(low + ITEM_TOKENS, run.tokens)
    ids = run.read(storage, before, high)
    starts = [0] * (low == 0) + (np.flatnonzero(ids[:-1] == run.end) + before + 1).tolist()
    if not starts:
        return
    last = _next_end(storage, run, high - 1)
    stop = run.tokens if last is None else last + 1
    ids = np.concatenate([ids, run.read(storage, high, stop)])
    for start, end in zip(starts, [*starts[1:], stop], strict=True):
        where = f"{storage.url(run.name)}, token {start}"
        yield f"{run.key}/{start:012d}", where, ids[start - before : end - before]


def _next_end(storage: Storage, run: _Run, start: int) -> int | None:
    """Find the first end token from `start` on, if the file has one."""
    low, count = start, 8 * _USUAL_LENGTH
    while low < run.tokens:
        if len(ends := np.flatnonzero(run.read(storage, low, low + count) == run.end)):
            return low + ends.item(0)
        low, count = low + count, min(4 * count, 16 * ITEM_TOKENS)
        if low - start > _MOST_TOKENS:
            raise OptionError(
                f"{storage.url(run.name)} has no end token {run.end} in the {_MOST_TOKENS:,} "
                f"tokens from token {start} on, which is the limit. Give its --end-token."
            )
    return None


FORMAT = Format(
    name="tokens",
    priority=95,
    evidence="an end token is given, and files end in .npy or .bin",
    recognise=lambda files, options: (
        (options.tokenizer is not None or options.end_token is not None)
        and bool(_arrays(files, options))
    ),
    read=read,
    options=("tokenizer", "end_token", "token_type"),
    claimed=_arrays,
)
