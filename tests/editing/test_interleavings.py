"""Cleaning beside any other actor breaks no version, however their storage calls interleave.

`make test-interleavings` follows every interleaving of every pair. Otherwise some pairs are
followed only through so many switches from one actor to the other.
"""

import os
from contextlib import suppress
from functools import cache, partial
from itertools import count

import pytest

import shards
from shards import Dataset, Editor, ShardsError, Stream
from shards.editing import rewriting
from shards.format import blocks, index, manifest
from shards.storage import _open_by_scheme
from shards.writer import leftovers, notes
from tests.support.common import all_keys
from tests.support.edits import damage, stored_keys
from tests.support.interleavings import CallingStorage, Stage, answer

EVERY = os.environ.get("SHARDS_TEST_EVERY_INTERLEAVING") == "1"


@pytest.fixture(autouse=True)
def small_shards_are_patched(monkeypatch):
    monkeypatch.setattr(rewriting, "_LEAST_PATCHED_RAW_BYTES", 0)


def write(url, keys, mode):
    with shards.Writer(url, mode=mode, block_size=1) as writer:
        for key in keys:
            writer.write({"__key__": key, "txt": key})


def delete(url, key):
    with Editor(url) as edit:
        edit.delete(key)


def restore(url):
    with Editor(url) as edit:
        edit.restore(1)


def compute(url):
    shards.compute(Stream(url, batch_size=9), lambda b: {"copy.txt": b["txt"]}, fn_version="1")


def job(url, **options):
    options |= {"mode": "append", "workers": 1, "fn_version": "1"}
    shards.write(["new"], lambda key: {"__key__": key, "txt": key}, url, **options)


def edited(url):
    write(url, "abcde", "create")
    delete(url, "a")


def with_a_finished_part(url):
    write(url, "bcde", "create")
    job(url, part=(0, 1))


def has(key):
    return lambda url: key in Dataset(url)


# What is there at first, what the actor does, and how its success shows.
ACTORS = {
    "create": (lambda url: None, partial(write, keys="b", mode="create"), has("b")),
    "append": (edited, partial(write, keys=["new"], mode="append"), has("new")),
    "overwrite": (edited, partial(write, keys=["new"], mode="overwrite"), has("new")),
    "delete": (edited, partial(delete, key="b"), lambda url: "b" not in Dataset(url)),
    "restore": (edited, restore, has("a")),
    "compute": (edited, compute, lambda url: "copy.txt" in Dataset(url).fields),
    "job": (edited, job, has("new")),
    "part": (edited, partial(job, part=(0, 1)), has("b")),
    "commit": (with_a_finished_part, shards.commit, has("new")),
    "clean": (edited, partial(leftovers.clean, remove=True), has("b")),
}
# It spares no job, so that only the protocol stands between it and a broken version.
ruthless = partial(leftovers.clean, remove=True, unfinished=True)
polite = partial(leftovers.clean, remove=True)


@cache
def check_versions(frozen):
    """Every manifest has all its files, with the right bytes wherever it points."""
    files = dict(frozen)
    storage = CallingStorage(lambda *call: answer(files, *call))
    for name in (name for name in files if name.endswith(".json")):
        found = manifest.read(storage, name)
        sizes = manifest.sizes_of_files(found)
        assert sizes.keys() <= files.keys(), f"{name} has lost a file"
        check_bytes(files[name], frozenset((path, files[path]) for path in sizes))


@cache
def check_bytes(data, frozen):
    files, found = dict(frozen), manifest.decode(data, "")
    storage = CallingStorage(lambda *call: answer(files, *call))
    for file in manifest.index_files(found):
        index.read_file(storage, file, [])
    for block in map(blocks.Block._make, index.read_blocks(storage, found).tolist()):
        blocks.read(storage, found.shards[block.shard], block)


