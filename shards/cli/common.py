"""Options and output that the commands share."""

import json
import re
import sys
from typing import Annotated, Any

import typer

from shards.errors import OptionError
from shards.secrecy import without_secrets

WrittenDatasetArgument = Annotated[str, typer.Argument(help="The folder or URL of a dataset.")]
DatasetArgument = Annotated[
    str, typer.Argument(help="The folder or URL of a dataset, or Parquet files.")
]
DataOption = Annotated[
    str | None, typer.Option(help="The folder of the files, for an index that is kept apart.")
]
VersionOption = Annotated[
    int | None, typer.Option(help="One that `shards history` lists, instead of the latest.", min=1)
]
ConfigOption = Annotated[
    str | None, typer.Option(help="For Parquet, one of its card's configurations.")
]
SplitOption = Annotated[str | None, typer.Option(help="For Parquet, one of its splits, or all.")]
FieldOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--field", metavar="FIELD=COLUMN", help="For Parquet, such as image=photo. Repeatable."
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON, for scripts.")]
StorageOptions = Annotated[
    list[str] | None,
    typer.Option("--storage-option", metavar="NAME=VALUE", help="Such as anon=true. Repeatable."),
]
Splits = Annotated[bool, typer.Option(help="Find splits, or else make one dataset of all.")]
DefaultSplit = Annotated[
    str | None, typer.Option(help="The split of the files that name none.", metavar="SPLIT")
]
Exclude = Annotated[
    list[str] | None,
    typer.Option(help="Leave out these files or folders. Repeatable.", metavar="PATTERN"),
]

_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def option(text: str, *names: str, **more: Any) -> Any:
    """Declare a flag with its help text."""
    return typer.Option(*names, help=text, **more)


def storage_options(pairs: list[str] | None) -> dict[str, Any]:
    """Read NAME=VALUE pairs. A value that is valid JSON is taken as that, except a credential."""
    options: dict[str, Any] = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise OptionError("--storage-option takes NAME=VALUE, such as anon=true.")
        try:
            options[name] = value if name in ("key", "secret", "token") else json.loads(value)
        except ValueError:
            options[name] = value
    return options


def columns_by_field(pairs: list[str] | None) -> dict[str, str] | None:
    """Read FIELD=COLUMN pairs."""
    if not all("=" in pair for pair in pairs or ()):
        raise OptionError("--field takes FIELD=COLUMN, such as image=photo.")
    return dict(pair.split("=", 1) for pair in pairs) if pairs else None


def printable(text: str) -> str:
    """Escape the control characters in text from data, which a terminal would obey."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def say(message: str) -> None:
    """Print a message to standard error."""
    print(printable(without_secrets(message)), file=sys.stderr)


def report(result: dict[str, Any], rows: dict[str, str], as_json: bool) -> None:
    """Print a result to standard output: as JSON, or as labelled rows."""
    if as_json:
        print(json.dumps(result, indent=2))
        return
    width = max(map(len, rows))
    for label, text in rows.items():
        print(printable(f"{label:<{width}}  {text}"))


def amount(size: float) -> str:
    """Format a number of bytes for people."""
    from rich.filesize import decimal

    return decimal(int(size))
