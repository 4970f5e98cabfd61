"""What it costs to score once and cut afterwards: stored columns, classifiers, cuts, and a store as an input."""

import filecmp
import json
import random
import shutil
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import fasttext
import numpy as np
from huggingface_hub import hf_hub_download
from make_corpora import llama_style_model
from make_stores import write_store
from measure import Command, build, seconds
from races import LANGUAGE, makers_file
from tabulate import tabulate

import tokenmill

PROGRAM = Path(sys.executable).with_name("tokenmill")
CUT_SAMPLES, TRAINING_ROWS = 10**7, 10_000
_HEADERS = ["Work", "Time", "Without", "Speed (range)", "Target"]


def _race(ours: Callable[[], Command], theirs: Callable[[], Command], rounds: int, target: float) -> list[str]:
    seconds(ours())  # prepares the tokenizers
    times = [(seconds(ours()), seconds(theirs())) for _ in range(rounds)]
    ratios = [peer_s / ours_s for ours_s, peer_s in times]
    ratio = statistics.median(ratios)
    return [
        *(f"{statistics.median(side):.2f} s" for side in zip(*times, strict=True)),
        f"{ratio:.2f}× ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{target}×, {'met' if ratio >= target else 'MISSED'}",
    ]


def _require_same_tokens(one: Path, other: Path) -> None:
    if not all(filecmp.cmp(one / name, other / name, False) for name in ("text", "lengths", "origins")):
        raise SystemExit(f"{one} differs from {other}.")


def race_columns(scratch: Path, folder: Path, rounds: int) -> str:
    """A number, a string of few values and a URL, against the same file with none stored."""
    ours, theirs, table = scratch / "ours.lazy", scratch / "peer.lazy", []
    flags = [f"--store-column={key}" for key in ("language_score", "dump", "url")]
    for name in ("mixed.jsonl", "short.jsonl", "mixed.fineweb"):
        source = _with_columns(folder / name, scratch / name) if name.endswith(".jsonl") else folder / name
        cells = _race(lambda at=source: build(at, ours, *flags), lambda at=source: build(at, theirs), rounds, 0.9)
        table.append([f"Three stored columns, {name}", *cells])
        _require_same_tokens(ours, theirs)
    return tabulate(table, _HEADERS, tablefmt="github")


def _with_columns(source: Path, path: Path) -> Path:
    draw, form = random.Random(0), '{"language_score": %r, "dump": "CC-MAIN-2024-%d", "url": "https://%s.example/%s", '
    with source.open("rb") as rows, path.open("wb") as file:
        for row in rows:
            values = draw.random(), draw.randrange(10, 20), draw.randbytes(6).hex(), draw.randbytes(24).hex()
            file.write((form % values).encode() + row[1:])
    return path


def race_store_input(scratch: Path, folder: Path, rounds: int) -> str:
    old, ours, theirs, table = scratch / "old.lazy", scratch / "ours.lazy", scratch / "peer.lazy", []
    llama_3 = "-t", makers_file("Llama 3")
    for name, before, flags in [
        ("mixed", "GPT-2", ()),
        ("short", "GPT-2", ()),
        ("mixed", "Llama-style", ("-t", llama_style_model(folder))),
    ]:
        source = folder / f"{name}.jsonl"
        seconds(build(source, old, *flags))
        from_store, from_file = (
            lambda at=at, to=to: build(at, to, *llama_3, "--max-bad-rows=all")
            for at, to in [(old, ours), (source, theirs)]
        )
        table.append([f"{before} to Llama 3, {name}", *_race(from_store, from_file, rounds, 0.7)])
        if lost := tokenmill.load(ours).statistics["rows"]["bad"]:
            table[-1][0] += f", with {sum(lost.values()):,} bad rows"
        else:
            _require_same_tokens(ours, theirs)
    return tabulate(table, ["A store as an input", "Time", "Its JSONL", *_HEADERS[3:]], tablefmt="github")


