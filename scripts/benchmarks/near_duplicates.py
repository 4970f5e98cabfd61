"""`--near-dedup` against datatrove's MinHash, on real documents with planted copies. Plain Python judges both."""

import json
import random
import re
import shutil
import statistics
import sys
import textwrap
import unicodedata
from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path

from measure import build, seconds
from tabulate import tabulate

import tokenmill

DOCUMENTS, COPIES, THRESHOLD = 16_000, 4000, 0.8
_MAX_CHANGED_SHARE = 0.05  # of a copy's words, which takes its similarity down to about 0.6
_WORD = re.compile(r"[\u3400-\u9fff]|[^\W_\u3400-\u9fff]+")


def race_near_dedup(scratch: Path, folder: Path, peers_python: Path) -> str:
    source, store, output, theirs = (scratch / name for name in ("planted", "planted.lazy", "near", "minhash"))
    texts, originals = _plant_copies(folder / "mixed.jsonl", source)
    build_s, times = seconds(build(source, store, "--id-key", "id")), []
    for _ in range(3):
        shutil.rmtree(output, ignore_errors=True)
        select = ["select", store, "-o", output, f"--near-dedup={THRESHOLD}"]
        times.append(seconds([Path(sys.executable).with_name("tokenmill"), *select]))
    ours_s, selected = statistics.median(times), tokenmill.load(output)
    peer_s = seconds([peers_python, Path(__file__).with_name("peers.py"), "datatrove_minhash", source, "none", theirs])
    peer_kept = {
        int(json.loads(row)["id"]) for path in theirs.glob("*.jsonl") for row in path.read_bytes().splitlines()
    }
    our_kept = {int(selected.id(index) or "") for index in range(len(selected))}

    judge = _Judge(texts, originals)
    rows = [
        ["tokenmill", f"{ours_s:.1f} s", *judge.marks(our_kept)],
        ["datatrove", f"{peer_s:.1f} s", *judge.marks(peer_kept)],
    ]
    headers = ["Near-duplicates", "Time", "Found, from 0.9", "Found, 0.8 to 0.9", "Removed", "With none at 0.8"]
    size, ratio = sum(path.stat().st_size for path in source.iterdir()), peer_s / ours_s
    verdict = "met" if ratio >= 30 else "MISSED"
    return (
        f"{tabulate(rows, headers, tablefmt='github')}\n\nOn {size / 1e6:.0f} MB, datatrove takes {ratio:.0f}× "
        f"as long; target: 30×, {verdict}. With our build, {peer_s / (ours_s + build_s):.0f}×."
    )


def _plant_copies(corpus: Path, folder: Path) -> tuple[list[str], dict[int, int]]:
    """Write two files, with copies that have some words replaced and are wrapped anew. Return each copy's original."""
    with corpus.open("rb") as rows:
        draw, texts = random.Random(0), [json.loads(row)["text"] for row in islice(rows, DOCUMENTS)]
    originals = dict(enumerate(draw.sample(range(DOCUMENTS), COPIES), DOCUMENTS))
    for original in originals.values():
        share = draw.random() * _MAX_CHANGED_SHARE
        words = [draw.choice(["mill", "wheel"]) if draw.random() < share else each for each in texts[original].split()]
        texts.append(textwrap.fill(" ".join(words), 60, break_long_words=False))
    folder.mkdir()
    for half in range(2):
        numbers = range(half * len(texts) // 2, (half + 1) * len(texts) // 2)
        (folder / f"{half}.jsonl").write_text(
            "".join(json.dumps({"id": str(n), "text": texts[n]}) + "\n" for n in numbers)
        )
    return texts, originals


class _Judge:
    def __init__(self, texts: list[str], originals: dict[int, int]) -> None:
        self._shingles, self._owners = list(map(_shingles_of, texts)), defaultdict[int, list[int]](list)
        for number, shingles in enumerate(self._shingles):
            for each in shingles:
                self._owners[each].append(number)
        self._pairs = [(pair, self._similarity(*pair)) for pair in originals.items()]

    def marks(self, kept: set[int]) -> list[str]:
        """A pair is found if at most one of it is kept. A removal is wrong if no other text reaches the threshold."""
        marks, removed = [], set(range(len(self._shingles))) - kept
        for low, high in [(0.9, 2), (THRESHOLD, 0.9)]:
            found = [not kept.issuperset(pair) for pair, similarity in self._pairs if low <= similarity < high]
            marks.append(f"{statistics.fmean(found):.1%} of {len(found):,}")
        return [*marks, f"{len(removed):,}", f"{sum(not self._has_a_near_one(each) for each in removed):,}"]

    def _similarity(self, one: int, other: int) -> float:
        return len(self._shingles[one] & self._shingles[other]) / len(self._shingles[one] | self._shingles[other])

    def _has_a_near_one(self, number: int) -> bool:
        shared = Counter(owner for each in self._shingles[number] for owner in self._owners[each] if owner != number)
        least = THRESHOLD * len(self._shingles[number])
        return any(self._similarity(number, other) >= THRESHOLD for other, count in shared.items() if count >= least)


def _shingles_of(text: str) -> set[int]:
    words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    return {hash(tuple(words[start : start + 5])) for start in range(max(len(words) - 4, 1))}
