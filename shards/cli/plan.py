"""`shards plan`."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shards.checks import counted, whole
from shards.cli.common import (
    ConfigOption,
    JsonFlag,
    SplitOption,
    StorageOptions,
    amount,
    option,
    report,
    storage_options,
)
from shards.errors import OptionError

if TYPE_CHECKING:
    from shards.reader.tools.forecast import Forecast, PackingForecast
    from shards.reader.tools.parquet_layout import ParquetLayout

_POOR_STRAY = 1.25  # Then a batch is worth about two thirds as many samples.


def plan(
    dataset: Annotated[list[str], typer.Argument(help="A dataset, or several to mix.")],
    ranks: Annotated[int, option("Data-parallel ranks.")] = 1,
    workers: Annotated[int, option("Loader workers on each rank, which change none of this.")] = 0,
    batch_size: Annotated[int | None, option("Samples in a rank's batch.")] = None,
    budget: Annotated[float | None, option("Use Buckets with this budget.")] = None,
    by: Annotated[str, option("The columns along which batches are padded.")] = "height,width",
    max_batch_size: Annotated[int | None, option("The most samples in a bucketed batch.")] = None,
    edges: Annotated[float | None, option("The step between the buckets' edges.")] = None,
    oversize: Annotated[
        str | None, option("alone (with --pack, raise), drop, raise or truncate.")
    ] = None,
    aspect_area: Annotated[int | None, option("Use AspectBuckets with this area.")] = None,
    aspect_step: Annotated[int, option("The step of their sides.")] = 64,
    pack: Annotated[int | None, option("Pack tokens into sequences of this length.")] = None,
    split: Annotated[
        bool | None, option("Let documents run on across sequences. By default, all but chats.")
    ] = None,
    weight: Annotated[
        list[float] | None, option("A dataset's share of the samples, or tokens. Repeatable.")
    ] = None,
    shuffle: Annotated[bool, option("Plan a shuffled epoch.")] = True,
    seed: Annotated[int, option("The stream's seed.")] = 0,
    epoch: Annotated[int, option("The epoch to plan.")] = 0,
    window: Annotated[str | None, option("The stream's window.")] = None,
    drop_last: Annotated[bool, option("Give only full batches.", "--drop-last")] = False,
    step: Annotated[int | None, option("List this step's samples on every rank.")] = None,
    find: Annotated[str | None, option("Say where the sample with this key comes.")] = None,
    config: ConfigOption = None,
    data_split: SplitOption = None,
    storage_option: StorageOptions = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what an epoch will be like on some ranks, from the index alone."""
    import numpy as np

    from shards import AspectBuckets, Buckets, Dataset, Pack, mix
    from shards.reader.stream.schedule import Schedule
    from shards.reader.tools.forecast import forecast, occurrences, packing_forecast
    from shards.reader.tools.parquet_layout import layout_of

    columns = [name.strip() for name in by.split(",")]
    given = {"max_batch_size": max_batch_size, "edges": edges, "oversize": oversize}
    extras: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    buckets: Buckets | AspectBuckets | None = None
    if (budget is None) == (batch_size is None) or None not in (budget, aspect_area):
        raise OptionError("Give --batch-size, with or without --aspect-area, or else --budget.")
    packing = None
    if pack is not None:
        packing = Pack(pack, split=split, oversize=extras.pop("oversize", "raise"))
    elif split is False:
        raise OptionError("--no-split goes with --pack.")
    if step is not None and find is not None:
        raise OptionError("Give --step or --find, not both.")
    if budget is not None:
        buckets = Buckets(by=columns, budget=budget, **extras)
    elif extras:
        raise OptionError("--max-batch-size, --edges and --oversize go with --budget.")
    elif aspect_area is not None:
        buckets, columns = AspectBuckets(area=aspect_area, step=aspect_step), []
    options = storage_options(storage_option)
    opened = [
        Dataset(url, config=config, split=data_split, storage_options=options) for url in dataset
    ]
    schedule = Schedule(
        mix(opened, weight or None) if len(opened) > 1 or weight else opened[0],
        pack=packing,
        batch_size=batch_size,
        buckets=buckets,
        shuffle=shuffle,
        seed=seed,
        window=window,
        drop_last=drop_last,
        steps_per_epoch=None,
    )
    whole("workers", workers, 0)
    layout = schedule.layout(whole("ranks", ranks))
    if step is not None:
        ids = [schedule.ids_at(layout, rank, epoch, step) for rank in range(ranks)]
        keys = schedule.keys_of(np.concatenate(ids))
        batches = [[keys.pop(0) for _ in rank_batch] for rank_batch in ids]
        lines = {
            f"rank {rank}": json.dumps(rank_batch, ensure_ascii=False)
            for rank, rank_batch in enumerate(batches)
        }
        report({"epoch": epoch, "step": step, "keys_by_rank": batches}, lines, as_json)
    elif find is not None:
        places = occurrences(schedule, layout, epoch, find)
        lines = {
            f"step {p.step}, rank {p.rank}, place {p.place}": f"of epoch {epoch}" for p in places
        }
        result = {"key": find, "epoch": epoch, "found": [place._asdict() for place in places]}
        report(result, lines or {"nowhere": f"epoch {epoch} leaves it out"}, as_json)
    else:
        found = forecast(schedule, layout, epoch, columns)
        result, lines = dict(vars(found)), _forecast_rows(found, columns)
        if (parquet := layout_of(schedule.gatherer.rows.view, found, shuffle)) is not None:
            result["parquet"], lines["parquet"] = vars(parquet), _describe_parquet(parquet)
        if packing is not None:
            sources = packing_forecast(schedule, found.steps)
            result["sources"] = list(map(vars, sources))
            lines |= {
                f"{n} {dataset[n]}": _describe_packing(source) for n, source in enumerate(sources)
            }
        report(result, lines, as_json)


