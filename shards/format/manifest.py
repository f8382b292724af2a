"""`manifest.json`: the one file that says what a dataset is."""

import json
import re
from collections.abc import Container, Iterable, Iterator, Sequence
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
COMPUTED = "computed-fields"  # Some fields lie in shards of their own.
COLUMNAR = "columnar"  # A block is one table of many rows.
PATCHED = "patched-shards"  # Some blocks have been replaced by those in further files.
RECORDINGS = "recordings"  # Long sounds and videos lie outside the blocks, as frames.
IMAGE_TOKENS = "image-tokens"  # Some tokens stand for a sample's images, and need their pixels.
PARQUET = "parquet-files"  # The shards are another writer's Parquet files, which lie elsewhere.
_FEATURES = (FOREIGN, ELSEWHERE, COMPUTED, COLUMNAR, PATCHED, RECORDINGS, IMAGE_TOKENS, PARQUET)

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Digits = Annotated[int, msgspec.Meta(ge=0, le=20)]

_USUAL_BYTES = 4 << 20
_TOO_LARGE = f"larger than the limit of {limits.MANIFEST_BYTES >> 20} MiB"
_ESCAPES = re.compile(r"(\A|/)\.{0,2}(/|\Z)|[\\\x00]")


class File(msgspec.Struct, frozen=True, omit_defaults=True):
    """An index file."""

    path: str
    size: Count
    checksum: str
    columns: list[str] | None = None  # If given, a reader need not open the file to find them.


class Patch(msgspec.Struct, frozen=True):
    """A tar with blocks that take the place of some of a shard's."""

    path: str
    size: Count


class Extent(msgspec.Struct, frozen=True):
    """Some bytes of a shard that are stored and checked like a block."""

    offset: Count
    size: Annotated[int, msgspec.Meta(ge=1, le=limits.BLOCK_SIZE_BYTES)]
    raw_size: Annotated[int, msgspec.Meta(ge=1, le=limits.BLOCK_SIZE_BYTES)]
    checksum: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]


class Recordings(msgspec.Struct, frozen=True):
    """The sounds and videos that a shard holds outside its blocks."""

    size: Count  # Of them all.
    segments: bool  # Whether any sample is only a part of one.
    directory: Extent


class Shard(msgspec.Struct, frozen=True, omit_defaults=True):
    path: str
    compression: Literal["zstd", "none"]
    size: Count
    raw_size: Count
    samples: Count
    digest: str  # Of its uncompressed blocks.
    # In a columnar dataset, about how much memory one of its rows takes.
    row_bytes: Annotated[int, msgspec.Meta(ge=0, le=limits.SAMPLE_BYTES)] | None = None
    # Unless this is None, the shard's file has blocks that the block table no longer names.
    patches: tuple[Patch, ...] | None = None
    recordings: Recordings | None = None

    @property
    def files(self) -> "tuple[Shard | Patch, ...]":
        """Its own file and its patches. A block's offset counts straight through them."""
        return (self, *(self.patches or ()))


class Computed(msgspec.Struct, frozen=True, omit_defaults=True):
    """One computed field of a part's samples."""

    shards: list[Shard]
    blocks: File
    present: File | None = None  # Which samples have the field, unless all do.


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """The index of some consecutive shards."""

    samples: Count
    blocks: File
    index: list[File]  # Row-aligned files, each with some of the columns.
    computed: dict[str, Computed] = {}
    key_digits: Digits | None = None  # As in `Columnar`.


class Columnar(msgspec.Struct, frozen=True):
    """What the blocks of a columnar dataset hold."""

    schema: str  # The table's, as an Arrow message in base64.
    key: str  # The name of the column of keys.
    key_digits: Digits | None  # If the keys are whole numbers, the least digits of their text.
    label: str | None  # The name of the column for `cls`.
    text: str | None  # The table's column that gives `txt`.


class ParquetSchema(msgspec.Struct, frozen=True):
    """How some Parquet files declare their columns."""

    elements: str  # The footer's list of them, in base64.
    arrow: str  # The types that pyarrow gives them, as an Arrow message in base64.
    created_by: str


