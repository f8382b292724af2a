"""The promises of a stream, checked through changes of layout."""

import json
from collections import Counter
from itertools import islice

import shards


def steps_on(stream_of, ranks, size, state=None, share=1.0):
    """A share of the epoch's remaining steps, each with all ranks' batches, and the state then."""
    by_rank, states = [], set()
    for rank in range(ranks):
        sized = {} if size is None else {"batch_size": size}
        loader = shards.Loader(stream_of(rank=rank, world_size=ranks, **sized))
        if state is not None:
            loader.load_state_dict(json.loads(state))
        left = len(loader) - loader.state_dict()["step"]
        by_rank.append(list(islice(loader, None if share == 1 else int(share * left))))
        assert len(by_rank[-1]) == int(share * left), "the length is wrong"
        states.add(json.dumps(loader.state_dict()))
    assert len(states) == 1, "the ranks are out of step"
    steps = [[b for b in step if not b["__pad__"]] for step in zip(*by_rank, strict=True)]
    return steps, states.pop()


def through_layouts(stream_of, bucketed=False, name="__key__"):
    """An epoch's batches on 2, 3 and then 1 ranks. Without buckets, they must be in the one order.

    `name` is the entry that tells a batch's samples apart.
    """
    steps, state = [], None
    for ranks, size, share in ((2, 3, 0.3), (3, 1, 0.5), (1, 4, 1)):
        own, state = steps_on(stream_of, ranks, None if bucketed else size, state, share)
        steps += own
    if not bucketed:
        order = (str(batch[name][0]) for (batch,) in steps_on(stream_of, 1, 1)[0])
        for step in steps:
            found = [str(each) for batch in step for each in batch[name]]
            assert Counter(found) == Counter(islice(order, len(found))), "the order has changed"
        assert not list(order), "samples are missing"
    return [batch for step in steps for batch in step]
