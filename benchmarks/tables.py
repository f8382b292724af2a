"""Converting and streaming a table like Criteo's click logs, beside pyarrow and other loaders."""

import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import shards
from benchmarks.planning import peak_bytes
from benchmarks.trainer import beside_a_trainer

DENSE, SPARSE = [f"i{n}" for n in range(1, 14)], [f"c{n}" for n in range(1, 27)]
# How many values each id column of Criteo's Kaggle set has.
_IDS = [1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194]
_IDS += [27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572]
BATCH, _MILLION = 8192, 1_000_000
_ROWS_AS_JSON, _WARM_UP_ROWS = 50_000, 2_000
_LONGEST_SECONDS = 5  # A slow peer is stopped within its epoch.
_OFFLINE = ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "LITDATA_DISABLE_VERSION_CHECK")

Batch = dict[str, torch.Tensor]
Figures = dict[str, float]


class Case(NamedTuple):
    """A source of Parquet files, each of which has the same million rows."""

    millions: int
    ids: str
    group_rows: int

    def __str__(self) -> str:
        return f"{self.millions} million rows, {self.ids} ids, groups of {self.group_rows:,}"


CASES = [Case(*each) for each in product((1, 10), ("int32", "int64"), (131_072, _MILLION))]


def random_table(count: int) -> pa.Table:
    """Logarithms of counts, int64 ids with Zipf's distribution, and a label."""
    chance = np.random.default_rng(0)
    columns = {n: np.log1p(np.floor(chance.lognormal(1, 1.5, count))).astype("f4") for n in DENSE}
    columns |= {n: (chance.zipf(1.2, count) - 1) % k for n, k in zip(SPARSE, _IDS, strict=True)}
    return pa.table(columns | {"clicked": (chance.random(count) < 0.25).astype("i1")})


def make(path: Path, count: int) -> None:
    """Write a random table as zstd Parquet, in row groups of a million."""
    pq.write_table(random_table(count), path, compression="zstd", row_group_size=_MILLION)


def write_source(folder: Path, table: pa.Table, case: Case) -> None:
    """Write the table into `folder/source`, once for each of the case's millions."""
    (source := folder / "source").mkdir(parents=True)
    schema = pa.schema((f.name, case.ids if f.name in SPARSE else f.type) for f in table.schema)
    first = source / "rows-0.parquet"
    pq.write_table(table.cast(schema), first, compression="zstd", row_group_size=case.group_rows)
    for number in range(1, case.millions):
        shutil.copy(first, source / f"rows-{number}.parquet")


def _files(folder: Path) -> list[Path]:
    return sorted((folder / "source").glob("*.parquet"))


def tensors(columns: Any) -> Batch:
    dense, sparse = (np.stack([np.asarray(columns[n]) for n in own], 1) for own in (DENSE, SPARSE))
    label = np.asarray(columns["clicked"]).copy()
    return {
        n: torch.from_numpy(v)
        for n, v in {"dense": dense, "sparse": sparse, "label": label}.items()
    }


def ours(folder: Path, names: list[str] | None = None, workers: int = 0) -> Iterator[Batch]:
    columns = {"dense": DENSE, "sparse": SPARSE} if names is None else {"dense": names}
    columns |= {"label": "clicked"}
    stream = shards.Stream(folder / "ours", batch_size=BATCH, shuffle=True, columns=columns)
    yield from shards.Loader(stream, workers)


def pyarrow(folder: Path) -> Iterator[Batch]:
    """Row groups in a random order, each shuffled within itself.

    Arrow's threads decode the next group while this one is stacked and its batches are picked.
    That is quicker than `Table.take`, and than stacking or `to_tensor` for each batch.
    """
    chance, files = np.random.default_rng(0), map(pq.ParquetFile, _files(folder))
    groups = [partial(file.read_row_group, n) for file in files for n in range(file.num_row_groups)]
    order = chance.permutation(len(groups)).tolist()
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(groups[order.pop()])
        while coming:
            table, coming = coming.result(), thread.submit(groups[order.pop()]) if order else None
            arrays = {name: own.numpy() for name, own in tensors(table).items()}
            for rows in np.split(chance.permutation(len(table)), range(BATCH, len(table), BATCH)):
                yield {name: torch.from_numpy(own.take(rows, 0)) for name, own in arrays.items()}


def hugging_face(folder: Path, streaming: bool) -> Iterator[Batch]:
    """From its Arrow cache with a full shuffle, or streamed from the file through a buffer."""
    datasets = import_module("datasets")
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # Or it sleeps for 5 s when its files end.
    data = datasets.IterableDataset if streaming else datasets.Dataset
    data = data.from_parquet(list(map(str, _files(folder))), cache_dir=str(folder / "cache"))
    data = data.shuffle(seed=0, **{"buffer_size": 100_000} if streaming else {})
    yield from map(tensors, data.with_format("arrow").iter(BATCH))


def litdata(folder: Path) -> Iterator[Batch]:
    library = import_module("litdata")
    loader = import_module("litdata.streaming.item_loader").ParquetLoader(low_memory=False)
    data = library.StreamingDataset(str(folder / "source"), item_loader=loader, shuffle=True)

    def collate(rows: list[dict[str, Any]]) -> Batch:
        return tensors({name: [row[name] for row in rows] for name in rows[0]})

    yield from library.StreamingDataLoader(data, batch_size=BATCH, collate_fn=collate)


