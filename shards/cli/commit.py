"""`shards commit`."""

from typing import Annotated

import typer

from shards.cli.common import JsonFlag, StorageOptions, storage_options
from shards.cli.convert import print_result


def commit(
    dst: Annotated[str, typer.Argument(help="The folder or URL that the parts wrote to.")],
    storage_option: StorageOptions = None,
    as_json: JsonFlag = False,
) -> None:
    """Publish what all the parts of a conversion or a computation have written."""
    from shards.editing import commit as committing

    print_result(committing.commit(dst, storage_options=storage_options(storage_option)), as_json)
