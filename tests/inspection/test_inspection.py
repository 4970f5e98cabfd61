"""The dry run, `show`, the figures of `stats`, and the report."""

import gzip
import json
import os
import shutil
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from helpers import documents, jsonl, mostly_heavy, random_texts, run, tar, write_jsonl

from tokenmill.cli import cli
from tokenmill.workers.inputs import chunks, file_reading
from tokenmill.writers import LazyWriter

HOSTILE = "</pre></text><script>document.title='run'</script><img src=x onerror=alert(1)> $a_b^{$ \x1b[2J\r\x9b\u202e"


def command(*arguments):
    outcome = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert outcome.exit_code == 0, outcome.output
    return outcome.stdout


@pytest.mark.heavy
@pytest.mark.parametrize("form", mostly_heavy(["one file", "parquet", "gzip files", "small files", "tar files"]))
def test_a_dry_run_samples_the_whole_input(build, tmp_path, small_pieces, monkeypatch, form):
    """The second half is unlike the first: Chinese, of which every other row is empty."""
    monkeypatch.setattr(file_reading, "HEAD_BYTES", 1000)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 200)
    rows = documents(
        [*(f"{n} the mill wheel turns " * 3 for n in range(4000)), *(f"{n}磨坊" * 9 * (n % 2) for n in range(6000))]
    )
    (folder := tmp_path / "in").mkdir()
    if form == "one file":
        write_jsonl(folder / "rows", rows)
    elif form == "parquet":
        pq.write_table(
            pa.Table.from_pylist(rows), folder / "rows", row_group_size=500, compression="none", use_dictionary=False
        )
    elif form == "tar files":
        for start in range(0, len(rows), 500):
            members = {f"{n}.json": jsonl(rows[n : n + 5]) for n in range(start, start + 500, 5)}
            (folder / f"{start:05}").write_bytes(tar(members))
    else:
        step, encode = (500, lambda data: gzip.compress(data, 0)) if form == "gzip files" else (10, bytes)
        for start in range(0, len(rows), step):
            (folder / f"{start:05}").write_bytes(encode(jsonl(rows[start : start + step])))
    estimate = build(folder, dry_run=True)
    assert os.listdir(tmp_path) == ["in"] and estimate["covers"] == "estimate"
    store = build(folder)
    assert estimate["tokens"] == pytest.approx(store.statistics["tokens"], rel=0.05)
    assert estimate["rows"]["dropped"]["empty"] == pytest.approx(3000, rel=0.1)
    assert estimate["disk_bytes"] == pytest.approx(
        sum(f.stat().st_size for f in store.path.iterdir() if f.is_file()), rel=0.1
    )


def test_a_dry_run_of_a_small_input_is_exact_and_tells_of_bad_rows(tmp_path, gpt2, encode):
    (tmp_path / "rows.jsonl").write_bytes(jsonl(documents(["Hello\x1b[2J", "", "mill"])) + b"{broken\n")
    process = run("build", "rows.jsonl", "-t", "gpt2", "-o", "out", "--dry-run", cwd=tmp_path)
    tokens = len(encode("Hello\x1b[2J") + encode("mill"))
    for part in ("⟦Hello\\x1b[2J⟧", "25.00% dropped: empty", "25.00% bad: invalid_json", f"Tokens:  {tokens},"):
        assert part in process.stdout
    assert "would stop at its first bad row" in process.stderr and os.listdir(tmp_path) == ["rows.jsonl"]


def test_show(build):
    rows = [{"prompt": "Q<|endoftext|>\n", "text": f"A ⟧{HOSTILE}"}, {"prompt": "", "text": "a " * 999}]
    path = build(rows, corpus="test", special_tokens="parse").path
    plain = command("show", path, 0)
    assert "rows.jsonl, row 1: " in plain and "│ Q⟨<|endoftext|>⟩\n│ ⟦A \\u27e7</pre>" in plain
    assert plain.endswith("\\x1b[2J\\r\\x9b\\u202e⟧\n") and plain.replace("\n", "").isprintable()
    coloured = command("show", path, 0, "--color")
    assert "\x1b[32m" in coloured and "\x1b[2J" not in coloured
    assert "450 more" in command("show", path, -1) and "a " * 999 in command("show", path, 1, "--full")
    assert "⟨<|endoftext|>⟩" not in command("show", build(rows, corpus="test").path)

    (sample,) = json.loads(output := command("show", path, 0, "--json"))
    assert output.isascii() and sample["text"] == rows[0]["prompt"] + rows[0]["text"]
    assert [(span["trained"], span["special"]) for span in sample["spans"]] == [(0, 0), (0, 1), (0, 0), (1, 0)]
    assert "from 0 to 1" in run("show", path, 2, status=2).stderr


