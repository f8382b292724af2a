"""Google Cloud Storage and Azure, on their emulators."""

import json
import os
import pickle
import random
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.utils.data import DataLoader

import shards
from shards import Dataset, Editor, Loader, ShardsError, Stream, Writer
from shards.errors import ConflictError, ForbiddenError, NotFoundError
from shards.storage import open_storage
from tests.reader.test_network import answer
from tests.support.clouds import ACCOUNT, query_of
from tests.support.common import all_keys, keys
from tests.support.edits import damage
from tests.support.servers import WebServer


def storage_of(cloud, **options):
    return open_storage(cloud.location, cloud.options | options)


def put(storage, name, data):
    with storage.create(name) as file:
        file.write(data)


def sample(n):
    return {"__key__": f"{n:02d}", "txt": f"text {n}", "cls": n}


def append(cloud, numbers):
    writer = Writer(cloud.location, mode="append", storage_options=cloud.options)
    for n in numbers:
        writer.write(sample(n))
    return writer


def on_publishing(cloud, number, action):
    """Run `action` just before the store sees that request, counted from 1, to publish a file."""
    seen = []

    def hook(method, path):
        if cloud.publishes(method, path):
            seen.append(path)
            if len(seen) == number:
                action()

    cloud.refuse = hook


def lose_one_reply(cloud):
    losses = [True]
    cloud.lose_reply = lambda *request: cloud.publishes(*request) and losses and losses.pop()
    return losses


def test_files_are_read_listed_and_removed(cloud):
    storage, data = storage_of(cloud), random.Random(0).randbytes(3000)
    files = {"a b#?%+é": data, "ab": b"x", "empty": b"", "a/below": b"y"}
    assert list(storage.list()) == []
    for name, content in files.items():
        put(storage_of(cloud), name, content)
    put(open_storage(cloud.location + "2", cloud.options), "beside", b"z")
    assert {entry.name: storage.read(entry.name) for entry in storage.list()} == files
    top = sorted(storage.list(recursive=False))
    assert top == [storage.entry(name) for name in ("a b#?%+é", "ab", "empty")]
    assert [entry.size for entry in top] == [3000, 1, 0]
    for start, size in [(0, 9), (5, None), (2990, 99), (3000, 1), (4000, None), (7, 0)]:
        assert storage.read("a b#?%+é", start, size) == data[start:][:size]
    assert storage.read("empty", 0, 9) == storage.open("empty").read() == b""
    assert abs(storage.modified("ab") - time.time()) < 60
    for _ in range(2):
        storage.delete("ab")
    for missing in ("ab", "a", ""):
        assert storage.read_if_present(missing) is None
        with pytest.raises(NotFoundError):
            storage.size(missing)
    assert pickle.loads(pickle.dumps(storage)).names() == ["a b#?%+é", "empty"]


def test_the_server_picks_the_names_with_a_prefix(cloud):
    storage, asked = storage_of(cloud), []
    for name in ("v-1", "v-2", "v-3/below", "w"):
        put(storage, name, b"")
    cloud.refuse = lambda method, path: asked.append(query_of(path)["prefix"])
    assert storage.names("v-") == ["v-1", "v-2"] and asked == ["d/v-"]
    assert storage.names("v-3/") == []


def test_a_dataset_is_made_appended_to_edited_and_computed_on(cloud, caplog):
    where = {"storage_options": cloud.options}
    append(cloud, range(4)).close()
    append(cloud, range(4, 6)).close()
    with Editor(cloud.location, **where) as edit:
        edit.update("01", {"txt": "changed"})
        edit.delete("02")
    stream = Stream(Dataset(cloud.location, **where), batch_size=2)
    shards.compute(stream, lambda batch: {"loud.txt": [text.upper() for text in batch["txt"]]})
    data = Dataset(cloud.location, **where)
    expected = [b"TEXT 0", b"CHANGED", b"TEXT 3", b"TEXT 4", b"TEXT 5"]
    assert [each["loud.txt"] for each in data] == expected and data.version == 4
    assert len(Dataset(cloud.location, version=1, **where)) == 4
    assert damage(cloud.location, cloud.options) == [] and not caplog.records


def test_forked_workers_write_and_read_after_the_parent_has(cloud):
    where = {"storage_options": cloud.options}
    shards.write(range(8), sample, cloud.location, workers=2, items_per_task=2, **where)
    data = Dataset(cloud.location, **where)
    expected = list(data)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    forked = DataLoader(range(8), None, collate_fn=lambda n: (os.getpid(), data[n]), **options)
    workers, samples = zip(*forked, strict=True)
    assert list(samples) == expected and len(set(workers) - {os.getpid()}) == 2
    assert keys(Loader(Stream(data, batch_size=2).map(dict), 2)) == all_keys(data)
    assert list(data) == expected and len(expected) == 8


