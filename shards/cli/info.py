"""`shards info`."""

import re
import textwrap
from typing import TYPE_CHECKING, Any

from shards.cli.common import (
    ConfigOption,
    DatasetArgument,
    JsonFlag,
    SplitOption,
    StorageOptions,
    VersionOption,
    amount,
    report,
    storage_options,
)

if TYPE_CHECKING:
    from shards.reader.dataset.store import Store


def info(
    dataset: DatasetArgument,
    version: VersionOption = None,
    config: ConfigOption = None,
    split: SplitOption = None,
    storage_option: StorageOptions = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what a dataset holds, without reading a sample."""
    from shards.format import columnar, manifest
    from shards.reader.dataset.opening import Opening

    options = storage_options(storage_option)
    store = Opening(version=version, config=config, split=split, storage_options=options).open(
        dataset
    )
    storage, found, version = store.storage, store.manifest, version or store.version
    shards, computed = manifest.all_shards(found), manifest.computed_fields(found)
    size = sum(file.size for shard in shards for file in shard.files)
    raw_size = sum(shard.raw_size for shard in shards)
    compression = " and ".join(sorted({shard.compression for shard in shards})) or "none"
    compression = "Parquet, read where it lies" if found.parquet else compression
    folder = found.parquet.location if found.parquet else storage.url()
    # Another program would read the old blocks of a patched shard.
    patched = any(shard.patches is not None for shard in found.shards)
    pattern = "" if patched else _brace_pattern([shard.path for shard in found.shards])
    schema = columnar.layout_of(found.columnar).schema if found.columnar else ()
    table = {field.name: str(field.type) for field in schema}
    seconds = _total_seconds(store)
    result = {
        "url": storage.url(),
        "version": version,
        "format_version": found.version,
        "content_id": found.content_id,
        "samples": found.samples,
        "hours": None if seconds is None else seconds / 3600,
        "shards": len(shards),
        "size": size,
        "raw_size": raw_size,
        "compression": compression,
        "pattern": f"{folder}/{pattern}" if pattern else None,
        "fields": found.fields,
        "computed_fields": computed,
        "columns": found.columns,
        "table": table or None,
        "metadata": found.metadata,
    }
    fields = [f if n == found.samples else f"{f} (in {n:,})" for f, n in found.fields.items()]
    metadata = {k: v for k, v in found.metadata.items() if not k.startswith("__")}
    rows = {
        "dataset": storage.url(),
        "version": f"{version}. {found.change or ''}".strip() if version > 1 else "",
        "samples": f"{found.samples:,}",
        "hours": "" if seconds is None else _format_hours(seconds),
        "shards": f"{len(shards):,}, {amount(size)} ({amount(raw_size)} uncompressed)",
        "compression": compression,
        "pattern": "none since an edit. `shards convert` makes whole shards"
        if patched
        else pattern,
        "fields": ", ".join(fields),
        "computed": ", ".join(computed),
        "columns": ", ".join(f"{name} ({kind})" for name, kind in found.columns.items()),
        "table": ", ".join(f"{name} ({kind})" for name, kind in table.items()),
        "metadata": "; ".join(f"{name}: {_abbreviate(value)}" for name, value in metadata.items()),
        "content id": f"{found.content_id} (format version {found.version})",
    }
    report(result, {label: text for label, text in rows.items() if text}, as_json)


def _total_seconds(store: "Store") -> float | None:
    """Sum the lengths of all sounds and videos, from the index."""
    import pyarrow.compute as pc

    from shards.format import media

    found = store.manifest
    if "duration" not in media.column_types(found.fields) or not found.parts:
        return None
    if found.columns.get("duration") not in ("double", "float"):
        return None
    return pc.sum(store.columns(["duration"], None)[0].cast("double")).as_py() or 0


def _format_hours(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{seconds / 3600:,.2f} ({minutes // 60}:{minutes % 60:02}:{rest:02})"


def _brace_pattern(paths: list[str]) -> str:
    """Return a brace pattern that names exactly these shards."""
    if len(paths) < 2:
        return "".join(paths)
    if match := re.fullmatch(r"(.*?)(\d+)(\D*)", paths[0]):
        before, first, after = match.groups()
        numbers = [f"{int(first) + n:0{len(first)}d}" for n in range(len(paths))]
        if paths == [before + number + after for number in numbers]:
            return f"{before}{{{first}..{numbers[-1]}}}{after}"
    return f"{{{','.join(paths)}}}"


def _abbreviate(value: Any) -> str:
    text = textwrap.shorten(repr(value), 60, placeholder=" ...")
    return f"{len(value):,} entries, {text}" if isinstance(value, list | dict) else text