def race_classifiers(scratch: Path, folder: Path, peers_python: Path, rounds: int) -> str:
    source, ours, theirs, table = scratch / "halves", scratch / "ours.lazy", scratch / "peer", []
    models = {"lid": shutil.copy(LANGUAGE[-1], scratch), "quality": _train_quality(folder / "mixed.jsonl", scratch)}
    flags = [f"--classify={name}={path}" for name, path in models.items()]
    flags += "--where=lid.en >= 0.65", "--where=quality.hq >= 0.5", "--store-column=quality.hq"
    script, tokenizer = Path(__file__).with_name("peers.py"), hf_hub_download("gpt2", "tokenizer.json")

    def peer() -> Command:
        shutil.rmtree(theirs, ignore_errors=True)
        return [peers_python, script, "datatrove_classifiers", source, tokenizer, theirs]

    source.mkdir()
    for name in ("mixed", "new"):
        rows = (folder / f"{name}.jsonl").read_bytes().splitlines(keepends=True)
        for half, own in enumerate([rows[: len(rows) // 2], rows[len(rows) // 2 :]]):
            (source / f"{half}.jsonl").write_bytes(b"".join(own))
        cells = _race(lambda: build(source, ours, *flags), peer, rounds, 15)
        peer_ids = np.concatenate([np.fromfile(file, np.uint16) for file in sorted(theirs.glob("*.ds"))])
        if not np.array_equal(np.fromfile(ours / "text", np.int32), peer_ids):
            raise SystemExit(f"{ours} has other tokens than datatrove's {theirs}.")
        table.append([f"Two classifiers, which keep {len(tokenmill.load(ours)) / len(rows):.0%} of {name}", *cells])
    return tabulate(table, ["Work", "Time", "datatrove", *_HEADERS[3:]], tablefmt="github")


def _train_quality(corpus: Path, scratch: Path) -> Path:
    """Train a model of DCLM's shape, which is fastText's own with bigrams, to tell the commonest source from others."""
    documents = list(map(json.loads, corpus.read_bytes().splitlines()[:TRAINING_ROWS]))
    sources = [each["meta"]["pile_set_name"] for each in documents]
    commonest = statistics.mode(sources)
    with (scratch / "train.txt").open("w", encoding="utf-8") as file:
        for source, each in zip(sources, documents, strict=True):
            print("__label__hq" if source == commonest else "__label__cc", *each["text"].split(), file=file)
    model = fasttext.train_supervised(str(scratch / "train.txt"), wordNgrams=2, lr=0.5, thread=12, verbose=0)
    model.save_model(str(scratch / "quality.bin"))
    return scratch / "quality.bin"


def measure_cuts(scratch: Path, rounds: int) -> str:
    store, table = scratch / "many.lazy", []
    write_store(store, CUT_SAMPLES, with_columns=True)
    stats = PROGRAM, "stats", store
    plan = PROGRAM, "export", store, "--format=megatron", "--dry-run", "--shuffle", "--seq-len=4096", "--pack=concat"
    for plain, flags in [
        (stats, ["--by=lang"]),
        (stats, ["--by=lang", "--by=score:0.5,0.9"]),
        (plan, ["--where=score >= 0"]),  # which keeps all, so that no smaller plan makes up for it
        (plan, ["--where=score >= 0.5", "--where=lang != language-1"]),
    ]:
        times = [(seconds([*plain, *flags]), seconds(plain)) for _ in range(rounds + 1)][1:]
        with_s, without_s = map(statistics.median, zip(*times, strict=True))
        verdict = f"within 2 s, {'met' if with_s - without_s <= 2 else 'MISSED'}"
        table.append([" ".join([str(plain[1]), *flags]), f"{with_s:.2f} s", f"{without_s:.2f} s", verdict])
    return tabulate(table, [f"On {CUT_SAMPLES:,} samples", "Time", "Without", "Target"], tablefmt="github")