@pytest.mark.heavy
def test_show_by_source_across_shards(build, tmp_path):
    for part in range(3):
        write_jsonl(tmp_path / f"in/{part}", [{"text": f"{part}", "from": "ab"[(n + part) % 2]} for n in range(6)])
    for shard in range(3):
        build(tmp_path / "in", output=tmp_path / "out", shard=(shard, 3), source_key="from")

    def indices(*flags):
        return [sample["index"] for sample in json.loads(command("show", tmp_path / "out", "--json", *flags))]

    of_b = [1, 3, 5, 6, 8, 10, 13, 15, 17]
    assert (indices(), indices("--source", "b"), indices("--source", "b", -1, 3)) == ([0, 1, 2], of_b[:3], [17, 6])
    assert indices("--source", "b", "--random", 99) == of_b and len(indices("--random")) == 3
    assert indices("--random", 5) == indices("--random", 5) != indices("--random", 5, "--seed", 1)


def test_show_other_kinds_of_store(build, tmp_path, sentencepiece_model):
    rows = [{"prompt": "the mill", "text": "wheel"}]
    assert "the mill⟦ wheel⟧" in command("show", build(rows, corpus="test", tokenizer=sentencepiece_model).path)
    assert "the mill⟦wheel⟧" in command("show", build(rows, corpus="test", tokenize=False).path)
    for name, ids in [("prompt", [15496]), ("text", [995])]:
        with LazyWriter(tmp_path / "glm", name, is_array=True) as writer:
            writer.write(ids)
    assert "15496 ⟦995 ⟧" in command("show", tmp_path / "glm.lazy")
    assert "Hello⟦ world⟧" in command("show", tmp_path / "glm.lazy", "-t", "gpt2")


def test_stats_needs_no_tokens(build, auto_tokenizer):
    name, texts = "google-bert/bert-base-uncased", {"a": random_texts(101), "b": ["mill"]}
    store = build(
        [{"text": text, "from": key} for key in texts for text in texts[key]], tokenizer=name, source_key="from"
    )
    (store.path / "text").write_bytes(bytes((store.path / "text").stat().st_size))
    sources = json.loads(command("stats", store.path, "--json"))["sources"]
    for key, own in texts.items():
        ids = auto_tokenizer(name)(own, add_special_tokens=False).input_ids
        lengths = list(map(len, ids))
        expected = {
            "mean_length": np.mean(lengths),
            "median_length": np.median(lengths),
            "p99_length": np.percentile(lengths, 99),
            "max_length": max(lengths),
            "bytes_per_token": len("".join(own).encode()) / sum(lengths),
            "trained_share": 1,
            "unknown_rate": sum(each.count(auto_tokenizer(name).unk_token_id) for each in ids) / sum(lengths),
        }
        assert {figure: sources[key][figure] for figure in expected} == pytest.approx(expected)
    assert f"{sources['a']['unknown_rate']:.3%}" in command("stats", store.path) and sources["a"]["unknown_rate"] > 0


@pytest.fixture
def page(build, tmp_path):
    rows = [{"text": HOSTILE, "from": HOSTILE}, {"text": " a" * 3000, "from": "磨坊"}, {"text": "", "from": "x"}]
    first = build(rows, source_key="from", output=tmp_path / "<b>.lazy")
    second = build([{"prompt": "Asked", "text": "answered"}], corpus="test", tokenize=False)
    assert CliRunner().invoke(cli, ["report", str(first.path), "-o", str(tmp_path / "rows.jsonl")]).exit_code == 2
    command("report", first.path, second.path, "-o", tmp_path / "new/report.html")
    return tmp_path / "new/report.html"


@pytest.mark.heavy
def test_a_report_is_self_contained_and_its_data_stays_text(page):
    tags, links, texts = [], [], []

    class Parser(HTMLParser):
        handle_data = staticmethod(texts.append)

        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            links.extend(value for name, value in attributes if name.endswith(("src", "href")))

    Parser().feed(page.read_text())
    assert (
        not {"script", "img"} & set(tags)
        and tags.count("svg") == 6
        and all(link.startswith(("#", "data:")) for link in links)
    )
    assert {"<b>.lazy", "磨坊", "empty", "1 · 33.3%", "Asked", "answered"} <= set(texts)
    assert any(text.startswith(HOSTILE[:40]) for text in texts) and "\x1b" not in page.read_text()
    assert texts[texts.index("fit whole in") :].count("50.0%") == 1  # of the samples, in 2k and no other


@pytest.mark.heavy
@pytest.mark.parametrize("width", [1280, 360])
def test_a_report_in_a_browser(page, width):
    if not shutil.which("chromedriver"):
        pytest.skip("scripts/test --all installs Chromium, if it runs as root")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in ("--headless=new", "--no-sandbox", "--disable-dev-shm-usage"):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 500}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        browser.get(page.as_uri())
        assert browser.title.startswith("<b>.lazy") and not browser.get_log("browser")
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
        first, second = (article.rect for article in browser.find_elements("tag name", "article"))
        assert (first["y"] == second["y"]) == (width > 500)
        assert all(chart.rect["width"] > 250 for chart in browser.find_elements("tag name", "svg"))
        trained, untrained = (browser.find_element("css selector", f"pre .{kind}") for kind in ("trained", "untrained"))
        assert trained.value_of_css_property("background-color") != untrained.value_of_css_property("background-color")
