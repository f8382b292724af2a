"""Shuffling a large sorted table while converting it, and the bytes that array jobs read."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shards
from benchmarks.converting import cost
from benchmarks.inputs import Inputs
from shards.cli.demo.server import FileServer, RangeHandler

_CLASSES, _GROUP_ROWS = 100, 131_072
_FILES, _PARTS = 32, 8


def _shuffling(scratch: Path, rows: int) -> dict[str, Any]:
    """A table that is sorted by its label, converted as it is and shuffled."""
    chance, src, found = np.random.default_rng(0), scratch / "sorted.parquet", {}
    columns = {"label": np.arange(rows) * _CLASSES // rows}
    columns |= {f"id{n}": chance.integers(0, 100_000, rows, np.int32) for n in range(4)}
    columns |= {f"x{n}": chance.random(rows, np.float32) for n in range(4)}
    pq.write_table(pa.table(columns), src, _GROUP_ROWS, compression="zstd")
    for name, shuffle in {"--columnar": False, "--columnar --shuffle": True}.items():
        dst = scratch / f"shuffle={shuffle}"
        found[name] = cost(src, dst, columnar=True, label_column="label", shuffle=shuffle)
        first = shards.Dataset(dst).index("cls")["cls"][:1000]
        found[name]["Classes in the first 1,000 rows"] = len(first.unique())
    return found


class _Counting(RangeHandler):
    sent = 0

    def do_GET(self) -> None:
        start, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        size = Path(self.translate_path(self.path)).stat().st_size
        _Counting.sent += min(int(last or size) + 1, size) - int(start)
        super().do_GET()


def _parts(scratch: Path, documents: int) -> dict[str, Any]:
    """The share of a corpus that each job reads over HTTP. They run one by one, the last first."""
    chance, found = np.random.default_rng(0), {}
    words = np.array([chance.bytes(3).hex() for _ in range(20_000)])
    for file in range(_FILES):
        texts = [" ".join(chance.choice(words, 150)) for _ in range(documents)]
        pq.write_table(pa.table({"text": texts}), scratch / f"{file}.parquet", documents // 4)
        with pa.output_stream(scratch / f"{file}.jsonl.zst") as stream:
            stream.write("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
    with FileServer(scratch, _Counting) as server:
        for ending in ("jsonl.zst", "parquet"):
            src, shares = f"{server.url}/{{0..{_FILES - 1}}}.{ending}", []
            size = sum(path.stat().st_size for path in scratch.glob(f"*.{ending}"))
            for number in reversed(range(_PARTS)):
                _Counting.sent = 0
                shards.convert(src, scratch / f"{ending}-parts", part=(number, _PARTS))
                shares.append(_Counting.sent / size)
            shards.commit(scratch / f"{ending}-parts")
            found[ending] = {"The most, %": 100 * max(shares), "All jobs, %": 100 * sum(shares)}
    return found


def measure(inputs: Inputs) -> dict[str, Any]:
    rows = inputs.scaled(10_000_000)
    (corpus := inputs.scratch / "corpus").mkdir()
    return {
        f"Converting {rows:,} rows that are sorted by label": _shuffling(inputs.scratch, rows),
        f"What {_PARTS} array jobs read of {_FILES} files": _parts(corpus, inputs.scaled(4000, 40)),
    }
