"""The ways in which a job's datasets are written and edited."""

import io
from functools import partial
from itertools import pairwise
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq

import shards
from shards.storage import open_storage
from shards.writer import leftovers
from shards.writer.index_parquet import index_parquet
from tests.soak.faults import die_once, killed_and_rerun
from tests.soak.model import sample, with_tokens


def _made(source, fatal, marker, n):
    if n == fatal:
        die_once(marker)
    yield with_tokens(source, n)


def write_source(chance, source, size, dst, options, marker, events):
    """Write a dataset in one or two versions, by a Writer or by a job that is killed and rerun."""
    cut = chance.randint(1, size)
    for mode, numbers in [("create", range(cut)), ("append", range(cut, size))][: 1 + (cut < size)]:
        settings = {
            "mode": mode,
            "storage_options": options,
            "compression": chance.choice(["zstd", "none"]),
            "block_size": chance.choice([1, 8_000, 50_000]),
            "shard_size": chance.choice([60_000, 10**6]),
        }
        if chance.random() < 0.6:
            with shards.Writer(dst, **settings) as writer:
                for n in numbers:
                    writer.write(*with_tokens(source, n))
            continue
        make = partial(_made, source, chance.choice(numbers), marker)
        job = partial(shards.write, numbers, make, dst, workers=1, fn_version=1, **settings)
        killed_and_rerun(job, marker)
        events["killed writers"] += 1


def _table(source, numbers):
    rows = [
        {"id": fields["__key__"], "text": fields["txt"], "label": fields["cls"], **columns}
        for fields, columns in map(partial(sample, source), numbers)
    ]
    return pa.Table.from_pylist(rows)


def convert(chance, src, dst, events, **settings):
    """Convert in one job or in parts that run in any order, and maybe shuffle."""
    parts = chance.sample(range(count := chance.choice([1, 2, 3])), count)
    settings |= {"shuffle": chance.random() < 0.6, "workers": 1}
    settings |= {"block_size": chance.choice([1, 500, 8000])}
    settings |= {"shard_size": chance.choice([4000 if settings.get("columnar") else 60_000, 10**6])}
    for part in parts:
        shards.convert(src, dst, part=(part, count) if count > 1 else None, **settings)
    if count > 1:
        shards.commit(dst, storage_options=settings["storage_options"])
    events["conversions in parts"] += count > 1
    events["shuffled conversions"] += settings["shuffle"]


def write_copy(chance, source, size, dst, options, marker, events):
    """Write a dataset on the disk, and convert that."""
    with TemporaryDirectory() as folder:
        write_source(chance, source, size, folder, None, marker, events)
        convert(chance, shards.Dataset(folder), dst, events, storage_options=options)


def write_table(chance, source, size, dst, options, marker, events, columnar=True):
    """Convert the same texts and labels from a table."""
    settings = {"key_column": "id", "text_column": "text", "label_column": "label"}
    settings |= {"columnar": True} if columnar else {"index": ["n", "tokens"]}
    table = _table(source, range(size))
    convert(chance, table, dst, events, storage_options=options, **settings)
    events["columnar datasets"] += columnar


def open_parquet(chance, source, size, dst, src, options, cache, events):
    """Write the table as Parquet files in `dst`, and open them or their index at `src`."""
    cuts = sorted({0, size, *(chance.randrange(size) for _ in range(2))})
    for number, (start, stop) in enumerate(pairwise(cuts)):
        layout = {"row_group_size": chance.choice([3, 1000]), "write_batch_size": 2}
        layout |= {"write_page_index": chance.random() < 0.5, "data_page_size": 300}
        layout |= {"use_dictionary": chance.random() < 0.5}
        pq.write_table(_table(source, range(start, stop)), file := io.BytesIO(), **layout)
        with open_storage(dst, options).create(f"{number}.parquet") as stored:
            stored.write(file.getvalue())
    files, field = f"{{0..{len(cuts) - 2}}}.parquet", {"txt": "text", "cls": "label"}
    reading = {"storage_options": options, "cache_dir": cache}
    events["Parquet datasets"] += 1
    if chance.random() < 0.5:
        return shards.Dataset(f"{src}/{files}", field=field, **reading)
    index_parquet(f"{dst}/{files}", f"{dst}-index", field=field, workers=1, storage_options=options)
    return shards.Dataset(f"{src}-index", data=src, **reading)


def _upper(fatal, marker, batch):
    if fatal in batch["__key__"]:
        die_once(marker)
    return {"upper.txt": [text.upper() for text in batch["txt"]]}


def edit_source(chance, source, dst, options, marker, events):
    """Maybe compute a field, in a job that is killed and rerun, and delete samples. Say which."""
    dataset, deleted = shards.Dataset(dst, storage_options=options), []
    if chance.random() < 0.4:
        upper = partial(_upper, f"{source}/{chance.randrange(len(dataset))}", marker)
        stream = shards.Stream(dataset, batch_size=chance.randint(1, 9))
        killed_and_rerun(partial(shards.compute, stream, upper, fn_version=1), marker)
        events["killed computations"] += 1
    if chance.random() < 0.4:
        deleted = chance.sample(range(len(dataset) - 1), len(dataset) // 4)
        with shards.Editor(dst, storage_options=options) as edit:
            edit.delete(f"{source}/{n}" for n in deleted)
        if chance.random() < 0.5:
            leftovers.clean(dst, remove=True, storage_options=options)
        events["edits"] += 1
    return deleted
