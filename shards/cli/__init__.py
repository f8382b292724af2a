"""The `shards` command. A command imports what it needs when it runs, so that help is quick."""

import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from shards.cli import (
    clean,
    commit,
    convert,
    demo,
    edit,
    export,
    history,
    index,
    info,
    plan,
    preview,
    verify,
)
from shards.errors import ShardsError
from shards.secrecy import without_secrets


class _Commands(TyperGroup):
    """Removes secrets from usage errors, which repeat unknown arguments such as URLs."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = without_secrets(message)
            raise


app = typer.Typer(
    cls=_Commands,
    help="Convert data to streaming datasets, look at them, and change them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(convert.convert)
app.command()(commit.commit)
app.command()(index.index)
app.command()(export.export)
app.command()(info.info)
app.command()(preview.preview)
app.command()(plan.plan)
app.command()(verify.verify)
app.command()(edit.add_columns)
app.command()(edit.update)
app.command()(edit.delete)
app.command()(edit.drop)
app.command()(history.history)
app.command()(edit.restore)
app.command()(clean.clean)
app.command()(demo.demo)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        from shards import native

        print(f"shardstream {version('shardstream')}. {native.status()}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            help="Show the version, and whether the compiled core is in use.",
            callback=_show_version,
            is_eager=True,
        ),
    ] = False,
) -> None:
    """The options that come before any command."""


def main() -> None:
    """Run a command. A failure is one message and a non-zero exit."""
    try:
        app(prog_name="shards")
    except ShardsError as error:
        from shards.cli.common import say

        say(f"Error: {error}")
        sys.exit(1)