def test_of_two_appends_that_publish_at_one_moment_one_is_told(cloud):
    append(cloud, [0]).close()
    writers, barrier = [append(cloud, [1]), append(cloud, [2])], threading.Barrier(2)

    def together(method, path):
        if cloud.publishes(method, path) and "manifest.json" in path:
            barrier.wait(30)

    cloud.refuse = together
    with ThreadPoolExecutor(2) as threads:
        errors = [each.exception() for each in [threads.submit(w.close) for w in writers]]
    winner = errors.index(None)
    assert isinstance(errors[1 - winner], ConflictError)
    assert all_keys(Dataset(cloud.location, storage_options=cloud.options)) == [
        "00",
        f"0{winner + 1}",
    ]
    assert damage(cloud.location, cloud.options) == []


@pytest.fixture(params=[1, 3000], ids=["small", "in parts"])
def ours(request, no_cloud_account, monkeypatch):
    """What to write, which a store takes in one piece or in several."""
    monkeypatch.setattr("shards.storage.azure._PART_BYTES", 1000)
    monkeypatch.setattr("shards.storage.gcs._PIECE_BYTES", 1000)
    return random.Random(1).randbytes(request.param)


@pytest.mark.parametrize("old", [None, b"old"])
def test_a_rival_wins_even_after_the_last_look(cloud, ours, old):
    storage, theirs = storage_of(cloud), bytes(len(ours))
    if old:
        put(storage, "f", old)
    on_publishing(cloud, 1, lambda: storage_of(cloud).swap("f", old, theirs))
    with pytest.raises(ConflictError):
        storage.swap("f", old, ours)
    with pytest.raises(ConflictError):
        put(storage, "f", theirs)
    with pytest.raises(ConflictError):
        storage.swap("f", b"other", ours)
    storage.swap("f", theirs, ours)
    assert storage.read("f") == ours


def test_a_file_that_was_removed_meanwhile_is_not_replaced(cloud):
    storage = storage_of(cloud)
    put(storage, "f", b"old")
    on_publishing(cloud, 1, lambda: storage.delete("f"))
    with pytest.raises(ConflictError):
        storage.swap("f", b"old", b"new")
    assert storage.names() == []


def test_a_lost_reply_is_no_conflict_even_if_a_rival_has_built_on_the_write(cloud, ours):
    storage, losses = storage_of(cloud), lose_one_reply(cloud)
    put(storage, "f", ours)
    assert not losses
    losses = lose_one_reply(cloud)
    on_publishing(cloud, 2, lambda: storage_of(cloud).swap("f", ours * 2, b"later"))
    storage.swap("f", ours, ours * 2)
    assert not losses and storage.read("f") == b"later"


@pytest.mark.parametrize("writes", [1, 2, 3])
def test_a_store_is_trusted_although_a_cleaner_removes_the_probe(cloud, monkeypatch, writes):
    storage, calls = storage_of(cloud), []
    put = storage._put

    def put_and_clean(name, *arguments):
        calls.append(name)
        try:
            put(name, *arguments)
        finally:
            if len(calls) == writes:
                storage.delete(name)

    monkeypatch.setattr(storage, "_put", put_and_clean)
    assert storage.excludes_rivals() and storage.names() == []


def test_a_store_is_tried_before_it_is_trusted(cloud):
    assert storage_of(cloud).excludes_rivals()
    keeps = cloud.imitate

    def guards_only_new_files(request):
        new = "If-None-Match" in request.headers or "ifGenerationMatch=0" in request.path
        return (keeps if new else cloud.ignore_conditions)(request)

    for imitation in (guards_only_new_files, cloud.ignore_conditions):
        cloud.imitate = imitation
        storage = storage_of(cloud)
        assert not storage.excludes_rivals() and storage.names() == []
    put(storage, "f", b"first")
    with pytest.raises(ConflictError):
        put(storage, "f", b"second")


def test_faults_are_waited_out_and_refusals_are_explained(cloud):
    storage = storage_of(cloud, retries=2, timeout=0.3)
    put(storage_of(cloud), "f", b"data")
    faults = [lambda: True, lambda: time.sleep(0.5)]
    cloud.refuse = lambda *request: faults and faults.pop()()
    assert storage.read("f") == b"data" and not faults
    for refusal, kind in [((403, "Denied"), ForbiddenError), ((412, "Policy"), ShardsError)]:
        cloud.imitate = lambda request, refusal=refusal: (*refusal, "Not for you")
        with pytest.raises(kind, match=rf"/d/g: .*HTTP {refusal[0]} {refusal[1]} .*Not for you"):
            put(storage_of(cloud), "g", b"")


