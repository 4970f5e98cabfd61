"""Runs tokenmill and its peers in turns, as whole processes on two cores, and checks that their tokens are equal."""

import argparse
import os
import shutil
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from limits import measure_limits
from make_corpora import make_corpora
from measure import Command, peak_memory_bytes, seconds
from tabulate import tabulate

import tokenmill

CORES = 2
TOKENIZER = "gpt2"


class Race(NamedTuple):
    corpus: str
    peer: str
    target: float


RACES = [
    Race("mixed", "gigatoken", 0.8),
    Race("big", "gigatoken", 0.8),
    Race("short", "gigatoken", 0.6),
    Race("mixed", "datatrove", 20),
]


class Benchmark:
    def __init__(self, folder: Path, peers_python: Path, rounds: int) -> None:
        self.folder = folder
        self.peers_python = peers_python
        self.rounds = rounds
        self.store = folder / "ours.lazy"
        self.peer_output = folder / "peer"

    def ours(self, corpus: str) -> Command:
        shutil.rmtree(self.store, ignore_errors=True)
        program = Path(sys.executable).with_name("tokenmill")
        return [program, "build", self.folder / f"{corpus}.jsonl", "-o", self.store, "-t", TOKENIZER]

    def theirs(self, race: Race) -> Command:
        shutil.rmtree(self.peer_output, ignore_errors=True)
        paths = [self.folder / f"{race.corpus}.jsonl", hf_hub_download(TOKENIZER, "tokenizer.json"), self.peer_output]
        return [self.peers_python, Path(__file__).with_name("peers.py"), race.peer, *paths]

    def race(self, race: Race) -> list[str]:
        times = [(seconds(self.ours(race.corpus)), seconds(self.theirs(race))) for _ in range(self.rounds)]
        self.check_tokens(race.peer)
        megabytes = (self.folder / f"{race.corpus}.jsonl").stat().st_size / 1e6
        rates = [f"{megabytes / statistics.median(side):.1f}" for side in zip(*times, strict=True)]
        ratios = [theirs / ours for ours, theirs in times]
        ratio = statistics.median(ratios)
        verdict = f"{race.target}×, {'met' if ratio >= race.target else 'MISSED'}"
        return [race.corpus, race.peer, *rates, f"{ratio:.2f}× ({min(ratios):.2f} to {max(ratios):.2f})", verdict]

    def cost_of_safety(self) -> str:
        """The time of `big` against the same with no checkpoints or checksums, and then with no fsync either."""
        bare = [sys.executable, Path(__file__).with_name("without_safety.py")]
        costs: dict[str, list[float]] = {"sync": [], "no-sync": []}
        for _ in range(self.rounds):
            whole = seconds(self.ours("big"))
            for mode, found in costs.items():
                found.append(whole / seconds([*bare, mode, *self.ours("big")[1:]]) - 1)
        alone, with_fsync = (f"{statistics.median(c):+.1%} ({min(c):+.1%} to {max(c):+.1%})" for c in costs.values())
        return f"Checkpoints and checksums: {alone}; target: at most 5%. Together with fsync: {with_fsync}."

    def check_tokens(self, peer: str) -> None:
        if peer == "datatrove":
            (data,) = self.peer_output.glob("*.ds")
            tokens = np.memmap(data, np.uint16, "r")
            lengths = np.diff(np.fromfile(f"{data}.index", np.int64), prepend=0)
        else:
            tokens = np.memmap(self.peer_output / "text", np.int32, "r")
            lengths = np.fromfile(self.peer_output / "lengths", np.int64)
        our_tokens, our_lengths = np.memmap(self.store / "text", np.int32, "r"), tokenmill.load(self.store).lengths
        if not (np.array_equal(our_lengths, lengths) and np.array_equal(our_tokens, tokens)):
            raise SystemExit(f"The tokens in {self.store} differ from {peer}'s in {self.peer_output}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(".benchmark"), help="for corpora and output, 12 GB")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a part of CORPUS/PEER, or one of: memory, safety, limits")
    parser.add_argument("--peers-python", type=Path, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    make_corpora(arguments.folder)
    benchmark = Benchmark(arguments.folder, arguments.peers_python, arguments.rounds)
    seconds(benchmark.ours("mixed"))  # downloads and caches the tokenizer, as the peers' is

    rows = [benchmark.race(race) for race in RACES if arguments.only in f"{race.corpus}/{race.peer}"]
    headers = ["Corpus", "Peer", "Ours, MB/s", "Peer, MB/s", "Ratio (range)", "Target"]
    if rows:
        print(tabulate(rows, headers, tablefmt="github"), "\nThe tokens are equal in every row.\n", sep="\n")
    if arguments.only in "memory":
        mixed, big = (peak_memory_bytes(benchmark.ours(corpus)) / 1e6 for corpus in ("mixed", "big"))
        print(f"Memory (PSS): {mixed:.0f} MB on mixed (target: under 700), {big:.0f} MB on big", end=" ")
        print(f"({big / mixed - 1:+.0%}; target: within 25%).")
    if arguments.only in "safety":
        print(benchmark.cost_of_safety())
    if arguments.only in "limits":
        print(measure_limits(arguments.folder))


if __name__ == "__main__":
    main()
