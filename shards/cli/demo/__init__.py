"""`shards demo`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from shards.cli.common import say

_IMAGES = 601  # Two ranks cannot share these evenly.


def demo(
    keep: Annotated[
        Path | None, typer.Option(help="Keep the dataset in this folder.", metavar="FOLDER")
    ] = None,
) -> None:
    """Draw images, convert them, serve them and train on two ranks. It downloads nothing."""
    from shards.cli.demo import drawing, training
    from shards.cli.demo.server import FileServer
    from shards.writer.convert import convert

    with tempfile.TemporaryDirectory("-shards") as scratch:
        images, dataset = Path(scratch, "images"), keep or Path(scratch, "dataset")
        drawing.draw_set(images, _IMAGES)
        say(f"Drew {_IMAGES} images of many sizes in the classes {', '.join(drawing.PATTERNS)}.")
        convert(images, dataset, shard_size="1MiB", block_size="64KiB")
        with FileServer(dataset) as server:
            say(f"Converted them, and serving the dataset at {server.url}.")
            say("Training on 2 ranks, in batches of similar sizes.")
            training.train_on_ranks(server.url, 2, Path(scratch, "rendezvous"))
