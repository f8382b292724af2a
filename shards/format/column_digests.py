"""A digest of a column's values, however Arrow has cut them into chunks or laid them out."""

from collections import defaultdict

import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from pyarrow import types

from shards.format import manifest, rows


def digest_of(column: pa.ChunkedArray) -> str:
    """Hash a column's values. Stored states hold the result, so it can never change."""
    streams: defaultdict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
    for chunk in column.chunks:
        _hash_array(chunk, "", streams)
    return manifest.combine(name + streams[name].hexdigest() for name in sorted(streams))


def _hash_array(array: pa.Array, path: str, streams: dict[str, xxhash.xxh3_128]) -> None:
    """Feed an array's validity, lengths and values each to a hash of its own, named by `path`."""

    def add(name: str, values: pa.Array) -> None:
        width = values.type.byte_width
        streams[path + name].update(
            values.buffers()[1][values.offset * width :][: len(values) * width]
        )

    if len(array):
        add("valid", array.is_valid().cast(pa.uint8()))
    if array.null_count == len(array):
        return
    array = rows.plain(array).drop_null()
    if types.is_map(array.type):
        array = pa.ListArray.from_arrays(array.offsets, array.values)
    if types.is_struct(array.type):
        for number, child in enumerate(array.flatten()):
            _hash_array(child, f"{path}{number}/", streams)
    elif rows.is_list(array.type):
        add("lengths", pc.list_value_length(array).cast(pa.int64()))
        _hash_array(array.flatten(), f"{path}item/", streams)
    elif rows.is_text(array.type) or rows.is_bytes(array.type):
        array = array.cast(pa.large_binary())
        add("lengths", pc.binary_length(array))
        _, offsets, data = array.buffers()
        edges = memoryview(offsets).cast("q")[array.offset :]
        streams[f"{path}bytes"].update(data[edges[0] : edges[len(array)]] if data else b"")
    else:
        add("values", array.cast(pa.uint8()) if types.is_boolean(array.type) else array)
