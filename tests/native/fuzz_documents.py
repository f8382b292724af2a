"""Damaged arrays of tokens, cut into pieces by the core and by the Python path."""

import random
from functools import partial

import numpy as np

from shards.format import arrays, columns
from shards.reader.read import token_arrays
from shards.reader.read.spare_memory import SpareMemory
from tests.native import paths


def random_documents(chance, dtype):
    """Samples with tokens among other fields, and the number of tokens in each."""
    lengths = [chance.choice([1, 9, 10, 300, 321, 1000]) for _ in range(chance.randint(1, 6))]
    samples = [
        {
            "__key__": chance.choice(["a", "é.%"]) + str(n),
            **{name: bytes(chance.choice([3, 999])) for name in "ab" if chance.random() < 0.3},
            "tokens.npy": arrays.encode_npy((np.arange(length) * 7 + n).astype(dtype)),
        }
        for n, length in enumerate(lengths)
    ]
    return samples, np.array(lengths)


def random_spans(chance, lengths):
    places = [chance.randrange(len(lengths)) for _ in range(chance.randint(1, 9))]
    starts = [chance.randrange(lengths[place]) for place in places]
    sizes = [chance.randint(1, lengths[p] - start) for p, start in zip(places, starts, strict=True)]
    return np.array([places, starts, sizes])


def scanned(samples, kind):
    rows = np.arange(len(samples))
    return columns.scan(paths.packed(samples), len(rows), rows, kind(columns.select, None))


def is_joined_alike(samples, lengths, spans):
    """Whether the core takes the documents. If it does, the Python path must give the same."""
    blocks = [scanned(samples[:2], partial)]
    blocks += [scanned(samples[2:], columns.BriefSelector)] if samples[2:] else []
    ours = token_arrays.joined_from_blocks(blocks, "tokens.npy", lengths, spans, SpareMemory())
    if ours is not None:
        keys, values = ([sample[name] for sample in samples] for name in ("__key__", "tokens.npy"))
        assert ours == token_arrays.joined("tokens.npy", keys, values, lengths, spans)
    return ours is not None


def case(seed):
    chance = random.Random(seed)
    samples, lengths = random_documents(chance, chance.choice(["u2", "u4", "i4", "i8", "?"]))
    spans, sample = random_spans(chance, lengths), chance.choice(samples)
    data, at = bytearray(sample["tokens.npy"]), chance.randrange(140)
    kind = chance.random()
    if kind < 0.7:
        data[at : at + 1] = chance.choice([chance.randbytes(1), b"", b"1", b"8", b"  ", b"\n"])
    elif kind < 0.8:
        del data[at:]
    else:
        wrong = chance.choice([lengths, spans.ravel()])
        wrong[chance.randrange(len(wrong))] += chance.choice([-1, 1, 2**31, 2**62, -(2**62)])
    sample["tokens.npy"] = bytes(data)
    return "read" if is_joined_alike(samples, lengths, spans) else "declined"
