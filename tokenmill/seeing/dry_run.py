"""Runs a build on a sample of its input, writes nothing, and estimates the whole."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from tokenmill.building.room import MANIFEST_BYTES_PER_FILE, free_bytes
from tokenmill.corpora.formats import pieces
from tokenmill.corpora.formats.spot_reading import spot_pieces
from tokenmill.corpora.processing.announcement import opening_lines
from tokenmill.corpora.processing.run import Run
from tokenmill.corpora.reader import DataReader
from tokenmill.readers import prepare
from tokenmill.seeing.decoding import decode
from tokenmill.seeing.estimate import Tally
from tokenmill.seeing.samples import size_of
from tokenmill.seeing.terminal import LEGEND, draw, wants_colour
from tokenmill.workers.progress import say, scaled
from tokenmill.workers.results import Result
from tokenmill.workers.summary import counted
from tokenmill.writers.errors import TokenmillError, printable, printable_lines
from tokenmill.writers.settings import Settings, StrPath

SAMPLING_S = 4.0
_WHOLE_UP_TO_PIECES = 8
_SHOWN_SAMPLES = 3
_MAX_WARNINGS = 20
_DAMAGE = "damage in"
_COVERAGE = {
    "all": "all {}",
    "estimate": "{} from across the input, scaled up",
    "start": "the first {} of a stream of unknown size",
}


def dry_run(
    named: StrPath | Iterable[StrPath] | None,
    output: Path | None,
    tokenizer: object,
    corpus: str | type[DataReader],
    settings: Settings,
) -> dict[str, Any]:
    job, inputs = prepare(named, corpus, tokenizer, replace(settings, max_bad_rows="all"))
    run, total_bytes, reader, quiet = Run(job, inputs), inputs.total_bytes, job.reader, settings.quiet
    if not quiet:
        say(opening_lines(reader, inputs, run.workers))
    is_spotty = (total_bytes or 0) > _WHOLE_UP_TO_PIECES * pieces.PIECE_BYTES
    tally, started, elapsed_s = Tally(), time.monotonic(), 0.0
    firsts: list[list[tuple[str, dict[str, Any]]]] = []
    problems: dict[str, str] = {}
    with closing(run.results(spot_pieces(inputs.files, job.input_options) if is_spotty else None)) as results:
        for result in results:
            tally.add(result)
            problems = dict(_problems(result, run.consumer.paths)) | problems
            if len(result.samples) and len(firsts) < _SHOWN_SAMPLES:
                files = (run.consumer.paths[file] for file in result.samples.origins["file"])
                firsts.append(list(islice(zip(files, result.samples, strict=False), _SHOWN_SAMPLES)))
            if (elapsed_s := time.monotonic() - started) > SAMPLING_S:
                break
    covers = "all" if run.load and not is_spotty else "estimate" if total_bytes else "start"
    estimate = tally.estimate(total_bytes if covers == "estimate" else None, elapsed_s)
    estimate["covers"] = covers
    estimate["disk_bytes"] += len(inputs.files) * MANIFEST_BYTES_PER_FILE
    if not quiet:
        shown = islice(filter(None, chain(*zip_longest(*firsts))), _SHOWN_SAMPLES)  # from as many batches as there are
        drawn = (draw(f"From {file}: {size_of(each)}", decode(each, reader.tokenizer, False)) for file, each in shown)
        click.echo(
            "\n".join([LEGEND, *drawn, "", *_describe(estimate, tally.rows_read, run.workers)]), color=wants_colour()
        )
    for problem in islice(problems.values(), _MAX_WARNINGS):
        say(f"Warning: {problem}")
    if any(kind.startswith(_DAMAGE) for kind in problems) and not settings.skip_bad_files:
        say("Warning: the build would stop at the first damaged file. See --skip-bad-files.")
    if estimate["rows"]["bad"] and not settings.max_bad_count:
        say("Warning: the build would stop at its first bad row. See --max-bad-rows.")
    if output and estimate["disk_bytes"] > (free := free_bytes(output)):
        say(f"Warning: the disk of {output} has only {scaled(free, 'B')} free.")
    if not estimate["samples"]:
        raise TokenmillError("No sample was kept of the rows that were tried. Check the input, corpus and filters.")
    return estimate


def _problems(result: Result, paths: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each under its kind."""
    for piece in result.pieces:
        path = printable(paths[piece.place.file])
        if piece.place.damage:
            yield f"{_DAMAGE} {path}", f"{path} is damaged: {printable(piece.place.damage)}."
        for reject in piece.rejects:
            yield reject.reason, f"a row of {path} is bad ({reject.reason}): {printable_lines(reject.problem)}"


def _describe(estimate: dict[str, Any], rows_read: int, workers: int) -> Iterator[str]:
    rows, about = estimate["rows"], "about " if estimate["covers"] == "estimate" else ""
    yield f"A dry run of {_COVERAGE[estimate['covers']].format(counted(rows_read, 'row'))}. Nothing was written."
    yield f"Rows:    {about}{rows['read']:,}, of which {rows['kept'] / max(rows['read'], 1):.1%} are kept"
    for fate in ("dropped", "bad"):
        for reason, count in Counter(rows[fate]).most_common():
            yield f"         {count / max(rows['read'], 1):.2%} {fate}: {printable(reason)}"
    yield f"Samples: {about}{estimate['samples']:,}"
    if tokens := estimate["tokens"]:
        yield f"Tokens:  {about}{tokens:,}, of which {estimate['trained_tokens'] / tokens:.1%} are trained"
    yield f"Disk:    {about}{scaled(estimate['disk_bytes'], 'B')}"
    yield f"Time:    about {tqdm.format_interval(max(estimate['seconds'], 1))} with {counted(workers, 'worker')}"
