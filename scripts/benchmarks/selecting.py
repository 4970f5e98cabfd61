"""How fast `select` is beside `merge`, the last release and datatrove, and how its time and memory grow."""

import json
import random
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

from make_stores import write_store
from measure import Command, build, peak_memory_bytes, seconds
from races import RELEASE
from tabulate import tabulate

import tokenmill

PROGRAM = Path(sys.executable).with_name("tokenmill")
LISTED_IDS, HELD_OUT_TEXTS, QUOTED_TEXTS = 1000, 10_000, 100
SAMPLE_COUNTS = (10**6, 10**7, 10**8)


def measure_selection(scratch: Path, folder: Path, peers_python: Path, release_python: Path, rounds: int) -> str:
    source, store, output = _write_inputs(folder, scratch), scratch / "big.lazy", scratch / "out"
    seconds(build(source, store, "--id-key", "id"))

    def anew(*arguments: str | Path, program: Path = PROGRAM) -> Callable[[], Command]:
        return lambda: shutil.rmtree(output, ignore_errors=True) or [program, *arguments, "-o", output]

    merge, dedup = anew("merge", store), anew("select", store, "--dedup")
    overlap = "select", store, "--drop-overlap", scratch / "held.jsonl"
    by_tokens = f"--drop-overlap of {RELEASE}", anew(*overlap, program=release_python.with_name("tokenmill"))
    races = [
        ("--dedup", dedup, "merge", merge, 1.5),
        ("--drop-ids", anew("select", store, "--drop-ids", scratch / "ids.txt"), "merge", merge, 1.5),
        ("--drop-overlap", anew(*overlap), *by_tokens, 1),
        ("search", lambda: [PROGRAM, "search", "GNU General Public License", store], *by_tokens, 1),
    ]
    table = []
    for work, ours, peer, theirs, target in races:
        times = [(seconds(theirs()), seconds(ours())) for _ in range(rounds + 1)][1:]  # the first fills the cache
        ratios, kept = [ours_s / peer_s for peer_s, ours_s in times], len(tokenmill.load(output))
        ratio, ours_s = statistics.median(ratios), statistics.median(each[1] for each in times)
        verdict = f"{target}×, {'met' if ratio <= target else 'MISSED'}"
        spread = f"{ratio:.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
        table.append([work, "" if work == "search" else f"{kept:,}", f"{ours_s:.1f} s", peer, spread, verdict])
    headers = ["select, on big", "Samples kept", "Time", "Against", "Ratio of times (range)", "Target"]
    exact = _against_datatrove(source, dedup, output, peers_python)
    return f"{tabulate(table, headers, tablefmt='github')}\n\n{exact}"


def _write_inputs(folder: Path, scratch: Path) -> Path:
    """Write `big` with ids, some of those, and held-out texts: paragraphs, most of them with their words shuffled."""
    draw, source = random.Random(0), scratch / "big.jsonl"
    with (folder / "big.jsonl").open("rb") as rows, source.open("wb") as file:
        for count, row in enumerate(rows, 1):
            file.write(b'{"id": "<urn:uuid:%036d>", %s' % (count, row[1:]))
    (scratch / "ids.txt").write_text(
        "".join(f"<urn:uuid:{n + 1:036}>\n" for n in draw.sample(range(count), LISTED_IDS))
    )
    paragraphs = [json.loads(row)["text"] for row in (folder / "short.jsonl").read_bytes().splitlines()[::10]]
    texts = draw.sample([text for text in paragraphs if len(text.split()) > 30], HELD_OUT_TEXTS)
    texts[QUOTED_TEXTS:] = [" ".join(draw.sample(text.split(), len(text.split()))) for text in texts[QUOTED_TEXTS:]]
    (scratch / "held.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return source


def _against_datatrove(source: Path, dedup: Callable[[], Command], output: Path, peers_python: Path) -> str:
    ours_s, kept, theirs = seconds(dedup()), len(tokenmill.load(output)), source.with_name("peer")
    peer_s = seconds([peers_python, Path(__file__).with_name("peers.py"), "datatrove_dedup", source, "none", theirs])
    peer_kept = sum(len(path.read_bytes().splitlines()) for path in theirs.glob("*.jsonl"))
    if peer_kept != kept:
        raise SystemExit(f"datatrove keeps {peer_kept:,} documents, and select {kept:,}.")
    return f"datatrove's exact deduplication takes {peer_s:.1f} s, or {peer_s / ours_s:.1f}× as long; target: 10×."


def measure_many_samples(scratch: Path) -> str:
    table, store, output = [], scratch / "many.lazy", scratch / "out"
    for count in SAMPLE_COUNTS:
        write_store(store, count)
        table.append([f"{count:,}"])
        for flag in ("--dedup", "--near-dedup=0.8"):
            shutil.rmtree(output, ignore_errors=True)
            started = time.perf_counter()
            peak = peak_memory_bytes([PROGRAM, "select", store, "-o", output, flag], interval_s=0.1)
            table[-1] += [f"{time.perf_counter() - started:.1f} s", f"{peak / 1e6:,.0f} MB"]
            # A few samples that are no copies have the same 5-grams in another order.
            if not 0.8999 * count < len(tokenmill.load(output)) <= count * 9 // 10:
                raise SystemExit(f"{output} does not have nine tenths of {count:,} samples.")
    return tabulate(table, ["Samples", "--dedup", "Memory (PSS)", "--near-dedup", "Memory (PSS)"], tablefmt="github")
