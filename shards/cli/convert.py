"""`shards convert`."""

import dataclasses
import json
import logging
from typing import TYPE_CHECKING, Annotated

import typer

from shards.cli.common import (
    DefaultSplit,
    Exclude,
    JsonFlag,
    Splits,
    StorageOptions,
    option,
    printable,
    say,
    storage_options,
)
from shards.errors import OptionError

if TYPE_CHECKING:
    from shards.writer.dry_run import Outline
    from shards.writer.run import Result


def convert(
    src: Annotated[list[str], typer.Argument(help="Paths, URLs, globs or brace patterns.")],
    dst: Annotated[str, typer.Argument(help="A folder or URL. Splits go to DST/<split>.")],
    format: Annotated[str | None, option("The source's format, if it could be two.")] = None,
    split: Annotated[str | None, option("Convert only this split, to DST itself.")] = None,
    splits: Splits = True,
    default_split: DefaultSplit = None,
    exclude: Exclude = None,
    mode: Annotated[str, option("create, append or overwrite.")] = "create",
    on_error: Annotated[str, option("raise, or skip what cannot be read.")] = "raise",
    dry_run: Annotated[bool, option("Write nothing; show what would be.", "--dry-run")] = False,
    compression: Annotated[str, option("zstd, or none for plain tars.")] = "zstd",
    shard_size: Annotated[str, option("Uncompressed bytes in a shard.")] = "64MiB",
    block_size: Annotated[str, option("Uncompressed bytes in a block.")] = "1MiB",
    workers: Annotated[int | None, option("Processes. All cores by default.")] = None,
    engine: Annotated[str, option("local, or ray for a cluster.")] = "local",
    part: Annotated[
        str | None, option("Do part I, from 0, of N. Then run shards commit.", metavar="I/N")
    ] = None,
    max_side: Annotated[
        int | None, option("Shrink larger images, and their annotations.", metavar="PIXELS")
    ] = None,
    quality: Annotated[
        int | None, option("Re-encode images as JPEG of this quality.", metavar="1-100")
    ] = None,
    shuffle: Annotated[
        bool | None, option("Write in random order. By default, only loose files are.")
    ] = None,
    seed: Annotated[int, option("The seed of that order.")] = 0,
    images: Annotated[str | None, option("Where the files are that the source names.")] = None,
    image_column: Annotated[
        str | None, option("A column of image paths or bytes, or of lists.")
    ] = None,
    label_column: Annotated[str | None, option("The column that fills cls.")] = None,
    text_column: Annotated[str | None, option("The column that fills txt.")] = None,
    key_column: Annotated[str | None, option("The column that holds the keys.")] = None,
    field: Annotated[
        list[str] | None, option("Fill a field from a column. Repeatable.", metavar="FIELD=COLUMN")
    ] = None,
    index: Annotated[
        list[str] | None, option("Put a column in the index. Repeatable.", metavar="COLUMN")
    ] = None,
    columnar: Annotated[bool, option("Store a table by columns, for speed.", "--columnar")] = False,
    segments: Annotated[bool, option("Cut recordings by a table's times, or by subtitles.")] = True,
    tokenizer: Annotated[
        str | None, option("Store tokens: a Hugging Face name, folder or file.")
    ] = None,
    chat: Annotated[
        bool, option("The rows are chats: apply the tokenizer's template.", "--chat")
    ] = False,
    chat_template: Annotated[
        str | None, option("Apply this template in its place.", metavar="FILE")
    ] = None,
    processor: Annotated[
        str | None, option("For chats with images: the model's processor, as a name or folder.")
    ] = None,
    end_token: Annotated[
        int | None, option("The source holds tokens, and this one ends a document.", metavar="ID")
    ] = None,
    token_type: Annotated[
        str | None, option("The type of a bare file of tokens, such as uint16.")
    ] = None,
    delimiter: Annotated[str | None, option("A CSV file's separator.")] = None,
    decimal: Annotated[str | None, option("A CSV file's decimal mark: . or ,")] = None,
    header: Annotated[
        int | None, option("The line of a CSV file's header; 0 if it has none.", metavar="LINE")
    ] = None,
    totals: Annotated[
        str | None, option("drop or keep a CSV file's last row, if it looks like totals.")
    ] = None,
    encoding: Annotated[str | None, option("The encoding of text files, if not UTF-8.")] = None,
    storage_option: StorageOptions = None,
    as_json: JsonFlag = False,
) -> None:
    """Convert images, sounds, videos, tables or annotations to a dataset."""
    options = dict(locals())
    for name in ("src", "dst", "part", "storage_option", "as_json"):
        del options[name]

    from shards.writer import convert

    # `print_result` prints the warnings.
    logging.getLogger("shards.convert").addFilter(lambda _: False)
    done = convert.convert(
        src[0] if len(src) == 1 else src,
        dst,
        part=None if part is None else _parse_part(part),
        storage_options=storage_options(storage_option),
        **options,
    )
    print_result(done, as_json)


def _parse_part(text: str) -> tuple[int, int]:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal()):
        raise OptionError(f"--part takes I/N, from 0/16 to 15/16 say; got {text!r}.")
    return int(number), int(count)


def print_result(result: "Result", as_json: bool) -> None:
    """Print what a job did."""
    if result.why:
        say(f"The format is {result.format}, since {result.why}.")
    for group in result.files:
        if group.used:
            say(str(group))
    alarming = {str(group) for group in result.files if group.remedy}
    for note in result.notes:
        if note not in alarming:
            say(note)
    for problem in result.skipped:
        say(f"{'Cannot read' if result.outlines else 'Left out'} {problem.where}: {problem.reason}")
    for url, samples in result.datasets.items():
        if result.format != "computed":  # The notes of a computation already say what it did.
            say(f"Converted {result.format} to {url}: {samples:,} samples.")
    if result.outlines:
        for outline in () if as_json else result.outlines:
            print(printable("\n".join(_outline_lines(outline))), flush=True)
        say("This was a dry run, which wrote nothing and made only the first samples.")
    elif result.skipped:
        say(f"{len(result.skipped):,} left out, as listed above.")
    for warning in result.warnings:
        say(f"WARNING: {warning}")
    if result.warnings:
        say("Without --dry-run, this would stop the conversion.")
    if as_json:
        skipped = [problem._asdict() for problem in result.skipped]
        as_dict = dataclasses.asdict(result) | {"skipped": skipped, "warnings": result.warnings}
        print(json.dumps(as_dict, indent=2))


def _outline_lines(outline: "Outline") -> list[str]:
    count = "an unknown number of" if outline.count is None else f"{outline.count:,}"
    classes = ", ".join(outline.classes[:10]) + ", ..." * (len(outline.classes) > 10)
    return [
        f"{f'The split {outline.split}' if outline.split else 'The dataset'} has {count} samples.",
        f"  classes  {f'{len(outline.classes):,}: {classes}' if classes else 'none'}",
        f"  fields   {', '.join(outline.fields)}",
        f"  columns  {', '.join(f'{name} ({kind})' for name, kind in outline.columns.items())}",
        *(
            "  sample   " + "; ".join(f"{name}: {text}" for name, text in sample.items())
            for sample in outline.samples
        ),
    ]