def explore(prepare, actors, outcomes, most_switches):
    """Check every state. Give the final ones, and all the sets of files."""
    ends, everything = set(), set()
    with Stage() as stage:
        stage.run_alone(prepare, files := {}, "before")
        for frozen, successes in stage.states(files, actors, None if EVERY else most_switches):
            if frozen not in everything:
                everything.add(frozen)
                check_versions(frozenset(each for each in frozen if each[0][0] != "."))
            if None not in successes and (frozen, successes) not in ends:
                ends.add((frozen, successes))
                for success, shows in zip(successes, outcomes, strict=True):
                    assert not success or stage.run_alone(
                        partial(asserting, shows), dict(frozen), 0
                    )
    return {successes for _, successes in ends}, everything


def asserting(shows, url):
    assert shows(url)


@pytest.mark.parametrize("name", ACTORS)
def test_no_version_breaks_beside_a_cleaner_that_spares_no_job(name):
    prepare, actor, shows = ACTORS[name]
    switches = {"restore": None, "compute": 1}.get(name, 2)
    ends, _ = explore(prepare, (actor, ruthless), (shows, lambda url: True), switches)
    assert (True, True) in ends or name == "create"
    assert any(not first for first, _ in ends) == (name not in ("part", "clean"))


@pytest.mark.parametrize("name", ["append", "delete", "job", "commit"])
def test_a_running_job_is_not_disturbed_by_an_ordinary_clean(name):
    prepare, actor, shows = ACTORS[name]
    ends, _ = explore(prepare, (actor, polite), (shows, lambda url: True), 2)
    assert ends == {(True, True)}


@pytest.mark.parametrize("names", [("delete", "delete"), ("job", "job"), ("append", "delete")])
def test_of_two_writers_one_publishes_and_the_other_spoils_nothing(names):
    _, actors, outcomes = zip(*map(ACTORS.get, names), strict=True)
    ends, _ = explore(edited, actors, outcomes, 1)
    assert {(True, False), (False, True)} <= ends


def test_after_both_are_killed_at_any_point_the_job_runs_again_and_cleaning_finishes(monkeypatch):
    _, everything = explore(edited, (job, ruthless), (has("new"), lambda url: True), 1)

    def go_on(url):
        if "new" not in Dataset(url):
            job(url)
        delete(url, "b")
        polite(url)
        assert stored_keys(url) == {b"c", b"d", b"e", b"new"} and damage(url) == []

    monkeypatch.setattr(notes.Note, "is_alive", lambda self: False)
    with Stage() as stage:
        for frozen in sorted(everything, key=sorted)[:: 1 if EVERY else 4]:
            files = dict(frozen)
            assert stage.run_alone(go_on, files, "after")
            assert not any(name.startswith(".") for name in files)


@pytest.mark.parametrize(
    ("where", "name"),
    [("disk", "append"), ("disk", "delete"), ("disk", "restore"), ("s3", "delete")],
)
def test_on_a_real_store_a_clean_may_come_before_any_write(
    where, name, tmp_path, request, monkeypatch
):
    root = request.getfixturevalue("bucket") if where == "s3" else tmp_path
    prepare, actor, shows = ACTORS[name]

    def interrupted(url, options):
        storage = _open_by_scheme(url, options)
        for method in ("create", "swap", *("names", "size", "delete") * (where == "disk")):
            setattr(storage, method, partial(call, getattr(storage, method), url))
        return storage

    def call(method, url, *arguments):
        if next(calls) == turn:
            ruthless(url)
        return method(*arguments)

    for turn in count():
        prepare(url := f"{root}/{turn}")
        calls, done = count(), False
        with monkeypatch.context() as patch, suppress(ShardsError):
            patch.setattr("shards.storage._open_by_scheme", interrupted)
            actor(url)
            done = True
        assert damage(url) == [] and shows(url) == done and "e" in all_keys(Dataset(url))
        if next(calls) <= turn:
            break
    assert done and turn > 6
