"""hf:// inputs, against a Hub on loopback that has pages, a rate limit, and storage behind a redirect."""

import hashlib
import http.server
import json
import random
import re
import threading
import time
from collections import Counter
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest
from helpers import documents, jsonl, tokens
from input_formats import parquet

import tokenmill

PAGE, NAME = 300, "hf://datasets/mill/web"


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        kind, path = re.fullmatch(r"/(?:api/)?(?:datasets/mill/web/)?(\w+)/main/?(.*)", unquote(url.path)).groups()
        server.calls[kind] += 1
        if (self.headers.get("Authorization") == "Bearer hf_secret") != (kind != "storage"):
            return self.answer(401)
        if server.calls[kind] in server.limited.get(kind, ()):
            server.reset_at = time.monotonic() + 1
        if kind != "storage" and time.monotonic() < server.reset_at:
            server.calls["refused"] += 1
            return self.answer(429, RateLimit=f'"{kind}";r=0;t=1')
        if kind == "tree":
            return self.tree(path, parse_qs(url.query))
        if kind == "resolve":
            return self.answer(302, Location=f"http://localhost:{server.server_port}/storage/main/{quote(path)}")
        if server.calls[kind] in server.expired:
            return self.answer(403)
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        body = server.files[path][start : last + 1]
        server.sent_bytes += len(body)
        self.answer(206, body, **{"Content-Range": f"bytes {start}-{last}/{len(server.files[path])}"})

    def tree(self, folder, query):
        prefix, start = folder and f"{folder}/", int(query.get("cursor", [0])[0])
        names = [name for name in self.server.files if name.startswith(prefix)]
        if not names:
            return self.answer(404)
        names = [name for name in names if query["recursive"] == ["True"] or "/" not in name[len(prefix) :]]
        files = ((name, self.server.files[name]) for name in names[start : start + PAGE])
        page = [{"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()} for n, d in files]
        following = f"{self.server.url}{self.path.partition('&cursor')[0]}&cursor={start + PAGE}"
        link = {"Link": f'<{following}>; rel="next"'} if start + PAGE < len(names) else {}
        self.answer(200, json.dumps(page).encode(), **link)

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *details):
        pass


@pytest.fixture
def hub(gpt2, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.calls, server.limited, server.expired = (
            f"http://127.0.0.1:{server.server_port}",
            Counter(),
            {},
            (),
        )
        server.reset_at = server.sent_bytes = 0
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.heavy
def test_a_thousand_files_cost_a_few_listings_and_a_limit_only_time(hub, build, tmp_path):
    texts = [f"page {n}" for n in range(1000)]
    hub.files = {f"data/{n:04}.parquet": parquet(documents([text])) for n, text in enumerate(texts)}
    hub.limited = {"tree": [3], "resolve": [500]}
    store = build(f"{NAME}/data", tokenize=False)
    assert tokens(store) == texts and hub.calls["refused"] == 2
    assert (hub.calls["tree"], hub.calls["resolve"]) == (1 + 4 + 1, 1000 + 1)
    assert "hf_secret" not in (store.path / "manifest.json").read_text()


def test_folders_globs_and_named_files(hub, build, tmp_path):
    names = ["a/1 #.jsonl", "a/2.jsonl", "a/b/3.jsonl", "c/4.jsonl"]
    hub.files = {name: jsonl(documents([name])) for name in [*names, "README.md"]}
    for path, count in [("", 4), ("@main/a/", 3), ("/a/*.jsonl", 2), ("/[ab]", 3), ("/**/*.jsonl", 4)]:
        assert tokens(build(NAME + path, tokenize=False)) == names[:count]
    hub.calls.clear()
    named, settings = [f"{NAME}/{name}" for name in names[:2]], {"output": tmp_path / "named", "tokenize": False}
    assert tokens(tokenmill.build(named, **settings)) == names[:2] and hub.calls["tree"] == 1
    assert tokenmill.verify(tmp_path / "named", deep=True)
    hub.files[names[1]] = hub.files[names[1]].replace(b"2", b"9")
    with pytest.raises(tokenmill.TokenmillError, match=r"2\.jsonl has changed"):
        tokenmill.build(named, **settings)
    with pytest.raises(tokenmill.TokenmillError, match="404"):
        build(f"{NAME}/missing")


def test_the_reads_of_a_table_are_joined(hub, build):
    draw = random.Random(0)
    rows = [{"text": draw.randbytes(400).hex(), "id": n, "html": "", "score": n % 5} for n in range(4000)]
    hub.files, hub.expired = {"a.parquet": parquet(rows, row_group_size=50)}, [2]
    store = build(f"{NAME}/a.parquet", tokenize=False, id_key="id", where="score > 0")
    assert tokens(store) == [row["text"] for row in rows if row["score"]]
    assert hub.calls["storage"] <= 6 and hub.calls["resolve"] == 2
    assert hub.sent_bytes < 1.1 * len(hub.files["a.parquet"])
