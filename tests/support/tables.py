"""Helpers for the tests of the table source."""

import json
from pathlib import Path
from tempfile import mkdtemp

import pyarrow as pa
import pyarrow.parquet as pq

import shards
from shards.format import rows


def converted(src, folder, **options):
    """Convert to a new place in `folder`. The dataset, and what the conversion reported."""
    dst = Path(mkdtemp(dir=folder))
    done = shards.convert(src, dst, **{"format": "table", "workers": 1, **options})
    return shards.Dataset(dst), done


def saved(path, content):
    """Write text or bytes as they are, and a table or a dict of columns as Parquet."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    else:
        pq.write_table(pa.table(content), path)
    return path


def samples(dataset):
    return [dataset[n] for n in range(len(dataset))]


def _forbidden(name):
    raise AssertionError(f"{name} is not JSON")


def stored(dataset):
    """Each sample's `json`, read strictly."""
    return [json.loads(s["json"], parse_constant=_forbidden) for s in samples(dataset)]


def restored(dataset):
    return rows.restore(samples(dataset), dataset.metadata["__table__"])


def assert_same(got, expected):
    """Equal types and values, where NaN equals NaN and 0.0 differs from -0.0."""
    assert got.schema.equals(expected.schema)
    for name in expected.column_names:
        if pa.types.is_floating(expected[name].type):
            one, other = (repr(t[name].cast("float64").to_pylist()) for t in (got, expected))
            assert one == other, name
        else:
            assert got[name].equals(expected[name]), name