READERS: dict[str, Callable[[Path], Iterator[Batch]]] = {
    "shardstream": ours,
    "pyarrow": pyarrow,
    "shardstream, 3 columns": partial(ours, names=DENSE[:2]),
    "Hugging Face, cached": partial(hugging_face, streaming=False),
    "Hugging Face, streaming": partial(hugging_face, streaming=True),
    "litdata": litdata,
}
# These take seconds to import, and are slow enough for one round on a million rows.
_SLOW_PEERS = {name: "litdata" if name == "litdata" else "datasets" for name in list(READERS)[3:]}


def _warm_up(name: str, folder: Path) -> None:
    """Load a reader's code before the clock starts. A forked process has to map it anew."""
    if name in _SLOW_PEERS:
        import_module(_SLOW_PEERS[name])
    else:
        list(READERS[name](folder.parent / "warm-up"))


def read(name: str, folder: Path) -> Figures:
    """Time one epoch, from the path on."""
    _warm_up(name, folder)
    count, start, busy = 0, time.perf_counter(), time.process_time()
    for batch in READERS[name](folder):
        count += len(batch["label"])
        if name in _SLOW_PEERS and time.perf_counter() - start > _LONGEST_SECONDS:
            break
    seconds = time.perf_counter() - start
    return {
        "rows_a_second": count / seconds,
        "busy_cores": (time.process_time() - busy) / seconds,
        "peak_mb": peak_bytes() / 1e6,
    }


def _read_beside_a_trainer(name: str, folder: Path) -> Figures:
    _warm_up(name, folder)
    figures: Figures = {}
    batches = ours(folder, workers=2) if name == "shardstream" else pyarrow(folder)
    with beside_a_trainer(figures):
        start = time.perf_counter()
        rate = sum(len(batch["label"]) for batch in batches) / (time.perf_counter() - start)
    return {"rows_a_second": rate, **figures}


def convert(name: str, folder: Path) -> Figures:
    """Time one way of converting a source, and count the bytes of what it writes."""
    files, start = _files(folder), time.perf_counter()
    if name == "pyarrow's rewrite":
        (target := folder / "copy").mkdir()
        for path in files:
            pq.write_table(pq.read_table(path), target / path.name, compression="zstd")
    else:
        target = folder / "ours"
        shards.convert(folder / "source", target, columnar=name == "convert --columnar")
    seconds, count = time.perf_counter() - start, sum(pq.read_metadata(f).num_rows for f in files)
    size = sum(path.stat().st_size for path in target.iterdir())
    return {"rows_a_second": count / seconds, "bytes_a_row": size / count}


def _build_cache(name: str, folder: Path) -> Figures:
    """Build what a peer makes once, and uses again in every later epoch."""
    if name == "litdata":
        source = str(folder / "source")
        import_module("litdata").index_parquet_dataset(source, source)
    else:
        next(hugging_face(folder, streaming=False))
    return {}


def in_turns(
    work: Callable[[str, Path], Figures], names: list[str], folder: Path, rounds: int = 1
) -> dict[str, Figures]:
    """The median figures of each name. Each run is forked from a process that has only imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.tables", "pandas", "shards.reader.loader"])
    runs: dict[str, list[Figures]] = {name: [] for name in names}
    for name in names * rounds:
        # Arrow would otherwise take its number of threads from OMP_NUM_THREADS.
        with ProcessPoolExecutor(1, context, pa.set_cpu_count, (os.cpu_count(),)) as pool:
            runs[name].append(pool.submit(work, name, folder).result())
    return {
        name: {key: round(statistics.median(run[key] for run in own), 2) for key in own[0]}
        for name, own in runs.items()
    }


def measure(rounds: int = 3) -> dict[str, dict[str, Figures]]:
    """The figures of each case, by the work that was timed."""
    os.environ.update(dict.fromkeys(_OFFLINE, "1"))
    table, found = random_table(_MILLION), {}
    with tempfile.TemporaryDirectory() as name:
        root, small, large = Path(name), Case(1, "int64", _MILLION), Case(10, "int64", _MILLION)
        write_source(root / "warm-up", table[:_WARM_UP_ROWS], small)
        in_turns(convert, ["convert --columnar"], root / "warm-up")
        write_source(root / "few", table[:_ROWS_AS_JSON], small)
        found[f"{_ROWS_AS_JSON:,} rows"] = in_turns(convert, ["convert"], root / "few")
        for case in CASES:
            write_source(folder := root / "case", table, case)
            writers = ["convert --columnar", *["pyarrow's rewrite"] * (case in (small, large))]
            readers = list(READERS)[: 3 if case in (small, large) else 2]
            own = in_turns(convert, writers, folder) | in_turns(read, readers, folder, rounds)
            rate, peers_rate = (own[reader]["rows_a_second"] for reader in readers[:2])
            own["shardstream"]["times_pyarrow"] = round(rate / peers_rate, 2)
            if case == small:
                in_turns(_build_cache, ["Hugging Face, cached", "litdata"], folder)
                own |= in_turns(read, list(_SLOW_PEERS), folder)
            if case == large:
                beside = in_turns(_read_beside_a_trainer, readers[:2], folder)
                own |= {f"{reader} beside a trainer": each for reader, each in beside.items()}
            found[str(case)] = own
            shutil.rmtree(folder)
    return found