class Parquet(msgspec.Struct, frozen=True):
    """What reading another writer's Parquet files needs in the place of their footers."""

    location: str  # Their folder.
    schemas: list[ParquetSchema]
    schema_of_files: list[Count]  # A place in `schemas` for each shard.
    fields: dict[str, str]  # The column that fills each field but `json`.
    extents: File | None = None  # None until the files are indexed.


class Origins(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a dataset was before its appends and edits. See `origins.py`."""

    samples: Count  # How many of the first rows it had at first.
    files: list[File] = []  # With the records of deleted samples and changed values, oldest first.
    changed: list[str] = []  # The columns in which some value has changed.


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
    columnar: Columnar | None = None
    parquet: Parquet | None = None
    lineage: str | None = None  # Set by the first edit, so that `lineage_of` stays the same.
    # Optional. A missing revision is inferred, in `versions.number_of`.
    revision: Annotated[int, msgspec.Meta(ge=1, le=2**59)] | None = None  # The user's "version".
    change: str | None = None
    next_key: Count | None = None  # If the keys number the rows, none below this may be given out.
    # For each result of `compute`, the fields and columns that it was computed from.
    inputs: dict[str, list[str]] | None = None
    origins: Origins | None = None
    checksum: str | None = None


_KNOWN = {name for kind in (File, Shard, Part, Manifest) for name in kind.__struct_fields__}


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


def content_id(
    shards: Iterable[Shard], parts: Sequence[Part], fields: Container[str] | None = None
) -> str:
    """A digest of the samples with all their computed fields, or with those among `fields`."""
    digests = [shard.digest for shard in shards]
    for field in sorted({field for part in parts for field in part.computed}):
        if fields is None or field in fields:
            digests += [shard.digest for shard in shards_of(parts, field)]
    return combine(digests)


def check_not_parquet(manifest: Manifest, url: str) -> None:
    """Refuse to change, or to copy as shards, Parquet files that are read where they lie."""
    if manifest.parquet is not None:
        raise OptionError(
            f"{url} is Parquet that is read where it lies, which cannot be edited, appended to or "
            f"repacked. Convert the files in {manifest.parquet.location} first. Dataset.join adds "
            "columns in memory."
        )


def lineage_of(manifest: Manifest) -> str:
    """A short digest that a dataset keeps when it is appended to or edited."""
    return manifest.lineage or "".join(shard.digest[:8] for shard in manifest.shards[:1])


def computed_fields(manifest: Manifest) -> list[str]:
    """The fields that lie in shards of their own."""
    return sorted({field for part in manifest.parts for field in part.computed})


def has_segments(manifest: Manifest) -> bool:
    """Whether any stored sample is only a part of a recording."""
    return any(shard.recordings and shard.recordings.segments for shard in manifest.shards)


def shards_of(parts: Iterable[Part], field: str) -> list[Shard]:
    """The shards of a computed field."""
    return [s for part in parts if field in part.computed for s in part.computed[field].shards]


def all_shards(manifest: Manifest) -> list[Shard]:
    """The samples' shards, and then those of the computed fields."""
    fields = (field for part in manifest.parts for field in part.computed.values())
    return [*manifest.shards, *(shard for field in fields for shard in field.shards)]


def index_files(manifest: Manifest) -> Iterator[File]:
    """All the Parquet files."""
    yield from manifest.origins.files if manifest.origins else ()
    yield from filter(None, [manifest.parquet and manifest.parquet.extents])
    for part in manifest.parts:
        yield from (part.blocks, *part.index)
        for field in part.computed.values():
            yield from filter(None, (field.blocks, field.present))


def sizes_of_files(manifest: Manifest | None) -> dict[str, int]:
    """The size of each file that we have written for a dataset, by its path."""
    if manifest is None:
        return {}
    written = all_shards(manifest)[len(manifest.shards) * (FOREIGN in manifest.requires) :]
    sizes = {file.path: file.size for shard in written for file in shard.files}
    return sizes | {file.path: file.size for file in index_files(manifest)}


def _members(manifest: Manifest) -> dict[str, Any]:
    """Return the manifest as a dict, without the members that are None."""
    return {n: value for n, value in msgspec.to_builtins(manifest).items() if value is not None}


def _checksum(manifest: Manifest) -> str:
    """Hash the members that every reader knows, however the file is laid out."""
    members = _members(manifest)
    for name in ("checksum", "next_key", "inputs", "origins"):
        members.pop(name, None)
    return digest(json.dumps(members, sort_keys=True, separators=(",", ":")).encode())


def _with_unknown_members(new: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    """Copy into `new` the members of `old` that a later release has added.

    They may be at the top, or in the entry of a part or a file that both have.
    """

    def files(members: dict[str, Any]) -> dict[tuple[str, str], dict[str, Any]]:
        found = {("part", part["blocks"]["path"]): part for part in members["parts"]}
        index = [file for part in members["parts"] for file in (part["blocks"], *part["index"])]
        return found | {("file", file["path"]): file for file in [*members["shards"], *index]}

    earlier = files(old)
    for now, before in [
        (new, old),
        *((file, earlier.get(n, {})) for n, file in files(new).items()),
    ]:
        now.update(
            {
                name: value
                for name, value in before.items()
                if name not in now and name not in _KNOWN
            }
        )
    return new


def encode(manifest: Manifest, replaced: bytes | None = None) -> bytes:
    """Encode a manifest with its checksum, keeping any unknown members of the `replaced` one."""
    members = _members(manifest) | {"checksum": _checksum(manifest)}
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
        unknown = [need for need in preamble.requires if need not in _FEATURES]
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
    for path in [*sizes_of_files(manifest), *(shard.path for shard in manifest.shards)]:
        if _ESCAPES.search(path):
            raise ValueError(f"the path {path!r} does not stay inside the dataset")
    in_parts = sum(part.samples for part in manifest.parts)
    if not manifest.samples == in_parts == sum(shard.samples for shard in manifest.shards):
        raise ValueError("its sample counts disagree")
    if (manifest.columnar is None) == (COLUMNAR in manifest.requires):
        raise ValueError("its members 'columnar' and 'requires' disagree")
    if (parquet := manifest.parquet) is not None and not (
        parquet.extents
        and manifest.columnar
        and len(parquet.schema_of_files) == len(manifest.shards)
        and max(parquet.schema_of_files, default=-1) < len(parquet.schemas)
        and {*parquet.fields, "json"} == manifest.fields.keys()
    ):
        raise ValueError("its member 'parquet' disagrees with the others")
    for field in computed_fields(manifest):
        if manifest.fields.get(field) != sum(s.samples for s in shards_of(manifest.parts, field)):
            raise ValueError(f"its counts of the field {field!r} disagree")


def _read_bytes(storage: Storage, name: str = NAME) -> bytes:
    """Read the manifest's bytes. One that is too large is refused before it is read."""
    data = storage.read(name, 0, _USUAL_BYTES)
    if len(data) < _USUAL_BYTES:
        return data
    if storage.size(name) > limits.MANIFEST_BYTES:
        raise CorruptError(f"{storage.url(name)} is {_TOO_LARGE}, so it is no manifest of ours.")
    return storage.read(name, 0, limits.MANIFEST_BYTES + 1)


def stored_if_present(storage: Storage, name: str = NAME) -> bytes | None:
    """Read the bytes of the manifest in `storage`, or of a version's copy. None if absent."""
    try:
        return _read_bytes(storage, name)
    except NotFoundError:
        return None


def read(storage: Storage, name: str = NAME) -> Manifest:
    """Read the manifest of the dataset in `storage`, or the version's copy with this name."""
    try:
        return decode(_read_bytes(storage, name), storage.url(name))
    except NotFoundError as error:
        raise NotFoundError(
            f"There is no dataset at {storage.url()}: {error} "
            "A source with splits is converted to one dataset for each, such as DST/train."
        ) from None
