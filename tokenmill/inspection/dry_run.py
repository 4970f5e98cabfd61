"""Runs a build on a sample of its input, writes nothing, and estimates the whole."""

import shutil
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import accumulate, chain, islice, zip_longest
from pathlib import Path
from typing import Any

import click
import numpy as np
from tqdm import tqdm

from tokenmill.building.preparing import prepare
from tokenmill.core.cells import KINDS
from tokenmill.core.console import is_verbose, say, scaled, warn
from tokenmill.core.counts import Position
from tokenmill.core.errors import TokenmillError
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import counted, printable, printable_lines, table
from tokenmill.core.samples import ORIGIN, SampleDict
from tokenmill.core.settings import BuildOptions, Settings, output_of
from tokenmill.inspection.showing import LEGEND, decode, draw, size_of, wants_colour
from tokenmill.workers.consumer import require_sound_input
from tokenmill.workers.findings import spelled
from tokenmill.workers.inputs import pieces
from tokenmill.workers.inputs.file_reading import read_pieces
from tokenmill.workers.inputs.input_file import InputFile, InputOptions
from tokenmill.workers.inputs.pieces import Piece, batched
from tokenmill.workers.inputs.shard_ranges import divisible_format, piece_at
from tokenmill.workers.results import Result
from tokenmill.workers.run import Run
from tokenmill.workers.summary import describe_notes, describe_spare_patterns
from tokenmill.writers.store.folder import is_store

_SPOT_BITS = 6
SPOTS = 1 << _SPOT_BITS
_STREAM_BATCHES_PER_SPOT = 8
_MAX_STREAM_S = 2.0

SAMPLING_S = 4.0
_WHOLE_UP_TO_PIECES = 8
_SHOWN_SAMPLES, _SHOWN_VALUES = 3, 8
_PERCENTS = (0, 1, 10, 25, 50, 75, 90, 99, 100)
_MANIFEST_BYTES_PER_FILE = 250
# A sample's origin and its length, and for each of two fields an offset and a pickled length.
_BOOKKEEPING_BYTES = ORIGIN.itemsize + 4 + 2 * (8 + 5)
_MAX_FINDINGS = 20
_DAMAGE = "damage in"
_COVERAGE = {
    "all": "all {}",
    "estimate": "{} from across the input, scaled up",
    "start": "the first {} of a stream of unknown size",
}
_Key = str | tuple[str, str]  # a total's name, or a fate and a reason
_TOTALS = ("samples", "tokens", "trained_tokens", "disk_bytes")


