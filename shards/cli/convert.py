"""`shards convert`."""

import json
from typing import Annotated, Any

import typer

from shards.cli.common import JsonFlag, StorageOptions, say, storage_options


def _option(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, **more)


def convert(
    src: Annotated[list[str], typer.Argument(help="Paths, URLs, globs or brace patterns.")],
    dst: Annotated[str, typer.Argument(help="A folder or URL. Splits go to DST/<split>.")],
    format: Annotated[str | None, _option("The source's format, if it could be two.")] = None,
    split: Annotated[str | None, _option("Convert only this split, to DST itself.")] = None,
    mode: Annotated[str, _option("create, append or overwrite.")] = "create",
    on_error: Annotated[str, _option("raise, or skip what cannot be read.")] = "raise",
    compression: Annotated[str, _option("zstd, or none for plain tars.")] = "zstd",
    shard_size: Annotated[str, _option("Uncompressed bytes in a shard.")] = "64MiB",
    block_size: Annotated[str, _option("Uncompressed bytes in a block.")] = "1MiB",
    workers: Annotated[int | None, _option("Processes. All cores by default.")] = None,
    max_side: Annotated[
        int | None, _option("Shrink larger images, and their annotations.", metavar="PIXELS")
    ] = None,
    quality: Annotated[
        int | None, _option("Re-encode images as JPEG of this quality.", metavar="1-100")
    ] = None,
    shuffle: Annotated[bool, _option("Write an image folder in random order.")] = True,
    seed: Annotated[int, _option("The seed of that order.")] = 0,
    images: Annotated[str | None, _option("Where the images are that the source names.")] = None,
    image_column: Annotated[str | None, _option("A column of image paths or bytes.")] = None,
    label_column: Annotated[str | None, _option("The column that fills cls.")] = None,
    text_column: Annotated[str | None, _option("The column that fills txt.")] = None,
    key_column: Annotated[str | None, _option("The column that holds the keys.")] = None,
    field: Annotated[
        list[str] | None, _option("Fill a field from a column. Repeatable.", metavar="FIELD=COLUMN")
    ] = None,
    index: Annotated[
        list[str] | None, _option("Put a column in the index. Repeatable.", metavar="COLUMN")
    ] = None,
    delimiter: Annotated[str | None, _option("A CSV file's separator.")] = None,
    decimal: Annotated[str | None, _option("A CSV file's decimal mark: . or ,")] = None,
    header: Annotated[
        int | None, _option("The line of a CSV file's header; 0 if it has none.", metavar="LINE")
    ] = None,
    encoding: Annotated[str | None, _option("The encoding of text files, if not UTF-8.")] = None,
    storage_option: StorageOptions = None,
    as_json: JsonFlag = False,
) -> None:
    """Convert images, tables or annotations to a dataset."""
    options = dict(locals())
    for name in ("src", "dst", "storage_option", "as_json"):
        del options[name]

    from shards.writer import conversion

    done = conversion.convert(
        src[0] if len(src) == 1 else src,
        dst,
        storage_options=storage_options(storage_option),
        **options,
    )
    for note in done.notes:
        say(note)
    for problem in done.skipped:
        say(f"Left out {problem.where}: {problem.reason}")
    for url, samples in done.datasets.items():
        say(f"Converted {done.format} to {url}: {samples:,} samples.")
    if done.skipped:
        say(f"{len(done.skipped):,} left out, as listed above.")
    if as_json:
        print(json.dumps(vars(done) | {"skipped": [p._asdict() for p in done.skipped]}, indent=2))