def _describe_parquet(layout: "ParquetLayout") -> str:
    faults = {
        "POOR shuffle: few of them fit in the window": layout.poor_shuffle,
        "WASTEFUL: ranks fetch the same blocks": layout.shared_blocks,
        "WASTEFUL for a stream of some columns, which makes a request for every "
        + amount(layout.chunk_bytes): layout.small_requests,
    }
    found = [fault for fault in faults if faults[fault]]
    remedy = "`shards convert` mends this, with blocks of 1 MiB"
    blocks = f"{counted(layout.blocks, 'block')} of {amount(layout.block_bytes)} on average"
    return ". ".join([blocks, *found, remedy] if found else [blocks])


def _describe_packing(source: "PackingForecast") -> str:
    return (
        f"{source.tokens:,} tokens in {source.sequences:,} sequences, {source.fill:.2%} full; "
        f"{source.share:.1%} of the epoch's tokens, {source.steps:,.1f} steps, {source.passes:.2f} "
        f"passes; {source.oversize:,} oversize documents lose {source.lost_tokens:,} tokens"
    )


def _forecast_rows(found: "Forecast", columns: list[str]) -> dict[str, str]:
    fetched = found.bytes_by_rank
    rows = {
        "steps": f"{found.steps:,} on each rank",
        "samples": f"{found.samples:,}, and {found.repeated:,} repeated to keep ranks in step",
        "batch size": "{mean:.1f} on average, from {least} to {most}".format(**found.batch_size),
        "balance": f"{found.balance:.3f} (a step's mean cost over its largest)",
        "fetched": f"{amount(min(fetched))} to {amount(max(fetched))} by a rank; in all "
        f"{sum(fetched) / (found.stored_bytes or 1):.2f} x the dataset",
        "window": amount(found.window)
        + (f", in {found.lanes:,} lanes" if found.lanes else " a rank"),
    }
    if found.padding is not None:
        rows["padding"] = f"{found.padding:.1%} of {' x '.join(columns)}"
    if found.classes_per_batch is not None:
        rows["classes"] = (
            f"{found.classes_per_batch:.1f} in a batch, where a full shuffle gives "
            f"{found.classes_per_shuffled_batch:.1f}"
        )
    if found.batch_stray is not None and found.step_stray is not None:
        poor = max(found.batch_stray, found.step_stray) > _POOR_STRAY
        rows["shuffle"] = (
            f"{'POOR' if poor else 'good'}: label shares stray {found.step_stray:.2f} x as far as "
            f"in a full shuffle in a step, and {found.batch_stray:.2f} x in a rank's batch"
            + ". Shuffle with a larger --window, or store the samples in a random order"
            * poor
        )
    return rows
