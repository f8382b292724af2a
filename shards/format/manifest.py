"""`manifest.json`: the one file that says what a dataset is."""

import json
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
import xxhash

from shards.errors import CorruptError, NotFoundError, OptionError, ShardsError
from shards.format import limits
from shards.storage import Storage

NAME = "manifest.json"
VERSION = 1
FOREIGN = "foreign-tars"  # Another program wrote the shards: their keys are not escaped.
ELSEWHERE = "data-elsewhere"  # The shards do not lie beside the manifest.

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

_USUAL_BYTES = 4 << 20
_TOO_LARGE = f"larger than the limit of {limits.MANIFEST_BYTES >> 20} MiB"
_ESCAPES = re.compile(r"(\A|/)\.{0,2}(/|\Z)|[\\\x00]")


class File(msgspec.Struct, frozen=True):
    """An index file."""

    path: str
    size: Count
    checksum: str


class Shard(msgspec.Struct, frozen=True):
    path: str
    compression: Literal["zstd", "none"]
    size: Count
    raw_size: Count
    samples: Count
    digest: str  # Of its uncompressed blocks.


class Part(msgspec.Struct, frozen=True):
    """The index of some consecutive shards."""

    samples: Count
    blocks: File
    index: list[File]  # Row-aligned files, each with some of the columns.


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal["shardstream"]
    version: int
    requires: list[str] = []
    content_id: str
    samples: Count
    fields: dict[str, Count]  # How many samples have each.
    columns: dict[str, str]  # The Arrow type of each, for people to read.
    metadata: dict[str, Any] = {}
    next_shard: Count
    parts: list[Part]
    shards: list[Shard]
    checksum: str | None = None  # Release fbee7ac wrote none.


class _Preamble(msgspec.Struct):
    """What every version of the manifest starts with."""

    format: Literal["shardstream"]
    version: int
    requires: list[str] = []


def digest(data: bytes) -> str:
    """The checksum of an index file, and the hash of which content ids are made."""
    return xxhash.xxh3_128_hexdigest(data)


def combine(digests: Iterable[str]) -> str:
    """One digest for a sequence of them."""
    return digest("".join(digests).encode())


def _checksum(manifest: Manifest) -> str:
    """A digest of the members of version 1, however the file is laid out or later added to."""
    members = msgspec.to_builtins(manifest)
    del members["checksum"]
    return digest(json.dumps(members, sort_keys=True, separators=(",", ":")).encode())


def _with_unknown_members(new: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    """`new`, and what `old` has beyond it: at the top, and of the files that both name."""

    def files(members: dict[str, Any]) -> dict[tuple[str, str], dict[str, Any]]:
        found = {("part", part["blocks"]["path"]): part for part in members["parts"]}
        index = [file for part in members["parts"] for file in (part["blocks"], *part["index"])]
        return found | {("file", file["path"]): file for file in [*members["shards"], *index]}

    earlier = files(old)
    for now, before in [
        (new, old),
        *((file, earlier.get(n, {})) for n, file in files(new).items()),
    ]:
        now.update({name: value for name, value in before.items() if name not in now})
    return new


def encode(manifest: Manifest, replaced: bytes | None = None) -> bytes:
    """The file, with its checksum and with any members of the `replaced` one that are unknown."""
    members = msgspec.to_builtins(manifest) | {"checksum": _checksum(manifest)}
    if replaced is not None:
        members = _with_unknown_members(members, msgspec.json.decode(replaced))
    data = msgspec.json.format(msgspec.json.encode(members), indent=1) + b"\n"
    if len(data) > limits.MANIFEST_BYTES:
        raise OptionError(
            f"The manifest would be {_TOO_LARGE}. Use larger shards or less metadata."
        )
    return data


def decode(data: bytes, url: str) -> Manifest:
    """Parse and check a manifest that was read from `url`."""
    try:
        if len(data) > limits.MANIFEST_BYTES:
            raise ValueError(f"it is {_TOO_LARGE}")
        preamble = msgspec.json.decode(data, type=_Preamble)
        unknown = [need for need in preamble.requires if need not in (FOREIGN, ELSEWHERE)]
        if preamble.version != VERSION or unknown:
            need = ", ".join(map(repr, unknown)) or f"format version {preamble.version}"
            raise ShardsError(f"{url} requires {need}. Upgrade shardstream to read it.")
        manifest = msgspec.json.decode(data, type=Manifest)
        _check(manifest)
        if manifest.checksum not in (None, _checksum(manifest)):
            raise CorruptError(
                f"{url} fails its checksum. Copy it again. If you have changed it on purpose, "
                'remove its member "checksum".'
            )
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise CorruptError(
            f"{url} is not a valid shardstream manifest: {error}. Check the path, or copy it again."
        ) from None
    return manifest


def _check(manifest: Manifest) -> None:
    limits.check_nesting(msgspec.json.encode(manifest.metadata))
    files = [file for part in manifest.parts for file in (part.blocks, *part.index)]
    for path in [file.path for file in files] + [shard.path for shard in manifest.shards]:
        if _ESCAPES.search(path):
            raise ValueError(f"the path {path!r} does not stay inside the dataset")
    in_parts = sum(part.samples for part in manifest.parts)
    if not manifest.samples == in_parts == sum(shard.samples for shard in manifest.shards):
        raise ValueError("its sample counts disagree")


def _stored(storage: Storage) -> bytes:
    """The manifest's bytes. One that is too large is refused before it is read."""
    data = storage.read(NAME, 0, _USUAL_BYTES)
    if len(data) < _USUAL_BYTES:
        return data
    if storage.size(NAME) > limits.MANIFEST_BYTES:
        raise CorruptError(f"{storage.url(NAME)} is {_TOO_LARGE}, so it is no manifest of ours.")
    return storage.read(NAME, 0, limits.MANIFEST_BYTES + 1)


def stored_if_present(storage: Storage) -> bytes | None:
    """The bytes of the manifest in `storage`, if there is one."""
    try:
        return _stored(storage)
    except NotFoundError:
        return None


def current(storage: Storage) -> Manifest | None:
    """The manifest in `storage`, if there is one."""
    data = stored_if_present(storage)
    return None if data is None else decode(data, storage.url(NAME))


def read(storage: Storage) -> Manifest:
    """The manifest of the dataset in `storage`."""
    try:
        return decode(_stored(storage), storage.url(NAME))
    except NotFoundError as error:
        raise NotFoundError(
            f"There is no dataset at {storage.url()}: {error} "
            "A source with splits is converted to one dataset for each, such as DST/train."
        ) from None
