"""One random job: it writes datasets, and trains on them through faults and changes of layout.

A new feature joins the soak as a choice in `run_job` and a rule in the model.
"""

import json
import random
from collections import Counter, deque
from functools import partial
from itertools import islice
from unittest import mock

import pyarrow.compute as pc

import shards
from shards.editing import rewriting
from shards.format.parquet import extents
from shards.format.recordings import excerpt
from tests.soak import faults, sources
from tests.soak.model import RATE, Model, tokens, windows
from tests.support.common import keys, take_steps
from tests.support.edits import Edits

_WRITERS = {
    "written": sources.write_source,
    "copied": sources.write_copy,
    "columnar": sources.write_table,
    "rows": partial(sources.write_table, columnar=False),
}
_WRITTEN = ["written", "written", "copied"]  # The kinds of source that have tokens and sounds.
_TABLES = ["columnar", "parquet"]


def run_job(seed, folder, s3_server):
    """Run the job that a seed gives, check it against the model, and count what it met."""
    chance, events, marker = random.Random(seed), Counter(jobs=1), folder / "kill"
    _edit_beside_a_cleaner(random.Random(seed), folder / "edited", s3_server, events)
    possible = chance.choice([_WRITTEN, _WRITTEN, _TABLES, [*_WRITTEN, *_TABLES, "rows"]])
    kinds = chance.choices(possible, k=chance.choice([1, 1, 2, 2, 5]))
    with (
        faults.storage(chance, folder, s3_server, events) as places,
        # So that tiny sounds are stored as frames, and tiny row groups are cut.
        mock.patch.object(excerpt, "LONG_BYTES", chance.choice([200, excerpt.LONG_BYTES])),
        mock.patch.multiple(extents, _LEAST_BLOCK_BYTES=2000, _LEAST_LEAF_BYTES=1),
    ):
        made = [_source(chance, *each, places, folder, events) for each in enumerate(kinds)]
        datasets, kept = zip(*made, strict=True)
        schedule, expected = {0: [chance.randint(1, 9) for _ in kinds]}, None
        for _ in range(chance.choice([0, 0, 1, 3]) * (len(kinds) > 1)):
            weights = [chance.choice([0, 1, 9]) for _ in kinds[1:]]
            schedule[chance.randint(1, 2 * sum(map(len, kept)))] = [chance.randint(1, 9), *weights]
        ramp = len(schedule) > 1 and chance.random() < 0.5
        events["mixes with schedules"] += len(schedule) > 1
        data = shards.mix(datasets, schedule, ramp=ramp) if len(kinds) > 1 else datasets[0]
        stream = partial(shards.Stream, data, shuffle=chance.random() < 0.8, seed=seed)
        if len(kinds) == 1 and chance.random() < 0.4:
            expected = {n: chance.choice([0.2, 1, 1, 9]) for n in data.index("n")[0].to_pylist()}
            stream = partial(stream, weights=list(expected.values()))
        if possible is _WRITTEN and chance.random() < 0.6:
            _train_packed(chance, data, kept, seed, events)
        if possible is _WRITTEN and chance.random() < 0.6:
            _train_on_sounds(chance, datasets[0], kept[0], seed, folder, events)
        if possible is _TABLES and chance.random() < 0.7:
            stream = partial(stream, columns={"txt": "text", "cls": "label"})
        _train(chance, stream, Model(kept, schedule, ramp, expected), marker, events)
    return events


