"""Measures tokenmill as whole processes on two cores, and prints the figures of docs/performance.md."""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import scale
from ceilings import measure_ceilings
from chart import draw
from exports import measure_exports, measure_merge
from growth import measure_growth
from limits import measure_limits
from make_corpora import make_completions, make_conversations, make_corpora, make_encodings, make_new_text
from measure import build, peak_memory_bytes, seconds
from mixing import measure_mixing
from near_duplicates import race_near_dedup
from races import RACES, RELEASE, Track
from scaling import measure_scaling
from scores import measure_cuts, race_classifiers, race_columns, race_store_input
from selecting import measure_many_samples, measure_selection
from small_files import measure_small_files
from tabulate import tabulate

CORES = 2
SLOW_PEERS = ("datasets", "datatrove", "sentencepiece")


def races(arguments: argparse.Namespace) -> str:
    folder, pythons = arguments.folder, {"peers": arguments.peers_python, "release": arguments.release_python}
    outcomes, rows = [], []
    with tempfile.TemporaryDirectory(dir=arguments.memory_folder) as memory:
        in_memory, on_disk = (
            Track(folder, out, pythons, arguments.sentencepiece_model) for out in (Path(memory), folder)
        )
        for race in (race for race in RACES if arguments.race in f"{race.name}/{race.peer}"):
            rounds = arguments.slow_rounds if race.peer in SLOW_PEERS else arguments.rounds
            outcomes.append(in_memory.run(race, rounds))
            is_close = race.peer in ("gigatoken", RELEASE)  # enough for the disk to matter
            rows.append(
                [*outcomes[-1].cells(), on_disk.run(race, arguments.slow_rounds).cells()[4] if is_close else ""]
            )
            print(*rows[-1], sep=" | ", file=sys.stderr)
    draw(outcomes, folder / "performance.svg")
    headers = ["Work", "Peer", "tokenmill, MB/s", "Peer, MB/s", "Ratio (range)", "Target", "On disk"]
    table = tabulate(rows, headers, tablefmt="github")
    return f"{table}\n\nEvery sample's tokens were checked. The chart is {arguments.folder / 'performance.svg'}."


def memory(folder: Path) -> str:
    mixed, big = (peak_memory_bytes(build(folder / f"{name}.jsonl", folder / "ours.lazy")) for name in ("mixed", "big"))
    return f"Memory (PSS): {mixed / 1e6:.0f} MB on mixed, and {big / 1e6:.0f} MB on big ({big / mixed - 1:+.0%})."


def cost_of_safety(folder: Path, rounds: int) -> str:
    """The time of `big` against the same with no checkpoints or checksums, and then with no fsync either."""
    bare = [sys.executable, Path(__file__).with_name("without_safety.py")]
    job = folder / "big.jsonl", folder / "ours.lazy"
    costs: dict[str, list[float]] = {"sync": [], "no-sync": []}
    for _ in range(rounds):
        whole = seconds(build(*job))
        for mode, found in costs.items():
            found.append(whole / seconds([*bare, mode, *build(*job)[1:]]) - 1)
    alone, with_fsync = (f"{statistics.median(c):+.1%} ({min(c):+.1%} to {max(c):+.1%})" for c in costs.values())
    return f"Checkpoints and checksums: {alone}; target: at most 5%. Together with fsync: {with_fsync}."


def in_scratch(folder: Path, measure: Callable[..., str], *arguments: object) -> str:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        return measure(Path(scratch), *arguments)


PARTS = {
    "races": races,
    "files": lambda given: measure_small_files(given.folder, given.rounds),
    "start": lambda given: scale.start_up(given.folder, given.rounds),
    "memory": lambda given: memory(given.folder),
    "safety": lambda given: cost_of_safety(given.folder, given.rounds),
    "ceilings": lambda given: measure_ceilings(given.folder, given.rounds),
    "workers": lambda given: scale.many_workers(given.folder),
    "long": lambda given: scale.long_runs(given.folder),
    "reading": lambda given: scale.reading_back(given.folder),
    "export": lambda given: measure_exports(given.folder, given.rounds),
    "merge": lambda given: measure_merge(given.folder, given.rounds),
    "select": lambda given: in_scratch(
        given.folder, measure_selection, given.folder, given.peers_python, given.release_python, given.rounds
    ),
    "near": lambda given: in_scratch(given.folder, race_near_dedup, given.folder, given.peers_python),
    "samples": lambda given: in_scratch(given.folder, measure_many_samples),
    "columns": lambda given: in_scratch(given.memory_folder, race_columns, given.folder, given.rounds),
    "classify": lambda given: in_scratch(
        given.folder, race_classifiers, given.folder, given.peers_python, given.slow_rounds
    ),
    "cuts": lambda given: in_scratch(given.folder, measure_cuts, given.rounds),
    "again": lambda given: in_scratch(given.memory_folder, race_store_input, given.folder, given.rounds),
    "mix": lambda given: measure_mixing(given.folder, given.megatron_python, given.rounds),
    "growth": lambda given: measure_growth(given.folder, given.rounds),
    "limits": lambda given: measure_limits(given.folder),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(".benchmark"), help="for corpora and output, 50 GB")
    parser.add_argument("--memory-folder", type=Path, default=Path("/dev/shm"), help="for the races' output, 6 GB")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--race", default="", help="only the races with this in their WORK/PEER")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--slow-rounds", type=int, default=3, help="for the slow peers, and on disk")
    parser.add_argument("--sentencepiece-model", type=Path, help="in place of one that is trained on the corpus")
    parser.add_argument(
        "--scaling",
        nargs="?",
        const="",
        metavar="INPUT",
        help="only run 1, 2, 4 and so on up to all cores, on `big` or on a file or folder of your own",
    )
    parser.add_argument("--peers-python", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--release-python", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--megatron-python", type=Path, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()

    if arguments.scaling is not None:
        if not arguments.scaling:
            make_corpora(arguments.folder)
        elif not os.path.exists(arguments.scaling):
            parser.error(f"{arguments.scaling} does not exist")
        arguments.folder.mkdir(parents=True, exist_ok=True)
        return print(measure_scaling(arguments.folder, Path(arguments.scaling or arguments.folder / "big.jsonl")))
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    make_corpora(arguments.folder)
    make_new_text(arguments.folder)
    make_encodings(arguments.folder)
    make_conversations(arguments.folder)
    make_completions(arguments.folder)
    for part in ["races"] if arguments.race else arguments.only:
        print(PARTS[part](arguments), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
