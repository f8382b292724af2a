"""The `shards` command. A command imports what it needs when it runs, so that help is quick."""

import sys

import typer

from shards.cli import clean, commit, convert, demo, export, index, info, plan, preview, verify
from shards.errors import ShardsError

app = typer.Typer(
    help="Convert data to streaming datasets, and look at them.",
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
app.command()(clean.clean)
app.command()(demo.demo)


def main() -> None:
    """Run a command. A failure is one message and a non-zero exit."""
    try:
        app(prog_name="shards")
    except ShardsError as error:
        from shards.cli.common import say

        say(f"Error: {error}")
        sys.exit(1)
