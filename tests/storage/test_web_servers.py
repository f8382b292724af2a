"""Web servers and proxies with ways of their own, on loopback."""

import gzip
import re
import shutil
import ssl
import subprocess
import tarfile
from urllib.parse import urlsplit

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile

from shards import Dataset, ShardsError, Stream, convert
from shards.storage import open_storage, retry
from tests.reader.test_network import answer
from tests.support import servers
from tests.support.common import image_bytes, numbered, require
from tests.support.sources import lay_out


@pytest.fixture
def samples(tmp_path):
    return list(numbered(tmp_path / "d", 40))


def test_a_redirect_is_remembered_until_it_stops_working(tmp_path, web, samples):
    signature = ["first"]
    web.intercept = lambda got: not got.path.endswith(signature[0]) and answer(got, 403)
    with servers.WebServer(tmp_path) as hub:
        hub.intercept = lambda got: answer(
            got, 302, {"Location": f"{web.url}{got.path}?{signature[0]}"}
        )
        dataset = Dataset(f"{hub.url}/d")
        assert list(dataset) == list(dataset) == samples and len(hub.blocks_fetched()) == 1
        signature[0] = "second"
        assert list(dataset) == samples and len(hub.blocks_fetched()) == 2


@pytest.mark.parametrize(
    "headers", [{"Retry-After": "280"}, {"RateLimit": '"api";r=9;t=999, "resolvers";r=0;t=280'}]
)
def test_the_wait_that_a_server_asks_for_is_kept(web, samples, monkeypatch, caplog, headers):
    pauses = []
    monkeypatch.setattr(retry.time, "sleep", pauses.append)
    web.intercept = lambda got: not pauses and answer(got, 429, headers)
    assert len(Dataset(f"{web.url}/d")) == 40 and pauses == [280]
    assert "Waiting 280 s" in caplog.text
    web.intercept = lambda got: answer(got, 429, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"})
    with pytest.raises(ShardsError, match="asks for a pause of"):
        Dataset(f"{web.url}/d")


def wanted(request, size):
    start, last = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["Range"]).groups()
    return int(start), min(int(last or size) + 1, size)


def part_of(request, data, start, stop, headers=()):
    sent = {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}", **dict(headers)}
    return answer(request, 206, sent, data[start:stop])


def test_a_server_may_send_only_the_start_of_a_range(tmp_path, web, samples):
    def briefly(request):
        data = (tmp_path / request.path[1:]).read_bytes()
        start, stop = wanted(request, len(data))
        return part_of(request, data, start, min(stop, start + 100))

    web.intercept = briefly
    assert list(Stream(f"{web.url}/d")) == samples


@pytest.mark.parametrize("ranges", [False, True])
def test_files_may_be_stored_with_a_content_encoding(tmp_path, web, samples, ranges):
    def gzipped(request):
        data = (tmp_path / request.path[1:]).read_bytes()
        data = data if request.path.endswith(".gz") else gzip.compress(data, mtime=0)
        if ranges and "Range" in request.headers:
            return part_of(request, data, *wanted(request, len(data)), {"Content-Encoding": "gzip"})
        return answer(request, 200, {"Content-Encoding": "gzip"}, data)

    web.intercept = gzipped
    assert list(Stream(f"{web.url}/d")) == samples
    (tmp_path / "a.gz").write_bytes(packed := gzip.compress(b"a gzip by itself"))
    storage, manifest = open_storage(web.url), (tmp_path / "d/manifest.json").read_bytes()
    assert storage.read("a.gz") == open_storage(f"{web.url}/a.gz").read("") == packed
    assert storage.size("d/manifest.json") == len(manifest)
    assert storage.read("d/manifest.json", 5, 9) == manifest[5:14]


def test_the_proxy_variables_are_obeyed(tmp_path, web, samples, monkeypatch):
    logins = set()

    def forward(request):
        logins.add(request.headers["Proxy-Authorization"])
        request.path = urlsplit(request.path).path

    with servers.WebServer(tmp_path) as proxy:
        proxy.intercept = forward
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//me:pw@"))
        assert list(Dataset(f"{web.url}/d")) == samples and not web.requests
        assert logins == {"Basic bWU6cHc="}
        proxy.requests.clear()
        monkeypatch.setenv("NO_PROXY", "localhost,127.0.0.1")
        assert list(Dataset(f"{web.url}/d")) == samples and not proxy.requests


def test_a_certificate_is_refused_at_once_unless_the_bundle_has_it(tmp_path, samples, monkeypatch):
    require(shutil.which("openssl"), "openssl is not installed")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=test",
        "-days",
        "1",
        "-addext",
    ]
    files = ["-keyout", key, "-out", certificate]
    subprocess.run(
        [*command, "subjectAltName=IP:127.0.0.1", *files], check=True, capture_output=True
    )
    context, server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), servers.WebServer(tmp_path)
    context.load_cert_chain(certificate, key)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with server:
        url, before = server.url.replace("http", "https"), retry.in_this_thread.retries
        with pytest.raises(ShardsError, match=r"not trusted \(self.signed.*REQUESTS_CA_BUNDLE"):
            Dataset(f"{url}/d")
        with pytest.raises(ShardsError, match=r"not trusted.*AWS_CA_BUNDLE"):
            Dataset("s3://bucket/d", storage_options={"endpoint_url": url})
        assert retry.in_this_thread.retries == before
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
        assert list(Dataset(f"{url}/d")) == samples


def test_a_file_system_that_reads_ahead_fetches_only_the_range():
    fetched = []

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append(end - start)
            return bytes(end - start)

    class ReadingAhead(fsspec.AbstractFileSystem):
        protocol = "ahead"

        def _open(self, path, mode="rb", **options):
            return File(self, path, mode, size=1 << 30, **options)

    fsspec.register_implementation("ahead", ReadingAhead, clobber=True)
    assert len(open_storage("ahead://d").read("shard", 500, 1000)) == 1000 and fetched == [1000]


def test_converting_from_a_server_without_ranges_fetches_a_file_once(tmp_path, web):
    photos = {f"{n % 2}/{n}.png": image_bytes(300, 300, seed=n) for n in range(20)}
    with tarfile.open(tmp_path / "photos.tar", "w") as tar:
        tar.add(lay_out(tmp_path / "photos", photos), "photos")
    web.intercept = lambda request: request.headers.__delitem__("Range")
    convert(f"{web.url}/photos.tar", tmp_path / "d", format="images", workers=2, shard_size="1MiB")
    assert {sample["png"] for sample in Dataset(tmp_path / "d")} == set(photos.values())
    assert [wanted for _, wanted in web.requests if wanted != "bytes=0-0"] == [None]
    assert len(web.requests) <= 3
