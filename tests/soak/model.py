"""What a job must deliver, in plain Python that knows nothing of blocks or plans."""

import math
from collections import Counter

from tests.support.recordings import tone


def sample(source, n):
    """A sample and its columns."""
    text = f"{source} {n} " * (1 + n * 7 % 40)
    return {"__key__": f"{source}/{n}", "txt": text, "cls": n % 10}, {"n": n, "tokens": len(text)}


def tokens(source, n):
    """A sample's tokens, which no other sample has."""
    return [1000 * n + place + 1 for place in range(sample(source, n)[1]["tokens"])]


def with_tokens(source, n):
    """A sample as it is stored, and its columns."""
    fields, columns = sample(source, n)
    return fields | {"tokens.npy": tokens(source, n), "wav": tone((n + 1) / 8000)}, columns


class Model:
    """Counts deliveries. `sources` has the numbers of the samples that each source should give."""

    def __init__(self, sources, weights, sample_weights=None):
        self.sources, self.weights, self.sample_weights = sources, weights, sample_weights
        self.counts = Counter()

    def receive(self, batch):
        """Check a batch's values, and count it unless it only pads."""
        for key, text, label in zip(batch["__key__"], batch["txt"], batch["cls"], strict=True):
            source, n = map(int, key.split("/"))
            assert n in self.sources[source], f"{key} was filtered out"
            assert sample(source, n)[0] == {"__key__": key, "txt": text, "cls": label}
            self.counts[source, n] += not batch["__pad__"]
            if (upper := batch.get("upper.txt")) is not None:
                assert upper[batch["__key__"].index(key)] in (None, text.upper())

    def check_after(self, epochs, bucketed):
        """Check the counts at the end of an epoch."""
        size, total = sum(map(len, self.sources)), self.counts.total()
        if len(self.sources) == 1 or not bucketed:  # A bucketed mix draws what fits its length.
            assert total == epochs * size, f"{total} samples came in {epochs} epochs of {size}"
        if self.sample_weights:
            for n, weight in zip(self.sources[0], self.sample_weights, strict=True):
                share = weight * size / sum(self.sample_weights)
                least, most = math.floor(share - 1e-9), math.ceil(share + 1e-9)
                assert epochs * least <= self.counts[0, n] <= epochs * most, f"sample {n}"
            return
        for source, (numbers, weight) in enumerate(zip(self.sources, self.weights, strict=True)):
            own = [self.counts[source, n] for n in numbers]
            slack = (len(self.sources) - 1) * (epochs if bucketed else 1)
            assert abs(sum(own) - total * weight / sum(self.weights)) <= slack
            assert max(own) - min(own) <= (len(self.sources) > 1), f"source {source}: {own}"
