"""`shards preview`."""

import json
from typing import Annotated

from shards.cli.common import (
    ConfigOption,
    DataOption,
    DatasetArgument,
    FieldOptions,
    JsonFlag,
    SplitOption,
    StorageOptions,
    VersionOption,
    amount,
    columns_by_field,
    option,
    say,
    storage_options,
)


def preview(
    dataset: DatasetArgument,
    out: Annotated[str, option("The page to write, on this machine.", "--out", "-o")] = (
        "preview.html"
    ),
    samples: Annotated[int, option("How many samples to show.", min=0, max=1000)] = 24,
    seed: Annotated[int, option("Another seed shows other samples.", min=0)] = 0,
    tokenizer: Annotated[str | None, option("The tokenizer that turns tokens into text.")] = None,
    version: VersionOption = None,
    data: DataOption = None,
    config: ConfigOption = None,
    split: SplitOption = None,
    field: FieldOptions = None,
    overwrite: Annotated[
        bool, option("Replace OUT even if it is not an earlier preview.", "--overwrite")
    ] = False,
    storage_option: StorageOptions = None,
    as_json: JsonFlag = False,
) -> None:
    """Write one HTML page with samples, their annotations, and charts of the index."""
    from shards.cli.preview import page, token_text
    from shards.cli.preview.gathering import Selection
    from shards.cli.preview.saving import Destination
    from shards.reader.dataset.dataset import Dataset

    destination = Destination(out, overwrite)
    options = storage_options(storage_option)
    opened = Dataset(
        dataset,
        version=version,
        data=data,
        config=config,
        split=split,
        field=columns_by_field(field),
        storage_options=options,
    )
    found = Selection(opened, samples, seed)
    decoder = token_text.tokenizer_for(found.manifest.metadata, tokenizer)
    if isinstance(decoder, str):
        say(decoder)
    html, cards = page.render(found, None if isinstance(decoder, str) else decoder)
    destination.write(html)
    for card in cards:
        for problem in card.problems:
            say(f"Sample {card.key!r}: {problem}.")
    shown = f"{len(cards):,} of {found.manifest.samples:,} samples"
    say(f"Wrote {destination.path} ({amount(len(html))}) with {shown}.")
    if as_json:
        result = {
            "out": destination.path,
            "size": len(html),
            "blocks": found.blocks,
            "keys": [card.key for card in cards],
            "undecodable": [card.key for card in cards if card.problems],
        }
        print(json.dumps(result, indent=2))
