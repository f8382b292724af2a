"""A block of small samples as an Arrow column for each field, without a Python object for any."""

import numpy as np
import pyarrow as pa

from shards.format import keys, tar

_LARGEST_MEAN_BYTES = 4096  # Of a sample in a tar. For larger ones, the objects cost little.


def of_block(raw: bytes, count: int) -> pa.RecordBatch | None:
    """The keys and the fields, if the samples are all alike and fill at most half of the tar."""
    if len(raw) > count * _LARGEST_MEAN_BYTES or (found := tar.scan(raw)) is None:
        return None
    names, starts, ends = found
    width, rest = divmod(len(names), count)
    if rest or 2 * (ends - starts).sum() > len(raw):
        return None
    endings = np.array([b"." + name.partition(b".")[2] for name in names[:width].tolist()])
    names = names.reshape(count, width)
    if len(set(endings.tolist())) < width or not np.strings.endswith(names, endings).all():
        return None
    headers = starts - tar.RECORD
    stem_ends = headers + (np.strings.str_len(names) - np.strings.str_len(endings)).ravel()
    # The tar as pieces: for each member a stem, a gap, the contents and a gap.
    offsets = np.stack([headers, stem_ends, starts, ends], axis=1).ravel()
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(raw)]
    pieces = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
    firsts = np.arange(0, len(offsets), 4 * width)
    stems = pieces.take((np.arange(width)[:, None] * 4 + firsts).ravel())
    text = stems.buffers()[2].to_pybytes()
    alike = all(stems[n * count :][:count].equals(stems[:count]) for n in range(1, width))
    if not alike or b"." in text:
        return None
    try:
        found_keys = stems[:count].cast(pa.large_string())
        fields = [ending[1:].decode() for ending in endings.tolist()]
    except ValueError:  # Not UTF-8.
        return None
    if b"%" in text:
        found_keys = pa.array(map(keys.unescape, found_keys.to_pylist()), pa.large_string())
    contents = {field: pieces.take(firsts + 4 * n + 2) for n, field in enumerate(fields)}
    return pa.record_batch({"__key__": found_keys, **contents})
