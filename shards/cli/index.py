"""`shards index`."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from shards.cli.common import (
    ConfigOption,
    DefaultSplit,
    Exclude,
    FieldOptions,
    JsonFlag,
    Splits,
    StorageOptions,
    columns_by_field,
    say,
    storage_options,
)
from shards.errors import OptionError


def index(
    src: Annotated[
        str, typer.Argument(help="A folder, URL, glob or brace pattern of plain tars or Parquet.")
    ],
    dst: Annotated[
        str | None, typer.Argument(help="Where to keep the index, if not beside the tars.")
    ] = None,
    split: Annotated[str | None, typer.Option(help="Index only this split, in DST itself.")] = None,
    splits: Splits = True,
    default_split: DefaultSplit = None,
    exclude: Exclude = None,
    mode: Annotated[str, typer.Option(help="create, or overwrite an index.")] = "create",
    block_size: Annotated[str, typer.Option(help="Bytes in a block.")] = "1MiB",
    workers: Annotated[int | None, typer.Option(help="Processes. All cores by default.")] = None,
    config: ConfigOption = None,
    field: FieldOptions = None,
    columns: Annotated[
        list[str] | None, typer.Option("--index", help="For Parquet, a column to copy. Repeatable.")
    ] = None,
    storage_option: StorageOptions = None,
    as_json: JsonFlag = False,
) -> None:
    """Make another writer's WebDataset tars or Parquet files a dataset, without copying them."""
    from shards.writer.index_parquet import holds_parquet, index_parquet
    from shards.writer.index_tars import index_tars

    options = storage_options(storage_option)
    common: dict[str, Any] = {"mode": mode, "workers": workers, "storage_options": options}
    results: Sequence[Any]
    if holds_parquet(src, options):
        if default_split or exclude:
            raise OptionError(
                "--default-split and --exclude are for tars. Name files by a pattern."
            )
        fields, split = columns_by_field(field), split if splits else "all"
        results = [
            index_parquet(
                src, dst, config=config, split=split, field=fields, columns=columns or (), **common
            )
        ]
    elif config or field or columns:
        raise OptionError(f"--config, --field and --index are for Parquet, but {src} is not.")
    else:
        results = index_tars(
            src,
            dst,
            block_size=block_size,
            split=split,
            splits=splits,
            default_split=default_split,
            exclude=exclude,
            **common,
        )
    for done in results:
        for note in done.notes:
            say(note)
        data = "" if done.data is None else f", data={done.data!r}"
        opening = f"shards.Dataset({done.dataset!r}{data})"
        say(f"Indexed {done.samples:,} samples. Open them with {opening}.")
    if as_json:
        as_dicts = [done._asdict() for done in results]
        print(json.dumps(as_dicts if len(as_dicts) > 1 else as_dicts[0], indent=2))
