"""Races a tree of small files, each one document, against the same text as JSONL."""

import json
import statistics
from itertools import cycle, islice
from pathlib import Path

from measure import build, seconds

import tokenmill

FILES, FILES_PER_FOLDER = 100_000, 100
TARGET = 0.5


def measure_small_files(folder: Path, rounds: int) -> str:
    tree, lines = _make_inputs(folder)
    ours, theirs = folder / "ours.lazy", folder / "peer"
    times = [
        (seconds(build(tree, ours, "--read-as", "files")), seconds(build(lines, theirs))) for _ in range(rounds + 1)
    ][1:]
    if len({tuple(tokenmill.load(store).manifest["checksums"]["text"].values()) for store in (ours, theirs)}) > 1:
        raise SystemExit(f"{ours} and {theirs} have other tokens.")
    tree_s, lines_s = map(statistics.median, zip(*times, strict=True))
    ratios = [lines_s / tree_s for tree_s, lines_s in times]
    ratio = statistics.median(ratios)
    return (
        f"{FILES:,} files take {tree_s:.1f} s, and their text as JSONL {lines_s:.1f} s: {ratio:.2f}× its rate "
        f"({min(ratios):.2f} to {max(ratios):.2f}); target: {TARGET}×, {'met' if ratio >= TARGET else 'MISSED'}."
    )


def _make_inputs(folder: Path) -> tuple[Path, Path]:
    """The documents of `mixed`, over and over. They have about 4 KB each."""
    tree, lines = folder / "tree", folder / "tree.jsonl"
    if not lines.exists():
        texts = [
            json.loads(row)["text"].replace("\0", "") for row in (folder / "mixed.jsonl").read_bytes().splitlines()
        ]
        texts = list(islice(cycle(text.lstrip("\ufeff") for text in texts), FILES))
        for number, text in enumerate(texts):
            path = tree / f"{number // FILES_PER_FOLDER:04}" / f"{number:06}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
        lines.write_bytes("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode())
    return tree, lines
