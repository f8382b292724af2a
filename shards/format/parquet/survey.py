"""Reading the footers of some files, and describing them as a manifest would."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
from pyarrow import types

from shards.errors import SourceError, StorageError
from shards.format import columnar, features, manifest, rows, schemas
from shards.format.parquet import extents, fields, file_schemas, footers
from shards.format.parquet.files import ParquetFiles
from shards.format.parquet.footers import Footer
from shards.format.parquet.surveyed import Surveyed
from shards.storage import Entry, Storage
from shards.threads import AT_OPENING, in_threads

_RANGELESS_BYTES = 4 << 20  # Larger files need a server that can send a part.
_LOCAL_THREADS = 8


def survey(
    storage: Storage, entries: Sequence[Entry], field: Mapping[str, str] | None
) -> ParquetFiles:
    """Describe the files as one dataset, whose keys number the rows.

    `field` gives the column for each of some fields.
    """
    largest = max(entries, key=lambda entry: entry.size)
    if largest.size > _RANGELESS_BYTES and not storage.reads_ranges(largest.name):
        raise StorageError(
            f"The server of {storage.url(largest.name)} ignores Range, so a part of the file would "
            "cost all of it. Download the files, or serve them with another server."
        )
    block_bytes = extents.block_bytes(sum(entry.size for entry in entries))
    threads = AT_OPENING if "://" in storage.url() else _LOCAL_THREADS
    read = in_threads(partial(footers.read, storage, block_bytes=block_bytes), entries, threads)
    every = dict(zip(entries, read, strict=True))
    # A file without rows is often written without its columns' types too.
    found = {entry: footer for entry, footer in every.items() if len(footer.extents)}
    schema = _shared_schema(storage, found or {entries[0]: read[0]})
    columns = fields.assign(schema, field)
    classes = _class_names(storage, found, columns.get("cls"))
    schema_numbers = {
        kind: n for n, kind in enumerate(dict.fromkeys(f.schema for f in found.values()))
    }
    shards = [_shard(entry, footer) for entry, footer in found.items()]
    samples = sum(shard.samples for shard in shards)
    layout = columnar.describe(schema, columnar.NUMBER_DIGITS, "cls" in columns, None)
    metadata: dict[str, Any] = {rows.METADATA: rows.describe(schema, None, columns, {})}
    described = manifest.Manifest(
        format="shardstream",
        version=manifest.VERSION,
        requires=[manifest.FOREIGN, manifest.COLUMNAR, manifest.PARQUET],
        content_id=manifest.content_id(shards, []),
        samples=samples,
        fields=dict.fromkeys(sorted([*columns, "json"]), samples),
        columns=_index_columns(schema, "cls" in columns),
        metadata=metadata | ({"classes": classes} if classes else {}),
        next_shard=0,
        parts=[],
        shards=shards,
        columnar=layout.stored,
        parquet=manifest.Parquet(
            location=storage.url(),
            schemas=list(schema_numbers),
            schema_of_files=[schema_numbers[footer.schema] for footer in found.values()],
            fields=columns,
        ),
        revision=1,
    )
    return ParquetFiles(
        storage, described, storage, Surveyed(list(found), list(found.values()), block_bytes)
    )


def _shard(entry: Entry, footer: Footer) -> manifest.Shard:
    raw_size, samples = int(footer.memory.sum()), int(footer.rows.sum())
    digest = manifest.combine([footer.digest, repr(list(schemas.partition_values(entry.name)))])
    return manifest.Shard(entry.name, "none", entry.size, raw_size, samples, digest)


def _shared_schema(storage: Storage, found: Mapping[Entry, Footer]) -> pa.Schema:
    """Return one schema for all files. As in `convert`, types are widened but names must agree."""
    examples: dict[manifest.ParquetSchema, str] = {}
    for entry, footer in found.items():
        examples.setdefault(footer.schema, storage.url(entry.name))
    (schema, first), *others = ((file_schemas.parsed(k).arrow, url) for k, url in examples.items())
    for other, url in others:
        if unshared := sorted(set(schema.names) ^ set(other.names)):
            raise SourceError(
                f"{first} and {url} are different tables: only one has the column {unshared[0]!r}. "
                "Open each kind by itself, with a pattern, and join them with shards.concat."
            )
        schema = schema if other.equals(schema) else schemas.joined(schema, other, url)
    rows.check(schema, first)
    stored = set(schema.names)
    in_paths = {
        entry.name: {c: v for c, v in schemas.partition_values(entry.name) if c not in stored}
        for entry in found
    }
    described = next((footer.features for footer in found.values() if footer.features), None)
    metadata = {features.HUGGING_FACE: described} if described else None
    return pa.schema([*schema, *schemas.partition_fields(in_paths)], metadata)


def _class_names(storage: Storage, found: Mapping[Entry, Footer], column: str | None) -> Any:
    """The names of the labels, on which the files must agree."""
    urls = {footer.features: storage.url(e.name) for e, footer in found.items() if footer.features}
    classes, first = None, ""
    for described, url in urls.items() if column else ():
        by_column = features.features_of(pa.schema([], {features.HUGGING_FACE: described}))
        names = by_column.get(str(column), {}).get("names")
        if classes and names and names != classes:
            raise SourceError(
                f"{first} and {url} number the classes in {column!r} differently. Open each by "
                "itself, and join them with shards.concat, which matches classes by name."
            )
        classes, first = (classes, first) if classes else (names, url)
    return classes


def _index_columns(schema: pa.Schema, labelled: bool) -> dict[str, str]:
    """The columns that `convert` would put in the index, as far as they need no sample's bytes."""
    found = {"key": "string"} | ({"cls": "int64"} if labelled else {})
    for field in schema:
        kind = rows.plain_type(field.type)
        is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
        if is_number and not field.name.startswith("__"):
            found.setdefault(field.name, str(kind))
    return found