def spot_pieces(files: Sequence[InputFile], options: InputOptions) -> Iterator[Piece]:
    """Yield pieces from evenly spaced spots, in an order that keeps them evenly spread wherever it is cut off."""
    offsets = [0, *accumulate(file.size or 0 for file in files)]
    spots = [offsets[-1] * (2 * int(f"{n:0{_SPOT_BITS}b}"[::-1], 2) + 1) // (2 * SPOTS) for n in range(SPOTS)]
    holders = [bisect_right(offsets, spot) - 1 for spot in spots]
    unread = Counter(holders)
    seen: set[tuple[int, int]] = set()
    for spot, number in zip(spots, holders, strict=True):
        file = files[number]
        if (file.size or 0) < pieces.PIECE_BYTES // 2:
            found = next(batched(read_pieces(files, options, Position(number))))  # with the files that follow
        elif format := divisible_format(file, options):
            start = Position(number, piece_at(file, format, spot - offsets[number], options.cut_rule)[0])
            found = list(islice(read_pieces(files[: number + 1], options, start), 1))
        else:
            found = _from_a_stream(files, number, options, unread.pop(number)) if number in unread else []
        yield from (piece for piece in found if piece.place[:2] not in seen)
        seen.update(piece.place[:2] for piece in found)


def _from_a_stream(files: Sequence[InputFile], number: int, options: InputOptions, count: int) -> list[Piece]:
    """Return `count` batches from a stream's beginning. More is decoded, to learn how well it is compressed."""
    deadline = time.monotonic() + _MAX_STREAM_S * (count / SPOTS) ** 0.5
    stream = batched(read_pieces(files[: number + 1], options, Position(number)))
    first: list[list[Piece]] = []
    spread: list[list[Piece]] = []
    sizes, input_bytes = [], []
    for position, batch in enumerate(islice(stream, (count + 2) * _STREAM_BATCHES_PER_SPOT)):
        first += [batch] if position < count else []
        spread += [] if position % _STREAM_BATCHES_PER_SPOT else [batch]
        sizes.append(sum(piece.size for piece in batch))
        input_bytes.append(sum(piece.place.input_bytes for piece in batch))
        if time.monotonic() > deadline and sum(map(bool, input_bytes)) > 2:
            break
    # The file is read ahead in blocks. From one read to another, as much has been used up as has been read.
    reads = [position for position, amount in enumerate(input_bytes) if amount]
    span = slice(None) if batch[-1].place.is_last or len(reads) < 2 else slice(reads[0] + 1, reads[-1] + 1)
    ratio = sum(input_bytes[span]) / max(sum(sizes[span]), 1)
    chosen = chain.from_iterable(spread[:count] if len(spread) >= count else first)
    return [replace(piece, place=piece.place._replace(input_bytes=round(piece.size * ratio))) for piece in chosen]


def dry_run(options: BuildOptions) -> JsonObject:
    output, settings = None if options.output is None else output_of(options), Settings.of(options)
    if options.shard or options.append or (output and is_store(output)):
        say("A dry run tries the whole input, whatever --shard, --append or the store at -o would leave out.")
    rule, inputs = prepare(options.inputs, options.corpus, options.tokenizer, replace(settings, max_bad_rows="all"))
    run, total_bytes = Run(rule, inputs), inputs.total_bytes
    run.announce()
    is_sampled = (total_bytes or 0) > _WHOLE_UP_TO_PIECES * pieces.PIECE_BYTES
    tally, started, elapsed_s = SampledCounts(), time.monotonic(), 0.0
    firsts: list[list[tuple[str, SampleDict]]] = []
    problems: dict[str, str] = {}
    scores, examples = defaultdict[str, list[Any]](list), dict[str, str]()
    with closing(run.results(spot_pieces(inputs.files, rule.input_options) if is_sampled else None)) as results:
        for result in results:
            tally.add(result)
            run.ledger.statistics.add(result.statistics)
            for piece in result.pieces:
                run.ledger.files[piece.place.file].add(piece.counts)
            problems = dict(_problems(result, run.paths)) | problems
            assert result.findings
            examples = result.findings.examples | examples
            for key, values in result.findings.scores.items():
                scores[key] += values
            if len(result.samples) and len(firsts) < _SHOWN_SAMPLES:
                files = (run.paths[file] for file in result.samples.origins["file"])
                firsts.append(list(islice(zip(files, result.samples, strict=False), _SHOWN_SAMPLES)))
            elapsed_s = time.monotonic() - started
            if elapsed_s > SAMPLING_S:
                break
    covers = "all" if run.has_ended and not is_sampled else "estimate" if total_bytes else "start"
    estimate = tally.estimate(total_bytes if covers == "estimate" else None, elapsed_s)
    estimate["covers"] = covers
    estimate["disk_bytes"] += len(inputs.files) * _MANIFEST_BYTES_PER_FILE
    estimate |= {"scores": {key: _spread(values) for key, values in scores.items()}, "examples": examples}
    if is_verbose():
        shown = islice(filter(None, chain(*zip_longest(*firsts))), _SHOWN_SAMPLES)  # from as many batches as there are
        drawn = (draw(f"From {file}: {size_of(each)}", decode(each, rule.tokenizer, False)) for file, each in shown)
        seen = inputs if covers == "all" else inputs.for_a_part([])
        notes = [*describe_notes(run.ledger.statistics), describe_spare_patterns(seen, run.counts_by_file)]
        lines = [LEGEND, *drawn, "", *_describe(estimate, tally.rows_read, run.workers), *filter(None, notes)]
        lines += _describe_findings(estimate["scores"], examples)
        click.echo("\n".join(lines), color=wants_colour())
    findings = list(islice(problems.values(), _MAX_FINDINGS))
    if any(kind.startswith(_DAMAGE) for kind in problems) and not settings.skip_bad_files:
        findings.append("The build would stop at the first damaged file. See --skip-bad-files.")
    if estimate["rows"]["bad"] and not settings.max_bad_count:
        findings.append("The build would stop at its first bad row. See --max-bad-rows.")
    place = output and next(filter(Path.exists, [output, *output.absolute().parents]))
    if place and estimate["disk_bytes"] > (free := shutil.disk_usage(place).free):
        findings.append(f"The disk of {output} has only {scaled(free, 'B')} free.")
    try:
        require_sound_input(settings, run.ledger.statistics, run.counts_by_file)
    except TokenmillError as error:
        if covers == "all":
            raise
        findings.append(f"If the other rows are like these, the build would be refused: {error}")
    warn(*findings)
    if not estimate["samples"]:
        raise TokenmillError("No sample was kept of the rows that were tried. Check the input, corpus and filters.")
    return estimate


def _problems(result: Result, paths: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the kind and the message of each bad row and damaged file."""
    for piece in result.pieces:
        path = printable(paths[piece.place.file])
        if piece.place.damage:
            yield f"{_DAMAGE} {path}", f"{path} is damaged: {printable(piece.place.damage)}."
        for reject in piece.rejects:
            yield reject.reason, f"A row of {path} is bad ({reject.reason}): {printable_lines(reject.problem)}"


def _describe(estimate: JsonObject, rows_read: int, workers: int) -> Iterator[str]:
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


def _spread(values: list[Any]) -> JsonObject:
    """Return the percentiles of a key's numbers, or else the shares of its commonest values."""
    present = [value for value in values if value is not None]
    spread = {"count": len(values), "null": 1 - len(present) / max(len(values), 1)}
    if present and all(KINDS.get(type(value)) == "number" for value in present):
        found = np.percentile(np.array(present, float), _PERCENTS, method="nearest").tolist()
        return spread | {"percentiles": dict(zip(_PERCENTS, found, strict=True))}
    commonest = Counter(value if isinstance(value, str) else spelled(value) for value in present).most_common(
        _SHOWN_VALUES
    )
    return spread | {"shares": {value: count / len(values) for value, count in commonest}}


def _describe_findings(scores: JsonObject, examples: dict[str, str]) -> Iterator[str]:
    numbers = [
        [printable(key), f"{own['count']:,}", f"{own['null']:.0%}", *map(spelled, own["percentiles"].values())]
        for key, own in scores.items()
        if "percentiles" in own
    ]
    if scores:
        yield "\nValues of some rows, before --where. A classifier sees only what cheaper conditions leave."
    if numbers:
        yield "\n" + table(numbers, ["key", "seen", "null", *(f"{percent}%" for percent in _PERCENTS)]) + "\n"
    for key, own in scores.items():
        if "shares" in own:
            shares = [*own["shares"].items(), *[("null", own["null"])] * bool(own["null"])]
            yield f"{printable(key)}: " + ", ".join(f"{printable(value, 30)} {share:.1%}" for value, share in shares)
    for reason, example in sorted(examples.items()):
        yield f"\nDropped as {printable(reason)}, for example:\n  {example}"


class SampledCounts:
    """The counts of the sampled batches. These are drawn by bytes of input, so the counts scale by its size."""

    def __init__(self) -> None:
        self._batches: list[tuple[int, Counter[_Key]]] = []
        self.rows_read = 0

    def add(self, result: Result) -> None:
        statistics, rows = result.statistics, result.statistics.rows
        stored = sum(column.data.nbytes for column in result.samples.fields.values())
        stored += sum(cells.codes.nbytes + cells.strings.data.nbytes for cells in result.samples.columns.values())
        stored += len(result.samples) * _BOOKKEEPING_BYTES
        totals = statistics.samples, statistics.tokens, statistics.trained_tokens, stored
        counts: Counter[_Key] = Counter(dict(zip(_TOTALS, totals, strict=True)))
        counts.update(read=rows.read, kept=rows.kept)
        counts.update({("dropped", reason): count for reason, count in rows.dropped.items()})
        counts.update({("bad", reason): count for reason, count in rows.bad.items()})
        self._batches.append((result.input_bytes, counts))
        self.rows_read += rows.read

    def estimate(self, total_bytes: int | None, elapsed_s: float) -> JsonObject:
        """Return the estimates for `total_bytes` of input or, if that is unknown, the counts of what was read."""
        batches = [(size, counts) for size, counts in self._batches if size or not total_bytes]
        weights = [total_bytes / len(batches) / size if total_bytes else 1 for size, _ in batches]
        sums: Counter[_Key] = Counter()
        for weight, (_, counts) in zip(weights, batches, strict=True):
            sums.update({key: weight * count for key, count in counts.items()})
        reasons = sorted(key for key in sums if isinstance(key, tuple))
        fates = {
            fate: {why: round(sums[own, why]) for own, why in reasons if own == fate} for fate in ("dropped", "bad")
        }
        return {
            "rows": {"read": round(sums["read"]), "kept": round(sums["kept"]), **fates},
            **{name: round(sums[name]) for name in _TOTALS},
            "seconds": round(elapsed_s * sum(weights) / max(len(weights), 1), 1),
        }
