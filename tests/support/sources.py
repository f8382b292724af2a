"""Helpers for the tests of source formats."""

import io
import json
import tarfile
import zipfile
from pathlib import Path

import pytest
import zstandard

import shards
from tests.support.common import files_of


def lay_out(folder, files):
    """Write files from bytes, text, or values to save as JSON."""
    for name, value in files.items():
        text = value if isinstance(value, str | bytes) else json.dumps(value)
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
    return Path(folder)


def pack(path, files, *, method=zipfile.ZIP_DEFLATED, format=tarfile.PAX_FORMAT):
    """Write an archive of the kind that its name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", method) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return path
    mode = {".gz": "w:gz", ".tgz": "w:gz", ".bz2": "w:bz2", ".xz": "w:xz"}.get(path.suffix, "w")
    with tarfile.open(path, mode, format=format) as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    if path.suffix == ".zst":
        path.write_bytes(zstandard.compress(path.read_bytes()))
    return path


def upload(server, bucket, files):
    client = server.client()
    for name, data in files.items():
        client.put_object(Bucket=bucket.removeprefix("s3://"), Key=name, Body=data)


def samples_of(dataset):
    """A dataset's samples by key."""
    return {sample.pop("__key__"): sample for sample in shards.Dataset(dataset)}


def converted(src, dst, **options):
    """Convert a source without splits, and return its samples by key."""
    shards.convert(src, dst, **{"workers": 1, **options})
    return samples_of(dst)


def refused(src, dst, **options):
    """The message of a conversion that must fail and publish nothing."""
    with pytest.raises(shards.ShardsError) as caught:
        shards.convert(src, dst, **{"workers": 1, **options})
    left = files_of(dst)  # A job of several shards keeps the finished ones for a rerun.
    assert not left or ("shard_size" in options and "manifest.json" not in left)
    return str(caught.value)
