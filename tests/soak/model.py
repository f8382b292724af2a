"""What a job must deliver, in plain Python that knows nothing of blocks or plans."""

import math
from bisect import bisect_right
from collections import Counter

from tests.support.recordings import noise

RATE = 8000


def sample(source, n):
    """A sample and its columns."""
    text = f"{source} {n} " * (1 + n * 7 % 40)
    return {"__key__": f"{source}/{n}", "txt": text, "cls": n % 10}, {"n": n, "tokens": len(text)}


def tokens(source, n):
    """A sample's tokens, which no other sample has."""
    first = 10**6 * source + 1000 * n + 1
    return list(range(first, first + sample(source, n)[1]["tokens"]))


def sound(n):
    """The values of a sample's sound, of which it has n + 1, and its file."""
    values, file = noise((n + 1) / RATE, RATE, seed=n)
    return values[0].tolist(), file


def windows(n, size, hop):
    """The values in each window of a sample's sound, by the place at which it starts."""
    values = sound(n)[0]
    starts = [at for at in range(0, n + 1, hop) if not at or at - hop + size <= n]
    return {start: values[start : start + size] for start in starts}


def due(schedule, ramp, count):
    """How many of a mix's first positions each source should fill."""
    starts = sorted(schedule)
    shares = [[weight / sum(schedule[at]) for weight in schedule[at]] for at in starts]
    found = [0.0] * len(shares[0])
    for position in range(count):
        entry = bisect_right(starts, position) - 1
        following = min(entry + ramp, len(starts) - 1)
        progress = (position - starts[entry]) / (starts[following] - starts[entry] or math.inf)
        for source, (now, then) in enumerate(zip(shares[entry], shares[following], strict=True)):
            found[source] += now + (then - now) * progress
    return found


def with_tokens(source, n):
    """A sample as it is stored, and its columns."""
    fields, columns = sample(source, n)
    return fields | {"tokens.npy": tokens(source, n), "wav": sound(n)[1]}, columns


class Model:
    """Counts deliveries. `sources` has the numbers of the samples that each source should give."""

    def __init__(self, sources, schedule, ramp, sample_weights=None):
        self.sources, self.schedule, self.ramp = sources, schedule, ramp
        self.sample_weights, self.counts = sample_weights, Counter()

    def receive(self, batch):
        """Check a batch's values, and count it unless it only pads."""
        for key, text, label in zip(batch["__key__"], batch["txt"], batch["cls"], strict=True):
            source, n = map(int, text.split()[:2])
            assert n in self.sources[source], f"{key} was filtered out"
            own = f"{source}/{n}" if key == f"{n:09d}" else key  # Parquet's keys number its rows.
            assert sample(source, n)[0] == {"__key__": own, "txt": text, "cls": label}
            self.counts[source, n] += not batch["__pad__"]
            if (upper := batch.get("upper.txt")) is not None:
                assert upper[batch["__key__"].index(key)] in (None, text.upper())

    def check_after(self, epochs, bucketed):
        """Check the counts at the end of an epoch."""
        size, total = sum(map(len, self.sources)), self.counts.total()
        if len(self.sources) == 1 or not bucketed:  # A bucketed mix draws what fits its length.
            assert total == epochs * size, f"{total} samples came in {epochs} epochs of {size}"
        if self.sample_weights:
            for n, weight in self.sample_weights.items():
                share = weight * size / sum(self.sample_weights.values())
                least, most = math.floor(share - 1e-9), math.ceil(share + 1e-9)
                assert epochs * least <= self.counts[0, n] <= epochs * most, f"sample {n}"
            return
        slack = (len(self.sources) - 1) * (epochs if bucketed else len(self.schedule))
        for source, expected in enumerate(due(self.schedule, self.ramp, total)):
            own = [self.counts[source, n] for n in self.sources[source]]
            assert abs(sum(own) - expected) <= slack + 1e-6, f"source {source} has {sum(own)}"
            assert max(own) - min(own) <= (len(self.sources) > 1), f"source {source}: {own}"