def _source(chance, source, kind, places, folder, events):
    """A view of a new dataset, and the numbers of the samples that it should have."""
    (dst, src), options = (f"{url}/{source}" for url in places[:2]), places[2]
    size, cache = chance.choice([1, 7, 60, 150]), chance.choice([None, folder / "cache"])
    if kind == "parquet":
        dataset = sources.open_parquet(chance, source, size, dst, src, options, cache, events)
        deleted = []
    else:
        _WRITERS[kind](chance, source, size, dst, options, folder / "kill", events)
        deleted = sources.edit_source(chance, source, dst, options, folder / "kill", events)
        dataset = shards.Dataset(src, storage_options=options, cache_dir=cache)
        if chance.random() < 0.3:  # The job must go on with the version that it has opened.
            with shards.Editor(dst, storage_options=options) as edit:
                edit.delete(pc.field("n") >= 0)
    least = chance.choice([0, size // 3])
    dataset = dataset.filter(pc.field("n") >= least) if least else dataset
    return dataset, [n for n in range(least, size) if n not in deleted]


def _edit_beside_a_cleaner(chance, folder, s3_server, events):
    """Random edits must agree with a plain dict, while another thread cleans again and again."""
    folder.mkdir()
    with (
        faults.storage(chance, folder, s3_server, events) as (dst, _, options),
        mock.patch.object(rewriting, "_LEAST_PATCHED_RAW_BYTES", chance.choice([0, 10**6])),
    ):
        edits = Edits(chance, f"{dst}/d", options)
        for _ in range(chance.randint(2, 6)):
            edits.step()
            edits.check()
            events["random edits"] += 1
        with faults.cleaning(edits.url, options, events):
            for _ in range(chance.randint(1, 3)):
                (chance.choice([edits.append, edits.edit]) if edits.model else edits.append)()
                edits.note_version()
                events["edits beside a cleaner"] += 1
        edits.check()


def _train(chance, stream, model, marker, events):
    bucketed, state = chance.random() < 0.3 and len(model.schedule) == 1, None
    window_sizes = [1, 30_000, 10**8]
    if same_order := not bucketed and chance.random() < 0.7:  # Another window has another order.
        window_sizes = [chance.choice(window_sizes)]
        alone = stream(window=window_sizes[0])
    for epoch in range(2):
        order = deque(sample["__key__"] for sample in alone) if same_order else None
        for last in [False] * chance.randint(0, 3) + [True]:
            ranks, workers = chance.randint(1, 4), chance.choice([0, 0, 1, 3])
            options = {"window": chance.choice(window_sizes), "world_size": ranks}
            if bucketed:
                options["buckets"] = shards.Buckets(by="tokens", budget=chance.choice([400, 2000]))
            else:
                options["batch_size"] = chance.randint(1, 9)
            share, states, by_rank = 1 if last else chance.random(), set(), []
            for rank in range(ranks):
                steps = stream(rank=rank, **options).decode(only=["txt", "cls", "upper.txt"])
                if workers and chance.random() < 0.2:
                    marker.touch()
                    steps = steps.map(partial(_fatal, marker, chance.randrange(10)))
                device, multiplier = chance.choice([None, "cpu"]), chance.choice([1, 3])
                loader = shards.Loader(steps, workers, device=device, batch_multiplier=multiplier)
                if state is not None:
                    loader.load_state_dict(json.loads(state))
                loader.set_epoch(epoch)
                batches, after = _run(loader, share, events)
                marker.unlink(missing_ok=True)
                states.add((len(batches), json.dumps(after)))
                by_rank.append(batches)
                for batch in batches:
                    model.receive(batch)
            assert len(states) == 1, f"the ranks are out of step: {states}"
            ((_, state),) = states
            events["resumes"] += 1
            for step in zip(*by_rank, strict=True) if same_order else ():
                found = sorted(keys(step))
                assert found == sorted(order.popleft() for _ in found), "the order has changed"
                events["steps in one order"] += 1
        model.check_after(epoch + 1, bucketed)
    events["samples"] += model.counts.total()


def _train_packed(chance, data, kept, seed, events):
    """Through changes of layout and Pack, each source gives all its tokens before any again."""
    counts, state = Counter(), None
    for share in (chance.random(), chance.random(), 1):
        pack = shards.Pack(chance.choice([400, 1000]), split=chance.random() < 0.5)
        options = {"batch_size": chance.randint(1, 4), "window": chance.choice([1, 10**8])}
        stream = partial(shards.Stream, data, shuffle=True, seed=seed, pack=pack, **options)
        batches, state = take_steps(stream, chance.randint(1, 3), state, 0, share)
        for batch in batches:
            counts.update([] if batch["__pad__"] else batch["input_ids"].flatten().tolist())
    del counts[0]  # The padding.
    for source, numbers in enumerate(kept):
        own = {counts.pop(token, 0) for n in numbers for token in tokens(source, n)}
        assert own == {1} if len(kept) == 1 else max(own) - min(own) <= 1, f"source {source}: {own}"
    assert not counts
    events["packed epochs"] += 1


def _train_on_sounds(chance, data, numbers, seed, folder, events):
    """Every kept sound, or each of its windows, must come once and exactly."""
    size, hop, found, state = 10**6, 10**6, [], None
    if is_cut := chance.random() < 0.7:
        size, hop = chance.choice([(40, 40), (64, 24), (16, 50)])
        data = data.windows(size / RATE, hop / RATE)
    if is_cut and chance.random() < 0.5:
        sources.convert(chance, data, stored := folder / "segments", events, storage_options=None)
        with shards.Editor(stored) as edit:
            edit.delete(pc.field("n") == numbers[0])
        data, numbers = shards.Dataset(stored), numbers[1:]
    bucketed, fields = chance.random() < 0.6, ("audio", "n", *["start"] * is_cut)
    for share in (chance.random(), chance.random(), 1) if numbers else ():
        buckets = shards.Buckets(by="duration", budget=chance.choice([0.02, 0.2]))
        options = {"buckets": buckets} if bucketed else {"batch_size": chance.randint(1, 9)}

        def stream(options=options, **layout):
            own = shards.Stream(data, shuffle=True, seed=seed, fields=fields, **options, **layout)
            return own.decode(shards.Audio(RATE))

        batches, state = take_steps(stream, chance.randint(1, 3), state, 0, share)
        for batch in (batch for batch in batches if not batch["__pad__"]):
            for row, length in enumerate(batch["audio_lengths"].tolist()):
                start = round(batch["start"][row].item() * RATE) if is_cut else 0
                found.append((batch["n"][row].item(), start, batch["audio"][row, :length].tolist()))
    assert sorted(found) == [(n, *own) for n in numbers for own in windows(n, size, hop).items()]
    events["epochs of segments" if is_cut else "epochs of sounds"] += 1


def _fatal(marker, label, sample):
    if sample["cls"] == label:
        faults.die_once(marker)
    return sample


def _run(loader, share, events):
    """Take a share of the steps that are left, going back to the last state if a worker dies."""
    wanted = int(share * (len(loader) - loader.state_dict()["step"]))
    saved = [], loader.state_dict()
    for _ in range(2):
        try:
            for batch in islice(loader, wanted - len(saved[0])):
                saved = [*saved[0], batch], loader.state_dict()
            break
        except RuntimeError as error:  # torch raises it from a signal handler, wherever we are.
            assert "DataLoader worker" in str(error), error
            events["killed workers"] += 1
            loader.load_state_dict(saved[1])
    assert len(saved[0]) == wanted, f"{len(saved[0])} steps came, but len() promised {wanted}"
    return saved
