"""Inputs that are URLs, on a web server and an S3 server of the tests' own."""

import gzip
import http.server
import json
import os
import random
import re
import shutil
import threading
import time
import urllib.request
import zipfile

import fsspec
import pyarrow as pa
import pytest
from helpers import documents, jsonl, run, tokens
from input_formats import parquet

import tokenmill
from tokenmill.core.urls import without_secrets
from tokenmill.workers.inputs import remote
from tokenmill.workers.inputs.file_state import FileState

TEXTS = [random.Random(number).randbytes(500).hex() for number in range(1500)]
ROWS = documents(TEXTS)
SECRET = "s3cr3t"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers, time.monotonic()))
        server.on_request(self)
        body = server.files.get("/" + self.path.partition("?")[0].rpartition("/")[2])
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if server.has_ranges else None
        if server.refusals:
            status, headers, body = *server.refusals.pop(0), b""
        elif body is None:
            status, headers, body = 404, {}, b""
        elif span:
            start, stop = int(span[1]), min(int(span[2]) + 1, len(body))
            status, headers, body = 206, {"Content-Range": f"bytes {start}-{stop - 1}/{len(body)}"}, body[start:stop]
        else:
            status, headers = 200, {}
        self.send_response(status)
        if server.streams:  # with no length, and each time only so many bytes
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            size, is_ended = server.streams.pop(0) if len(server.streams) > 1 else server.streams[0]
            self.wfile.write(b"%x\r\n%s\r\n%s" % (len(body[:size]), body[:size], b"0\r\n\r\n" * is_ended))
            server.may_hang_up.wait(60)  # or the client may drop those bytes unread
            return
        for name, value in {**headers, **server.headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if server.drops and len(body) > server.drop_after:
            server.drops, body = server.drops - 1, body[: server.drop_after]
        for start in range(0, len(body), 100_000):
            time.sleep(server.pause_s)
            server.sent_bytes += self.wfile.write(body[start : start + 100_000])

    def log_message(self, *details):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_DELAYS_S", (0.01,) * 5)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {"/a.jsonl": jsonl(ROWS), "/a.gz": gzip.compress(jsonl(ROWS), 1), "/a.parquet": parquet(ROWS)}
        server.has_ranges, server.drops, server.drop_after, server.pause_s, server.sent_bytes = True, 0, 300_000, 0, 0
        server.requests, server.refusals, server.headers, server.streams = [], [], {}, []
        server.on_request = server.handle_error = lambda *details: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("name", ["a.jsonl", "a.gz?token=1", "a.parquet"])
def test_dropped_connections_lose_nothing(name, has_ranges, server, build):
    server.has_ranges, server.drops = has_ranges, 3
    assert tokens(build(f"{server.url}/{name}", tokenize=False)) == TEXTS


def test_any_number_of_drops_is_outlasted_while_bytes_come(server, build):
    server.drops, server.drop_after = 1000, 100_000
    assert tokens(build(f"{server.url}/a.jsonl", tokenize=False)) == TEXTS
    assert server.drops < 990


def test_a_lasting_failure_is_not_a_bad_file(server, build, tmp_path):
    server.has_ranges, server.drops = False, 1000
    with pytest.raises(tokenmill.TokenmillError, match=r"Cannot read http.*a\.jsonl"):
        build(f"{server.url}/a.jsonl", tokenize=False, skip_bad_files=True, output=tmp_path / "out")
    server.drops = 0
    assert tokens(build(f"{server.url}/a.jsonl", tokenize=False, output=tmp_path / "out")) == TEXTS


def test_a_second_try_that_ends_sooner_than_the_first_is_not_the_end(server):
    server.has_ranges, server.streams = False, [(5000, False), (4500, True), (None, True)]
    server.may_hang_up = threading.Event()
    with remote.RemoteFile(f"{server.url}/a.jsonl", FileState(None)) as file:
        first = file.read(5000)
        server.may_hang_up.set()
        assert first + file.read() == jsonl(ROWS)


def test_a_missing_file(server, build):
    with pytest.raises(tokenmill.TokenmillError, match="404"):
        build(f"{server.url}/missing")


@pytest.mark.heavy
def test_a_busy_server_is_waited_for_as_long_as_it_asks(server, build):
    server.refusals = [(503, {}), (429, {"Retry-After": "1"})]
    assert tokens(build(f"{server.url}/a.jsonl", tokenize=False)) == TEXTS
    assert server.requests[2][2] - server.requests[1][2] >= 1


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(remote, "MAX_IDLE_S", 1)


@pytest.mark.heavy
def test_the_limit_is_on_idle_time(server, build, impatient):
    server.has_ranges, server.pause_s = False, 0.2  # three seconds for the whole
    assert tokens(build(f"{server.url}/a.jsonl", tokenize=False)) == TEXTS
    server.pause_s = 2
    with pytest.raises(tokenmill.TokenmillError, match="stopped answering"):
        build(f"{server.url}/a.jsonl", tokenize=False)


def test_a_url_is_sent_as_typed_and_through_the_proxy(server, build, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    for name in ("no_proxy", "NO_PROXY", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    url = f"{server.url}/x%2Fy/a.jsonl?sig=a%2Fb%2B%3D&c=%7E"
    assert tokens(build(url, tokenize=False)) == TEXTS
    assert {path for path, _, _ in server.requests} == {url}  # only a proxy is sent the whole URL


@pytest.mark.parametrize("has_etag", [True, False])
def test_a_file_that_is_rewritten_at_the_same_size(has_etag, server, build):
    def rewrite(request):
        if int(re.search(r"\d+", request.headers["Range"])[0]) > 0:
            server.files["/a.jsonl"], server.headers = jsonl(ROWS[::-1]), {"ETag": '"2"'} if has_etag else {}

    server.on_request, server.headers = rewrite, {"ETag": '"1"'} if has_etag else {}
    with pytest.raises(tokenmill.TokenmillError, match="changed while it was read"):
        build(f"{server.url}/a.jsonl", tokenize=False, skip_bad_files=True)


def test_only_the_needed_columns_are_fetched(server, build):
    draw, texts = random.Random(0), TEXTS * 2
    columns = {"text": texts, "vector": [draw.randbytes(5000) for _ in texts], "set": ["a", "b"] * len(TEXTS)}
    options = {"row_group_size": 500, "compression": "none"}
    server.files["/wide.parquet"] = parquet(pa.table(columns), **options)
    store = build(f"{server.url}/wide.parquet", tokenize=False, source_key="set")
    assert tokens(store) == texts and store.origin(1).source == "b"
    assert server.sent_bytes < 1.2 * len(parquet(pa.table(columns).drop_columns("vector"), **options))


@pytest.mark.heavy
def test_no_secret_is_shown_or_stored_and_a_fresh_signature_resumes(server, tmp_path):
    server.files["/a.jsonl"] = jsonl(ROWS) + b"{torn\n"
    url, out = server.url.replace("//", f"//me:{SECRET}@") + f"/a.jsonl?X-Amz-Signature={SECRET}", tmp_path / "out"
    said = [run("build", url, "-o", out, "--no-tokenize", status=1)]
    saved = [path.read_bytes() for path in out.rglob("*") if path.is_file()]
    said.append(run("build", url + "2", "-o", out, "--no-tokenize", "--max-bad-rows", 1))
    assert "Resuming" in said[-1].stderr and tokens(tokenmill.load(out)) == TEXTS
    assert server.requests[-1][0].endswith(SECRET + "2") and server.requests[-1][1]["Authorization"]
    said.append(run("build", url.replace("a.jsonl", "missing"), "--dry-run", "--no-tokenize", status=1))
    saved += [path.read_bytes() for path in out.rglob("*") if path.is_file()]
    assert SECRET not in "".join(each.stdout + each.stderr for each in said) and SECRET.encode() not in b"".join(saved)
    assert tokenmill.load(out).manifest["inputs"][0]["path"] == f"{server.url}/a.jsonl"


def test_a_secret_in_an_earlier_releases_store_is_not_shown(build, tmp_path):
    path = build(ROWS[:3]).path
    manifest = json.loads((path / "manifest.json").read_text())
    manifest["inputs"][0]["path"] = url = f"https://example.org/a.jsonl?sig={SECRET}"
    manifest["run"]["command"] = ["tokenmill", "build", url]
    (path / "manifest.json").write_text(json.dumps(manifest))
    said = run("stats", path, "--json").stdout + run("show", path).stdout + json.dumps(tokenmill.load(path).manifest)
    assert "example.org/a.jsonl" in said and SECRET not in said


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://a.org/b?X-Goog-Signature=1&alt=media", "https://a.org/b?alt=media"),
        ("https://hf_token@a.org/b", "https://a.org/b"),
        ('http://me:a b@a.org/my file;jsessionid=1?name=a; b="c"&Signature=1', "http://a.org/my file"),
        ("cannot open 'https://a.org/b?token', so", "cannot open 'https://a.org/b', so"),
        ("s3://bucket/page?id=1.jsonl", "s3://bucket/page?id=1.jsonl"),
        ("ftp://me:p@ss@a.org/b", "ftp://a.org/b"),
        ("simplecache::s3://key:secret@bucket/b", "simplecache::s3://bucket/b"),
        ("abfs://container@account/b", "abfs://container@account/b"),
        ("s3://bucket/part-?.jsonl", "s3://bucket/part-?.jsonl"),
        ("data/what?a=b.txt", "data/what?a=b.txt"),
    ],
)
def test_without_secrets(text, shown):
    assert without_secrets(text) == shown


def test_a_folder_keeps_its_host_and_its_chain(build, tmp_path):
    class Hosted(fsspec.get_filesystem_class("memory")):
        """Like HDFS and SFTP, it has its host in the URL and not in its paths."""

        protocol = "hosted"

        def __init__(self, host=None):
            assert host == "name-node"
            super().__init__()

        _get_kwargs_from_urls = staticmethod(lambda url: {"host": fsspec.utils.infer_storage_options(url).get("host")})
        _strip_protocol = classmethod(lambda cls, url: fsspec.utils.infer_storage_options(url)["path"].rstrip("/"))

    fsspec.register_implementation("hosted", Hosted, clobber=True)
    files = {"/data/b.jsonl": jsonl(ROWS[1:2]), "/data/a/a.jsonl": jsonl(ROWS[:1]), "/data/README.md": b"?"}
    fsspec.filesystem("memory").pipe(files)
    assert tokens(build("hosted://name-node/data", tokenize=False)) == TEXTS[:2]
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("in/a.jsonl", jsonl(ROWS[:3]))
    assert tokens(build(f"zip://in/*.jsonl::file://{tmp_path}/a.zip", tokenize=False)) == TEXTS[:3]


class TestS3:
    FILES = {"a1.jsonl": jsonl(ROWS[:1]), "a[1].jsonl": jsonl(ROWS[1:2]), "d/part-0.parquet": parquet(ROWS[2:])}

    @pytest.fixture
    def endpoint(self):
        from moto.server import ThreadedMotoServer

        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        endpoint = "http://{}:{}".format(*server.get_host_and_port())
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"{endpoint}/moto-api/reset", b"").close()  # its buckets outlive a server
        files = {"": b"", "d": b"", **self.FILES, "d/_temporary/0/part-0.parquet": parquet(ROWS[:1])}
        for name, data in files.items():
            url, headers = f"{endpoint}/bucket/{urllib.parse.quote(name)}", {"Content-Type": "application/octet-stream"}
            opener.open(urllib.request.Request(url.rstrip("/"), data, headers, method="PUT")).close()
        yield endpoint
        server.stop()

    @pytest.fixture
    def read(self, endpoint, tmp_path):
        keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
        environment = {**os.environ, **keys, "AWS_ENDPOINT_URL": endpoint, "no_proxy": "127.0.0.1"}

        def read(*urls, status=0):
            shutil.rmtree(tmp_path / "out", ignore_errors=True)
            process = run("build", *urls, "-o", tmp_path / "out", "--no-tokenize", env=environment, status=status)
            return process.stderr if status else tokens(tokenmill.load(tmp_path / "out"))

        return read

    def test_the_file_that_was_named_is_read(self, read):
        urls = ["s3://bucket/a[1].jsonl", "simplecache::s3://bucket/a1.jsonl", "s3://bucket/d"]
        assert read(*urls) == [TEXTS[1], TEXTS[0], *TEXTS[2:]]

    @pytest.mark.heavy
    def test_folders_globs_and_missing_files(self, read):
        assert read("s3://bucket") == read("simplecache::s3://bucket/") == read("s3://bucket/**") == TEXTS
        assert read("s3://bucket/*") == TEXTS
        assert read("s3://bucket/*.jsonl") == TEXTS[:2]
        assert "no such file" in read("s3://bucket/b.jsonl", status=1)
