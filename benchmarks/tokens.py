"""Tokenising, packing and streaming tokens, beside the tokenizer alone and litdata."""

import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

import shards
from benchmarks.planning import peak_bytes
from benchmarks.trainer import beside_a_trainer
from shards.format import index, manifest
from shards.reader.order.sequences import Whole

_LENGTH, _BATCH, _ROUNDS = 2048, 32, 3
_TEXT_BYTES, _TOKENS, _PLANNED = 100 << 20, 300_000_000, 100_000_000


def _tokenise(way: str, folder: Path, tokenizer: str) -> float:
    """Tokens a second on all cores. Importing transformers is not timed."""
    library = import_module("transformers")
    _ = library.AutoTokenizer, library.PreTrainedTokenizerFast
    if way == "convert":
        start = time.perf_counter()
        options = {"tokenizer": tokenizer, "mode": "overwrite"}
        shards.convert(folder / "texts.parquet", folder / "tokens", **options)
        seconds = time.perf_counter() - start
        return (
            shards.Dataset(folder / "tokens").index("tokens")["tokens"].to_numpy().sum() / seconds
        )
    backend = library.AutoTokenizer.from_pretrained(tokenizer).backend_tokenizer
    texts, start = pq.read_table(folder / "texts.parquet")["text"].to_pylist(), time.perf_counter()
    batches = (backend.encode_batch_fast(texts[n : n + 1000]) for n in range(0, len(texts), 1000))
    return sum(len(each) for batch in batches for each in batch) / (time.perf_counter() - start)


def _corpus(folder: Path) -> Iterator[np.ndarray]:
    """Real lengths, and real tokens in a random order, so that zstd finds no repeated text."""
    real = [
        sample["tokens.npy"]
        for sample in shards.Dataset(folder / "tokens").take(range(300)).decode()
    ]
    pool, chance, total = np.concatenate(real), np.random.default_rng(0), 0
    while total < _TOKENS:
        total += (size := len(real[chance.integers(len(real))]))
        yield pool[chance.integers(len(pool), size=size)]


def _write(folder: Path) -> None:
    cache = import_module("litdata.streaming").Cache
    loader = import_module("litdata.streaming.item_loader").TokensLoader()
    theirs = cache(str(folder / "litdata"), chunk_bytes="64MB", item_loader=loader)
    with shards.Writer(folder / "ours") as writer:
        for number, ids in enumerate(_corpus(folder)):
            writer.write({"__key__": str(number), "tokens.npy": ids}, {"tokens": len(ids)})
            theirs[number] = ids
    theirs.done()
    theirs.merge()


def _stream(way: str, folder: Path, workers: int = 0) -> float:
    """Shuffled tokens a second, from the path on."""
    litdata, loader = import_module("litdata"), shards.Loader
    start = time.perf_counter()
    if way == "litdata":
        items = litdata.streaming.item_loader.TokensLoader(block_size=_LENGTH)
        data = litdata.StreamingDataset(str(folder / "litdata"), item_loader=items, shuffle=True)
        batches = litdata.StreamingDataLoader(data, batch_size=_BATCH, num_workers=workers)
        count = sum(batch.numel() for batch in batches)
    else:
        pack = shards.Pack(_LENGTH, split=way == "ours", oversize="truncate")
        stream = shards.Stream(folder / "ours", batch_size=_BATCH, shuffle=True, pack=pack)
        count = sum(batch["input_ids"].numel() for batch in loader(stream, workers))
    return count / (time.perf_counter() - start)


def _beside_a_trainer(way: str, folder: Path) -> dict[str, float]:
    """The same with two workers."""
    figures, _ = {}, (import_module("litdata"), shards.Loader)
    with beside_a_trainer(figures):
        figures["rate"] = _stream(way, folder, workers=2)
    return figures


def _log_normal(count: int) -> np.ndarray:
    return np.random.default_rng(0).lognormal(6, 1, count).astype(np.int64) + 1


def _index_alone(folder: Path) -> None:
    """A dataset of which only the manifest and the index exist. Its parts share their files."""
    size, blocks = index.PART_SAMPLES, np.ones(index.PART_SAMPLES // 500, index.BLOCK_ROW)
    blocks["samples"], blocks["raw_size"] = 500, 1 << 20
    with shards.Writer(folder) as writer:
        writer.write({"__key__": "0", "tokens.npy": [1]}, {"tokens": 1})
    tables = {
        "b": index.block_table(blocks),
        "i": pa.table({"tokens": _log_normal(size), "key": pa.repeat("k", size)}),
    }
    files = {}
    for name, table in tables.items():
        (folder / name).write_bytes(data := index.encode(table))
        files[name] = manifest.File(name, len(data), manifest.digest(data))
    old, count = shards.Dataset(folder)._view.stores[0].manifest, _PLANNED // size
    parts, own = (
        [manifest.Part(size, files["b"], [files["i"]])],
        [replace(old.shards[0], samples=size)],
    )
    new = replace(old, samples=_PLANNED, parts=parts * count, shards=own * count)
    (folder / manifest.NAME).write_bytes(manifest.encode(new))


def _plan(split: bool, folder: Path) -> list[float]:
    """Seconds from the path to the ids of a rank's first step, and the peak megabytes."""
    _, start = shards.Stream, time.perf_counter()
    pack = shards.Pack(_LENGTH, split=split, oversize="truncate")
    stream = shards.Stream(folder, batch_size=8, shuffle=True, pack=pack, rank=3, world_size=512)
    stream._schedule.ids_at(*stream._place(), epoch=0, step=0)
    return [time.perf_counter() - start, peak_bytes() / 1e6]


def _fill(lengths: np.ndarray) -> float:
    blocks = np.append(np.arange(0, len(lengths), 500), len(lengths))
    packed = Whole(lengths.clip(max=_LENGTH), blocks, _LENGTH)
    return packed.tokens / (int(packed.edges[-1]) * _LENGTH)


def measure(source: Path, tokenizer: str) -> Iterator[dict[str, Any]]:
    texts = [json.loads(line)["text"] for line in source.read_text().splitlines()]
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        folder, copies = Path(name), _TEXT_BYTES // sum(map(len, texts))
        pq.write_table(pa.table({"text": texts * copies}), folder / "texts.parquet")
        yield {
            way: pool.submit(_tokenise, way, folder, tokenizer).result()
            for way in ("alone", "convert")
        }
        real = shards.Dataset(folder / "tokens").index("tokens")["tokens"].to_numpy()[: len(texts)]
        yield {"fill, the texts": _fill(real), "fill, log-normal": _fill(_log_normal(1_000_000))}
        pool.submit(_write, folder).result()
        ways = ("ours", "ours, whole documents", "litdata")
        rounds = [
            [pool.submit(_stream, way, folder).result() for way in ways] for _ in range(_ROUNDS)
        ]
        yield dict(zip(ways, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        yield {
            f"{way}, beside a trainer": pool.submit(_beside_a_trainer, way, folder).result()
            for way in ("ours", "litdata")
        }
        _index_alone(folder / "planned")
        yield {
            f"planning, split={s}": pool.submit(_plan, s, folder / "planned").result()
            for s in (True, False)
        }
