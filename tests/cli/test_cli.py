import json
import os
import pty
import re
import shlex
import subprocess
import sys
from contextlib import suppress

import pytest
from click.testing import CliRunner
from helpers import COMMAND, ROOT, assert_looks_unfinished, documents, random_texts, run, write_jsonl

from tokenmill.cli import cli
from tokenmill.core import console as progress

EXAMPLE = ROOT / "examples/corpus.jsonl"


def test_build_and_stats(tmp_path, gpt2, encode):
    rows = [{"text": text, "meta": {"pile_set_name": name}} for text, name in [("a b c", "Books3"), ("d", "Github")]]
    write_jsonl(tmp_path / "pile.jsonl", [*rows, {"text": "e", "meta": {"pile_set_name": "\x1b[2Jweb"}}])
    built = run("build", "pile.jsonl", "-o", "out", "-t", "gpt2", "--corpus", "pile", cwd=tmp_path)
    assert built.stdout == "" and "runs on the kernel" in built.stderr.splitlines()[0]
    assert re.search(r"Books3 +1 +3 +75.0%", built.stderr) and re.search(r"Github .* filtered_source 1", built.stderr)
    assert "\x1b" not in built.stderr and "\r" not in built.stderr
    assert run("stats", tmp_path / "out").stdout.partition("\nLengths")[0] in built.stderr

    statistics = json.loads(run("stats", tmp_path / "out", "--json").stdout)
    assert statistics["rows"] == {"read": 3, "kept": 2, "dropped": {"filtered_source": 1}, "bad": {}}
    assert (statistics["samples"], statistics["tokens"]) == (2, 4)
    assert statistics["sources"]["Books3"].items() >= {"samples": 1, "tokens": 3, "text_bytes": 5}.items()


def test_corpora_lists_every_name():
    table = (ROOT / "docs/corpora.md").read_text().partition("\n## ")[0]
    first_cells = "".join(re.findall(r"^\|[^|]*", table, re.MULTILINE))
    documented = re.findall(r"(?<!\()`([\w-]+)`(?!\))", first_cells)
    assert sorted(line.split()[0] for line in run("corpora").stdout.splitlines()) == sorted(documented)


@pytest.mark.parametrize("name", cli.commands)
def test_every_help_has_an_example_that_parses(name):
    text = CliRunner().invoke(cli, [name, "--help"]).output.replace("\\\n", "")
    examples = re.findall(rf"^ +tokenmill {name}\b(.*)", text, re.MULTILINE)
    assert examples
    for example in examples:
        cli.commands[name].make_context(name, shlex.split(example))


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "tokenmill", "build", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--corpus" in process.stdout and not re.search("numpy|tokenizers|transformers", process.stderr)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("", 2, "-t"),
        ("--no-tokenize --corpus nothing", 2, "one of: text"),
        ("--no-tokenize --corpus missing.py:A", 2, "does not exist"),
        ("--no-tokenize --corpus missing:A", 2, "no module"),
        ("--no-tokenize --corpus json:loads", 2, "not a subclass"),
        ("--no-tokenize --corpus wikipedia-key", 2, "masks"),
        ("--no-tokenize --corpus pile --text-key body", 2, "--corpus text"),
        ("--no-tokenize --sample ArXiv", 2, "SOURCE=RATE"),
        ("--no-tokenize --sample ArXiv=30", 2, "from 0 to 1"),
        ("--no-tokenize --min-tokens 5", 2, "--no-tokenize"),
        ("--no-tokenize --lang en --lang-model missing.bin", 1, "lid.176.bin"),
        ("--no-tokenize --files-from missing.txt", 1, "missing.txt"),
        ("--no-tokenize --text-key body", 1, "row 1 is bad"),
        ("-t ./missing", 1, "does not exist"),
    ],
)
def test_errors(flags, status, message, tmp_path):
    process = run("build", EXAMPLE, "-o", "out", *flags.split(), status=status, cwd=tmp_path)
    assert message in process.stderr and "Traceback" not in process.stderr
    assert_looks_unfinished(tmp_path / "out")
    run("stats", "out", status=1, cwd=tmp_path)


def test_a_terminal_gets_a_bar(tmp_path, gpt2):
    write_jsonl(tmp_path / "rows.jsonl", documents(random_texts(100)))
    master, terminal = pty.openpty()
    command = [*COMMAND, "build", "rows.jsonl", "-o", "out", "-t", "gpt2"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=terminal, env={**os.environ, "TQDM_MININTERVAL": "0"}):
        os.close(terminal)
        screen = b""
        with suppress(OSError):
            while chunk := os.read(master, 4096):
                screen += chunk
    os.close(master)
    assert re.search(r"\r100%.*<00:00.*B/s.*tokens/s", screen.decode())


def test_a_log_gets_plain_lines(build, monkeypatch, capsys, small_pieces):
    monkeypatch.setattr(progress, "LOG_INTERVAL_S", 0)
    build(documents(random_texts(100)), quiet=False)
    assert re.search(r"\n\S+B of \S+B \(\d+%\), \S+B/s, \S+ tokens/s, \d\d:\d\d left\n", capsys.readouterr().err)