def test_a_body_that_is_cut_is_asked_for_again(cloud):
    storage, keeps = storage_of(cloud), cloud.imitate
    put(storage, "f", b"data")

    def cut(request):
        cloud.imitate = keeps
        request.wfile.write(b"HTTP/1.1 206 Partial\r\nContent-Range: bytes 1-2/4\r\n")
        request.wfile.write(b"Content-Length: 2\r\n\r\na")
        raise ConnectionResetError

    cloud.imitate = cut
    assert storage.read("f", 1, 2) == b"at" and cloud.imitate == keeps


def test_all_pages_of_a_gcs_listing_are_read(gcs):
    def page(request):
        number = int(query_of(request.path).get("pageToken", 0))
        found = {"items": [{"name": f"d/{number}", "size": "1", "generation": "7"}]}
        more = {"nextPageToken": str(number + 1)} if number < 2 else {}
        return answer(request, 200, body=json.dumps(found | more).encode())

    with WebServer(gcs.target.folder) as server:
        server.intercept = page
        assert storage_of(gcs, endpoint_url=server.url).names() == ["0", "1", "2"]


def test_a_bucket_must_exist(cloud):
    options = cloud.options
    if hasattr(cloud, "with_key"):
        options = {"connection_string": cloud.with_key}
    with pytest.raises(NotFoundError, match="bucket must exist"):
        Writer(cloud.location.replace("test-", "none-"), storage_options=options)


def test_the_options_of_gcsfs_are_obeyed(gcs):
    seen = []
    gcs.imitate = lambda got: seen.append(
        (got.headers["Authorization"], got.headers["X-Own"], query_of(got.path)["userProject"])
    )
    from google.oauth2.credentials import Credentials

    options = gcs.options | {"token": Credentials("dummy-token"), "requester_pays": "payer"}
    options |= {"session_kwargs": {"headers": {"X-Own": "1"}}, "timeout": None, "cache_timeout": 99}
    storage = open_storage(gcs.location.replace("gs:", "gcs:"), options | {"consistency": "md5"})
    put(storage, "f", b"data")
    assert storage.read("f") == b"data" and storage.names() == ["f"]
    assert set(seen) == {("Bearer dummy-token", "1", "payer")}


@pytest.mark.parametrize(
    "form",
    [
        "abfs://{container}/d",
        "abfss://{container}@{account}.dfs.core.windows.net/d",
        "az://{account}.dfs.core.windows.net/{container}/d",
    ],
)
def test_each_form_of_an_azure_url_names_the_same_files(azure, form, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure.with_key)
    url = form.format(container=azure.bucket, account=ACCOUNT)
    storage = open_storage(url, {"anon": True, "blocksize": 1 << 20, "timeout": 9})
    put(storage, "f", b"data")
    assert storage.url() == url and storage_of(azure).read("f") == b"data"


def test_azures_folders_are_no_files_and_its_pages_are_all_read(azure):
    storage, pages = storage_of(azure), []
    azure.client.upload_blob("d/sub", b"", metadata={"hdi_isfolder": "true"})
    for name in ("a", "b", "sub/c", "z"):
        put(storage, name, b"")
    assert storage.read_if_present("sub") is None
    with pytest.raises(NotFoundError):
        storage.size("sub")

    def short_pages(request):
        request.path += "&maxresults=2"
        pages.append(request.path)

    azure.imitate = short_pages
    assert sorted(entry.name for entry in storage.list()) == ["a", "b", "sub/c", "z"]
    assert len(pages) == 3 and storage.names() == ["a", "b", "z"]


def test_no_error_shows_a_secret(gcs, azure):
    forged = azure.options["connection_string"].replace("sig=", "sig=SECRET")
    shown = []
    for url, options in [
        (azure.location, azure.options | {"connection_string": forged}),
        (azure.location, azure.options | {"connection_string": "AccountKey=SECRET;nonsense"}),
        (f"{azure.location}?sig=SECRET", azure.options),
        (gcs.location, gcs.options | {"token": {"refresh_token": "SECRET"}}),
        ("gs://me:SECRET@bucket/d", gcs.options),
    ]:
        with pytest.raises(ShardsError) as caught:
            Dataset(url, storage_options=options)
        shown += traceback.format_exception(caught.value)
    assert "SECRET" not in "".join(shown) and "HTTP 403" in "".join(shown)


@pytest.mark.parametrize(
    "scheme, package, extra", [("gs", "gcsfs.core", "gcs"), ("az", "adlfs", "azure")]
)
def test_a_missing_extra_is_named(monkeypatch, scheme, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"shards.storage.{extra}", raising=False)
    with pytest.raises(ShardsError, match=rf"shardstream\[{extra}\]"):
        open_storage(f"{scheme}://bucket/d")
