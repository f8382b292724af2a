"""The results as Markdown tables and a chart."""

import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path
from statistics import median
from typing import Any

OURS = "shardstream"
RATES, AUGMENTED = "Samples a second", "Augmented photos a second"

Table = dict[str, dict[str, Any]]  # The cells, by row and column.

_NAMES = {
    "mosaic": "Mosaic",
    "lancedb": "LanceDB",
    "dali": "DALI",
    "lhotse": "Lhotse",
}
_PACKAGES = ["torch", "torchvision", "webdataset", "litdata", "mosaicml-streaming", "lancedb"]
_PACKAGES += ["pylance", "nvidia-dali-cuda120", "datasets", "pyarrow", "lhotse", "torchcodec"]
_PACKAGES += ["av", "trl"]
_CHARTED = [
    "JPEG to a random 224 crop",
    "Crops from MinIO, cold",
    "JPEG bytes, undecoded",
    "Small samples in batches of 256",
    "Small samples one by one, one process",
    "Writing small samples, one process",
]


def machine() -> dict[str, Any]:
    """What a figure depends on: the commit, the processor and the peers' versions."""
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
    commit = subprocess.getoutput("git describe --always --dirty 2> /dev/null")
    installed = {each.name.replace("_", "-"): each.version for each in distributions()}
    found = {"commit": commit, "processor": "".join(processor), "cores": os.cpu_count()}
    return found | {name: installed[name] for name in _PACKAGES if name in installed}


def _is_cell(value: Any) -> bool:
    return not isinstance(value, dict) or list(value) == ["rounds"]


def _value(cell: Any) -> Any:
    return median(cell["rounds"]) if isinstance(cell, dict) else cell


def _spelled(value: Any) -> str:
    """A number with three digits, which is all that the noise leaves of it."""
    if isinstance(value, list):
        return "; ".join(map(_spelled, value))
    if type(value) not in (int, float):
        return "" if value is None else str(value)
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 or type(value) is int else f"{rounded:#.3g}"


def _tables_in(title: str, figures: dict[str, Any]) -> Iterator[tuple[str, Table]]:
    """Nested figures as tables. The innermost two levels are the rows and the columns."""
    table = {}
    for name, own in figures.items():
        if _is_cell(own):
            table[name] = {"": _value(own)}
        elif all(map(_is_cell, own.values())):
            table[name] = {column: _value(cell) for column, cell in own.items()}
        else:
            yield from _tables_in(f"{title}: {name}", own)
    if table:
        yield title, table


def _tables(results: dict[str, Any]) -> dict[str, Table]:
    """The tables of all parts. Those with the same title become one."""
    found: dict[str, Table] = defaultdict(dict)
    for entry in results.values():
        for heading, figures in entry.get("figures", {}).items():
            for title, table in _tables_in(heading, figures):
                found[title] |= table
    return found


def _with_lead(row: dict[str, Any]) -> dict[str, Any]:
    peers = [rate for name, rate in row.items() if name != OURS and rate]
    return row | {"Over the fastest peer": row[OURS] / max(peers)} if OURS in row and peers else row


def _markdown(title: str, table: Table) -> str:
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    if "a second" in title:  # Its columns are loaders, and more is better.
        table = {name: _with_lead(row) for name, row in table.items()}
        columns += list({name for row in table.values() for name in row} - set(columns))
    lines = [
        [title, *(_NAMES.get(name, name) for name in columns)],
        ["---", *["--:"] * len(columns)],
    ]
    lines += [[name, *(_spelled(row.get(c)) for c in columns)] for name, row in table.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown(results: dict[str, Any]) -> str:
    """The figures, and then which parts were run in which setting and which failed."""
    blocks = [_markdown(title, table) for title, table in _tables(results).items()]
    settings = defaultdict(list)
    for name, entry in results.items():
        setting = ", ".join(f"{key} {value}" for key, value in entry["setting"].items())
        settings[setting].append(f"{name} ({entry['seconds']:.0f} s)")
    blocks += [f"With {setting}: {', '.join(names)}." for setting, names in settings.items()]
    blocks += [f"{name} FAILED: {own['error']}" for name, own in results.items() if "error" in own]
    minutes = sum(entry["seconds"] for entry in results.values()) / 60
    return "\n\n".join([*blocks, f"These parts took {minutes:.1f} minutes.\n"])


def chart(results: dict[str, Any], path: Path) -> None:
    """Draw the main rates as bars, if the results have any."""
    tables = _tables(results)
    shown = tables[AUGMENTED] | {n: tables[RATES][n] for n in _CHARTED if n in tables[RATES]}
    if not shown:
        return
    rows, style = (len(shown) + 1) // 2, {"svg.fonttype": "none", "font.size": 9}
    with import_module("matplotlib").rc_context(style | {"svg.hashsalt": OURS}):
        figure = import_module("matplotlib.figure").Figure((9, 1.8 * rows), layout="constrained")
        for place, (title, row) in enumerate(shown.items(), 1):
            rates = {_NAMES.get(name, name): rate for name, rate in row.items() if rate}
            names = sorted(rates, key=rates.__getitem__)
            colours = ["#1f6feb" if name.startswith(OURS) else "#b6bcc4" for name in names]
            axes = figure.add_subplot(rows, 2, place)
            bars = axes.barh(names, [rates[name] for name in names], color=colours)
            axes.bar_label(bars, [_spelled(rates[name]) for name in names], padding=3)
            axes.set_title(title, loc="left")
            axes.set(xticks=[], xlim=(0, 1.2 * max(rates.values())))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.supxlabel(RATES, fontsize=9)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
