"""Runs a build on a sample of its input, writes nothing, and estimates the whole."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import click
import numpy as np
from tqdm import tqdm

from tokenmill.building.room import MANIFEST_BYTES_PER_FILE, free_bytes, stored_bytes
from tokenmill.corpora.formats import pieces
from tokenmill.corpora.formats.discovery import Inputs
from tokenmill.corpora.formats.spot_reading import spot_pieces
from tokenmill.corpora.processing.announcement import opening_lines
from tokenmill.corpora.processing.run import Run, make_job, reading_of
from tokenmill.corpora.reader import DataReader
from tokenmill.seeing.decoding import decode
from tokenmill.seeing.samples import size_of
from tokenmill.seeing.terminal import LEGEND, draw, wants_colour
from tokenmill.workers.progress import say, scaled
from tokenmill.workers.results import Result
from tokenmill.workers.summary import counted
from tokenmill.writers.errors import TokenmillError, printable

SAMPLING_S = 4.0
_WHOLE_UP_TO_PIECES = 8
_SHOWN_SAMPLES = 3
_COVERAGE = {
    "all": "all {}",
    "estimate": "{} from across the input, scaled up",
    "start": "the first {} of a stream of unknown size",
}


def dry_run(
    reader: DataReader, inputs: Inputs, dtype: np.dtype[Any], output: Path | None, workers: int | None, quiet: bool
) -> dict[str, Any]:
    tolerance = reader._options.tolerance
    reader._options = replace(reader._options, max_bad_rows="all")
    run, total_bytes = Run(make_job(reader, dtype), inputs, workers=workers), inputs.total_bytes
    if not quiet:
        say(opening_lines(reader, inputs, run.workers))
    is_spotty = (total_bytes or 0) > _WHOLE_UP_TO_PIECES * pieces.PIECE_BYTES
    tally = _Tally(run)
    with closing(run.results(spot_pieces(inputs.files, reading_of(reader)) if is_spotty else None)) as results:
        for result in results:
            tally.add(result)
            if tally.elapsed_s > SAMPLING_S:
                break
    estimate = tally.estimate(total_bytes, is_whole=run.load is not None and not is_spotty)
    estimate["disk_bytes"] += len(inputs.files) * MANIFEST_BYTES_PER_FILE
    if not quiet:
        drawn = (
            draw(f"From {file}: {size_of(each)}", decode(each, reader.tokenizer, False)) for file, each in tally.shown
        )
        lines = [LEGEND, *drawn, "", *_describe(estimate, tally.rows_read, run.workers)]
        click.echo("\n".join(lines), color=wants_colour())
    for problem in tally.problems.values():
        say(f"Warning: {problem}")
    if estimate["rows"]["bad"] and not tolerance.bad_rows:
        say("Warning: the build would stop at its first bad row. See --max-bad-rows.")
    if output and estimate["disk_bytes"] > (free := free_bytes(output)):
        say(f"Warning: the disk of {output} has only {scaled(free, 'B')} free.")
    if not estimate["samples"]:
        raise TokenmillError("No sample was kept of the rows that were tried. Check the corpus and the filters.")
    return estimate


class _Tally:
    """The batches are drawn by bytes of input, so the whole is the mean of their counts for each byte."""

    def __init__(self, run: Run) -> None:
        self._paths = run.ledger.paths
        self._started = time.monotonic()
        self._batches: list[tuple[int, Counter[tuple[str, ...]]]] = []
        self.shown: list[tuple[str, dict[str, Any]]] = []
        self.problems: dict[str, str] = {}  # the first of each kind
        self.rows_read = 0

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started

    def add(self, result: Result) -> None:
        rows, samples = result.statistics.rows, result.samples
        counts = Counter({("rows", "read"): rows.read, ("rows", "kept"): rows.kept, ("samples",): len(samples)})
        counts.update({("rows", fate, why): n for fate in ("dropped", "bad") for why, n in getattr(rows, fate).items()})
        for name in ("tokens", "trained_tokens"):
            counts[name,] = sum(getattr(source, name) for source in result.statistics.sources.values())
        counts["disk_bytes",] = stored_bytes(samples)
        self._batches.append((sum(piece.place.input_bytes for piece in result.pieces), counts))
        self.rows_read += rows.read

        # A later batch's first sample takes the place of a neighbour of the first, so that those shown lie apart.
        files = (self._paths[file] for file in samples.origins["file"])
        if len(self._batches) <= _SHOWN_SAMPLES or len(self.shown) < _SHOWN_SAMPLES:
            own = list(islice(zip(files, samples, strict=False), _SHOWN_SAMPLES))
            self.shown = [*self.shown[: len(self._batches) - 1], *own, *self.shown[len(self._batches) - 1 :]][
                :_SHOWN_SAMPLES
            ]
        for piece in result.pieces:
            path = printable(self._paths[piece.place.file])
            if piece.place.damage:
                self.problems.setdefault("damage", f"{path} is damaged: {printable(piece.place.damage)}.")
            for reject in piece.rejects:
                problem = "\n".join(map(printable, reject.problem.split("\n")))
                self.problems.setdefault(reject.reason, f"a row of {path} is bad ({reject.reason}): {problem}")

    def estimate(self, total_bytes: int | None, is_whole: bool) -> dict[str, Any]:
        """A stream of unknown size cannot be scaled up, and its counts stay those of what was read."""
        sized = [(size, counts) for size, counts in self._batches if size]
        scales = bool(total_bytes and sized and not is_whole)
        weighted = (
            [((total_bytes or 0) / len(sized) / size, counts) for size, counts in sized]
            if scales
            else [(1, c) for _, c in self._batches]
        )
        estimate: dict[str, Any] = {
            "rows": {"read": 0, "kept": 0, "dropped": {}, "bad": {}},
            "samples": 0,
            "disk_bytes": 0,
        }
        for *path, name in sorted({key for _, counts in weighted for key in counts}):
            holder = estimate
            for step in path:
                holder = holder[step]
            holder[name] = round(sum(weight * counts[(*path, name)] for weight, counts in weighted))
        seconds = self.elapsed_s * sum(weight for weight, _ in weighted) / max(len(weighted), 1)
        return {
            **estimate,
            "seconds": round(seconds, 1),
            "covers": "all" if is_whole else "estimate" if scales else "start",
        }


def _describe(estimate: dict[str, Any], rows_read: int, workers: int) -> Iterator[str]:
    rows, about = estimate["rows"], "about " if estimate["covers"] == "estimate" else ""
    yield f"A dry run of {_COVERAGE[estimate['covers']].format(counted(rows_read, 'row'))}. Nothing was written."
    yield f"Rows:    {about}{rows['read']:,}, of which {rows['kept'] / max(rows['read'], 1):.1%} are kept"
    for fate in ("dropped", "bad"):
        for reason, count in Counter(rows[fate]).most_common():
            yield f"         {count / max(rows['read'], 1):.2%} {fate}: {printable(reason)}"
    yield f"Samples: {about}{estimate['samples']:,}"
    if tokens := estimate.get("tokens"):
        yield f"Tokens:  {about}{tokens:,}, of which {estimate['trained_tokens'] / tokens:.1%} are trained"
    yield f"Disk:    {about}{scaled(estimate['disk_bytes'], 'B')}"
    yield f"Time:    about {tqdm.format_interval(max(estimate['seconds'], 1))} with {counted(workers, 'worker')}"
