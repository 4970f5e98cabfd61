"""Picks some of a store's samples, describes them, and draws them so that no text can act on a terminal."""

import os
import random
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import click
import numpy as np

from tokenmill.core.errors import UsageError
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import counted, printable
from tokenmill.core.samples import SampleDict
from tokenmill.inspection.decoding import TextSpan, decode
from tokenmill.writers.store.folder import is_glm_store
from tokenmill.writers.store.parts import StoreParts
from tokenmill.writers.store.store import Store

_BRACKETS = re.compile("[⟦⟧⟨⟩]")
_GUTTER = "│ "
LEGEND = ", ".join(
    [click.style("⟦trained⟧", fg="green"), click.style("not trained", dim=True), click.style("⟨special⟩", bold=True)]
)


def pick(store: Store, source: str | None, indices: Sequence[int], count: int, seed: int | None) -> list[int]:
    """Return `indices`, or the first `count`, or with a `seed` that many at random; all within `source`, if given."""
    total = len(store)
    if source is not None:
        sources = store.statistics["sources"]
        if source not in sources:
            listing = printable(", ".join(sources), 1000)
            raise UsageError(f"No sample has the source {source!r}. The sources are: {listing}.")
        total = sources[source]["samples"]
    ranks = pick_ranks(total, indices, count, seed, "sample")
    if source is None:
        return ranks
    positions = dict(_positions_in_source(store, source, sorted(set(ranks))))
    return [positions[rank] for rank in ranks]


def pick_ranks(total: int, indices: Sequence[int], count: int, seed: int | None, noun: str) -> list[int]:
    beyond = [index for index in indices if not -total <= index < total]
    if beyond:
        raise UsageError(f"There is no {noun} {beyond[0]}: the indices go from 0 to {total - 1:,}.")
    count = min(count, total)
    ranks = indices or (range(count) if seed is None else sorted(random.Random(seed).sample(range(total), count)))
    return [rank % total for rank in ranks]


def describe(store: Store, index: int, tokenizer: object, whole: bool) -> JsonObject:
    sample, is_built = store[index], not is_glm_store(store.path)
    origin = {key: getattr(store.origin(index), key) for key in ("source", "file", "row")} if is_built else {}
    origin |= {"id": row_id} if (row_id := store.id(index)) is not None else {}
    return {"index": index, **origin, **sample, "spans": decode(sample, tokenizer, whole)}


def heading(described: JsonObject) -> str:
    origin = " ({source}), from {file}, row {row}".format_map(described) if "row" in described else ""
    origin += f", id {described['id']}" if described.get("id") is not None else ""
    return f"Sample {described['index']}{origin}: {size_of(cast(SampleDict, described))}"


def as_json(described: JsonObject) -> JsonObject:
    """Return a description with its spans as objects, and their text joined."""
    spans = [{"text": text, "trained": trained, "special": special} for text, trained, special, _ in described["spans"]]
    return {**described, "spans": spans, "text": "".join(span["text"] for span in spans)}


def size_of(sample: SampleDict) -> str:
    unit = "character" if isinstance(sample["tokens"], str) else "token"
    return f"{counted(len(sample['tokens']), unit)}, {sum(sample['loss_masks']):,} trained"


def _positions_in_source(store: Store, source: str, ranks: list[int]) -> Iterator[tuple[int, int]]:
    part_start = passed = 0
    for part in StoreParts(store.path).parts:
        start, part_start, names = part_start, part_start + len(part), part.head.layout.source_names
        for origins in part.read_origins() if source in names else ():
            hits = np.flatnonzero(origins["source"] == names.index(source))
            yield from ((rank, start + int(hits[rank - passed])) for rank in ranks if 0 <= rank - passed < len(hits))
            start, passed = start + len(origins), passed + len(hits)
            if passed > ranks[-1]:
                return


def wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def draw(heading: str, spans: Iterable[TextSpan]) -> str:
    """Return a sample with both colours and brackets, so that it can be read without the colours too."""
    body, in_trained = "", False
    for span in [*spans, TextSpan("", False)]:
        if span.trained != in_trained:
            body += click.style("⟦" if span.trained else "⟧", fg="green")
            in_trained = span.trained
        lines = [_BRACKETS.sub(lambda match: ascii(match[0])[1:-1], printable(line)) for line in span.text.split("\n")]
        if span.special:
            lines = ["⟨" + "\\n".join(lines) + "⟩"]
        elif span.left_out:
            lines = [f"⟨… {span.left_out:,} more …⟩"]
        colour, dim, bold = "green" if span.trained else None, not span.trained or None, span.special or None
        body += f"\n{_GUTTER}".join(line and click.style(line, fg=colour, dim=dim, bold=bold) for line in lines)
    return f"\n{click.style(printable(heading), bold=True)}\n{_GUTTER}{body}"
