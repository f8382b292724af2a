"""Random and damaged input for the core, with the Python path or a plain model as the oracle.

`make fuzz` runs this under the sanitizers: python -m tests.native.fuzz SECONDS [SEED] [TARGET ...]

A target is a file fuzz_NAME.py in this folder. Its `case(seed)` makes an input, checks the result,
and returns a word for what happened, such as "read" or "declined". The name and the seed are
printed ahead of each case, so that a crash can be repeated.
"""

import sys
import time
from collections import Counter
from importlib import import_module
from pathlib import Path

from tests.native import sanitized  # noqa: F401  # Before anything loads the core.

TARGETS = sorted(p.stem.removeprefix("fuzz_") for p in Path(__file__).parent.glob("fuzz_*.py"))


def case_of(target):
    return import_module(f"tests.native.fuzz_{target}").case


def damaged(chance, data, places, pieces):
    """A copy with a few bytes changed, added, removed or repeated at some of these places."""
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 1, 2, 5])):
        at, piece = chance.choice(places), chance.choice([chance.randbytes(1), *pieces])
        kind = chance.random()
        if kind < 0.8:
            data[at : at + len(piece)] = piece
        elif kind < 0.85:
            data[at:at] = piece
        elif kind < 0.9:
            del data[chance.choice([at, at // 512 * 512]) :]
        else:
            start, size = chance.choice(places) // 512 * 512, chance.choice([512, 1024])
            data[at // 512 * 512 : at // 512 * 512 + size] = data[start : start + size]
    return bytes(data)


def wrong_number(chance, right):
    """A number next to the right one, or at the edge of a type."""
    edges = [0, -1, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63)]
    return chance.choice([int(right) - 1, int(right) + 1, chance.choice(edges)])


def main(seconds, first_seed=0, *targets):
    """Give each target an equal share of the time, however long its cases take."""
    for target in targets or TARGETS:
        case, seed, outcomes = case_of(target), int(first_seed), Counter()
        end = time.monotonic() + float(seconds) / len(targets or TARGETS)
        while not outcomes or time.monotonic() < end:
            print(f"\r{target}, seed {seed}", end="", flush=True)
            outcomes[case(seed)] += 1
            seed += 1
        print(f": no crash or difference in {dict(sorted(outcomes.items()))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
