"""Checking Parquet files that are read where they lie, against their index if they have one."""

import os
from functools import partial
from itertools import pairwise

from shards.errors import CorruptError, NotFoundError, SourceError
from shards.format import index, manifest
from shards.format.parquet.fields import SampleMaker, with_numbered_files
from shards.format.parquet.files import ParquetFiles
from shards.progress import progress_bar
from shards.threads import ReadingThreads

from .verify import Verdict, faults_of_sample


def verify(files: ParquetFiles, *, decode: bool) -> Verdict:
    """Read every column of every row group once, going on after each fault."""
    damage, intact = [], 0
    for file in manifest.index_files(files.manifest):
        try:
            index.read_file(files.home, file, [])
        except (CorruptError, NotFoundError) as error:
            damage.append(str(error))
    try:
        _, edges = files.extents, files.edges(whole_groups=True)
    except (CorruptError, NotFoundError) as error:
        return Verdict(0, list(dict.fromkeys([*damage, str(error)])))
    runs = [slice(*pair) for pair in pairwise(edges.tolist())]
    with progress_bar(None) as bar, ReadingThreads(os.cpu_count() or 1, "shards-verify") as pool:
        row = bar.add_task("row groups", total=len(runs))
        for faults in pool.map(partial(_faults_of_size, files), files.manifest.shards):
            damage += faults
        for samples, faults in pool.map(partial(_check_row_groups, files, decode), runs):
            intact, damage = intact + samples, damage + faults
            bar.update(row, advance=1, refresh=True)
    return Verdict(intact, list(dict.fromkeys(damage)))


def _faults_of_size(files: ParquetFiles, shard: manifest.Shard) -> list[str]:
    try:
        size = files.storage.size(shard.path)
    except NotFoundError as error:
        return [str(error)]
    fault = f"{files.storage.url(shard.path)} has {size:,} bytes, but should have {shard.size:,}."
    return [fault] * (size != shard.size)


def _check_row_groups(files: ParquetFiles, decode: bool, run: slice) -> Verdict:
    url = files.storage.url(files.manifest.shards[files.blocks["shard"][run.start]].path)
    maker = SampleMaker.of(files.layout, files.stored.fields, files.stored.fields)
    intact, damage = 0, []
    try:
        for table in files.tables(run, dict.fromkeys(files.layout.block_schema.names), files.fetch):
            intact += len(table)
            with files.naming(run):
                samples = maker.samples(table) if decode or maker.has_files else []
            for sample in map(with_numbered_files, samples):
                faults = list(faults_of_sample(sample, {}, decode))
                damage += [f"{url}: sample {sample['__key__']!r}: {fault}." for fault in faults]
                intact -= bool(faults)
    except (CorruptError, NotFoundError, SourceError) as error:
        return Verdict(0, [str(error)])
    return Verdict(intact, damage)
