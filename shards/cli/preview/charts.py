"""Charts of the index's number columns, and of the categories that were seen."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from shards.checks import counted
from shards.cli.preview.annotations import Names
from shards.cli.preview.drawing import colour_class
from shards.cli.preview.markup import Content, Html, clip, note, percent, tag

_BARS, _BINS, _RANKS = 12, 24, 100
_TITLES = {"width": "Width", "height": "Height", "num_objects": "Objects per image"}


def of_index(table: pa.Table, names: Names) -> Iterator[Html]:
    """A chart for each column that has values."""
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            continue  # Without rows, a column has no type.
        values = column.drop_null().to_numpy()
        values = values[np.isfinite(values)]
        if len(values):
            absent = len(column) - len(values)
            remark = note(f"{counted(absent, 'sample')} without a value") if absent else None
            if name == "cls" and values.dtype.kind in "iu":
                yield _chart("Classes", *_classes(values, names), remark)
            else:
                yield _chart(_TITLES.get(name, clip(name)), *_histogram(values), remark)


def of_objects(counts: Counter[str], names: Names) -> Html:
    """The categories in the samples shown, which the index does not know. It is also the legend."""
    bars = [(n, count, colour_class(names.colours[n])) for n, count in counts.most_common(_BARS)]
    rest = note(f"and {len(counts) - _BARS:,} more") if len(counts) > _BARS else None
    return _chart("Objects", "in the samples shown", _bars(bars), rest)


def _chart(title: str, about: str, *content: Content) -> Html:
    heading = tag("div", tag("h3", title), tag("span", about, class_="note"), class_="line")
    return tag("section", heading, content, class_="chart")


def _classes(values: np.ndarray, names: Names) -> tuple[str, Content]:
    numbers, counts = np.unique(values, return_counts=True)
    unused = len(names.classes) - int(((numbers >= 0) & (numbers < len(names.classes))).sum())
    about = f"{len(numbers):,}" + f", and {unused:,} without samples" * bool(unused)

    def bars(places: Sequence[int]) -> Html:
        return _bars([(names.of_class(int(numbers[n])), int(counts[n]), None) for n in places])

    if len(numbers) <= _BARS:
        return about, bars(range(len(numbers)))
    if counts.min() == counts.max():
        about += f", with {counted(counts[0], 'sample')} each"
    order = np.argsort(-counts, kind="stable")
    ranks = order[np.linspace(0, len(order) - 1, min(len(order), _RANKS)).round().astype(int)]
    tips = [names.of_class(int(number)) for number in numbers[ranks]]
    profile = _columns(counts[ranks], tips, "most frequent", "rarest")
    return about, (profile, bars([*order[:5], *order[-3:]]))


def _histogram(values: np.ndarray) -> tuple[str, Content]:
    least, most = values.min().item(), values.max().item()
    if least == most:
        return f"always {_number(least)}", None
    # A few outliers would squeeze all the rest into one bar, so they join the bars at the ends.
    low, median, high = np.quantile(values, [0.005, 0.5, 0.995], method="nearest").tolist()
    if low == high:
        low, high = least, most
    if values.dtype.kind == "f":
        starts = [low * (1 - n / _BINS) + high * (n / _BINS) for n in range(_BINS)]
    else:
        starts = list(range(low, high + 1, math.ceil((high - low + 1) / _BINS)))
    places = np.sort(np.array(starts[1:], values.dtype)).searchsorted(values, "right")
    counts = np.bincount(places, minlength=len(starts))
    tips = [f"from {_number(start)}" for start in [least, *starts[1:]]]
    left, right = "≤ " * (low > least) + _number(low), "≥ " * (high < most) + _number(high)
    return f"median {_number(median)}", _columns(counts, tips, left, right)


def _bars(bars: Sequence[tuple[str, int, str | None]]) -> Html:
    most = max(count for _, count, _ in bars)
    rows = (
        (
            tag("span", name, title=name),
            tag(
                "svg", tag("rect", width=percent(count / most), height="100%", rx=2), class_=colour
            ),
            tag("span", f"{count:,}", class_="note"),
        )
        for name, count, colour in bars
    )
    return tag("div", rows, class_="bars")


def _columns(counts: np.ndarray, tips: Sequence[str], left: str, right: str) -> Content:
    heights = np.where(counts, np.maximum(counts / counts.max(), 0.02), 0)
    columns = (
        tag(
            "rect",
            tag("title", f"{tip}: {counted(count, 'sample')}"),
            x=percent((place + 0.07) / len(counts)),
            y=percent(1 - height),
            width=percent(0.86 / len(counts)),
            height=percent(height),
        )
        for place, (tip, count, height) in enumerate(zip(tips, counts, heights, strict=True))
    )
    axis = tag("div", tag("span", left), tag("span", right), class_="line note")
    return tag("svg", columns, class_="columns"), axis


def _number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.5g}"
