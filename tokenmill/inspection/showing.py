"""Shows samples and rows: picks some, decodes them, and draws them so that no text can act on a terminal."""

import os
import random
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, cast

import click
import numpy as np
from msgspec.structs import replace

from tokenmill.core.errors import UsageError
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import counted, printable
from tokenmill.core.samples import UNTRAINED_LABEL, SampleDict
from tokenmill.training.dataset import Mix
from tokenmill.training.plan.saving import split_plans
from tokenmill.training.plan.usage import Replay
from tokenmill.workers.tokenizers.loading import load_tokenizer
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.store.folder import is_glm_store
from tokenmill.writers.store.parts import StoreParts
from tokenmill.writers.store.store import Store, parts_of

SHOWN_AT_START, SHOWN_AT_END = 400, 150

_BRACKETS = re.compile("[⟦⟧⟨⟩]")
_GUTTER = "│ "
LEGEND = ", ".join(
    [click.style("⟦trained⟧", fg="green"), click.style("not trained", dim=True), click.style("⟨special⟩", bold=True)]
)


class TextSpan(NamedTuple):
    """Some decoded tokens. A span that stands for `left_out` tokens has no text."""

    text: str
    trained: bool
    special: bool = False
    left_out: int = 0


def tokenizer_of(store: Store, name: str | None = None) -> Tokenizer | None:
    """Load the store's own copy of its tokenizer, unless another is named."""
    whole = None if is_glm_store(store.path) else StoreParts(store.path)
    path = name or (whole and whole.tokenizer_path)
    tokenizer = load_tokenizer(path, engine="reference") if path else None
    own = whole and whole.head.identity.tokenizer
    if name and tokenizer and own and own.file and own.fingerprint != tokenizer.reference.fingerprint:
        raise UsageError(f"The store was built with {printable(own.name)}, and {name} has other ids. Leave out -t.")
    return tokenizer


def decode(sample: SampleDict, tokenizer: object, whole: bool) -> list[TextSpan]:
    """Decode a sample, without the middle of a long one unless `whole`. With no tokenizer of ours, show the ids."""
    tokens, mask = sample["tokens"], sample["loss_masks"]
    left_out = len(tokens) - SHOWN_AT_START - SHOWN_AT_END
    if whole or left_out < SHOWN_AT_END:
        return _spans(tokens, mask, tokenizer)
    start, end = (
        _spans(tokens[part], mask[part], tokenizer) for part in (slice(SHOWN_AT_START), slice(-SHOWN_AT_END, None))
    )
    return [*start, TextSpan("", False, left_out=left_out), *end]


def _spans(tokens: str | list[int], mask: list[int], tokenizer: object) -> list[TextSpan]:
    if isinstance(tokens, str) or not isinstance(tokenizer, Tokenizer):
        runs = groupby(
            zip(mask, tokens if isinstance(tokens, str) else map("{} ".format, tokens), strict=True), itemgetter(0)
        )
        return [TextSpan("".join(text for _, text in run), bool(trained)) for trained, run in runs]
    special_ids = set(tokenizer.reference.special_tokens.values())
    is_special = (token in special_ids or token >= len(tokenizer) for token in tokens)
    spans: list[TextSpan] = []
    end = 0
    for (trained, special), run in groupby(zip(map(bool, mask), is_special, strict=True)):
        start, end = end, end + len(list(run))
        if special:
            spans += [TextSpan(_name(tokenizer, token), trained, True) for token in tokens[start:end]]
        else:
            before = tokens[start - 1 : start] if spans and not spans[-1].special else []
            spans.append(TextSpan(_text_after(before, tokens[start:end], tokenizer), trained))
    return spans


def _text_after(before: list[int], ids: list[int], tokenizer: Tokenizer) -> str:
    """Decode ids after their predecessor. Alone, they would lose the space that goes with their first token."""
    text, lead = tokenizer.DecodeIds(before + ids), tokenizer.DecodeIds(before)
    return text[len(lead) :] if text.startswith(lead) else tokenizer.DecodeIds(ids)


def _name(tokenizer: Tokenizer, token: int) -> str:
    try:
        return tokenizer.IdToToken(token)
    except KeyError:
        return f"id {token}"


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
    passed, number = 0, parts_of(store).head.layout.source_names.index(source)
    for own, origins in parts_of(store).read_origins():
        hits = np.flatnonzero(origins["source"] == number)
        yield from ((rank, own.start + int(hits[rank - passed])) for rank in ranks if 0 <= rank - passed < len(hits))
        if (passed := passed + len(hits)) > ranks[-1]:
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


def is_receipt(path: Path) -> bool:
    return path.is_file() or path.suffix == ".json"


class ReceiptRows:
    """The rows of one split of a receipt, by default its largest."""

    def __init__(self, path: Path, split: str | None, tokenizer: str | None) -> None:
        replay = Replay(path)
        receipt = replay.receipt
        names = [account.split for account in receipt.splits]
        split = split or receipt.settings.largest_split
        if split not in names:
            listing = f"Its splits are: {', '.join(map(str, names))}" if names[0] else "Leave out --split"
            raise UsageError(f"{path} has no split {split!r}. {listing}.")
        planner = replay.planner()
        stores = planner.catalog.stores
        self._rows = Mix(stores, replace(receipt, separate_documents=False), split_plans(planner)[split])
        self._tokenizer = tokenizer_of(Store(stores[0].path), tokenizer)

    def pick(self, indices: Sequence[int], count: int, seed: int | None) -> list[int]:
        return pick_ranks(len(self._rows), indices, count, seed, "row")

    def describe(self, index: int, whole: bool) -> JsonObject:
        row, segments, end = self._rows[index], [], 0
        for origin in self._rows.origins(index):
            start, end = end, end + origin["length"]
            trained = row["labels"][start:end] != UNTRAINED_LABEL
            sample = SampleDict(tokens=row["input_ids"][start:end].tolist(), loss_masks=trained.astype(int).tolist())
            segments.append({**origin, **sample, "spans": decode(sample, self._tokenizer, whole)})
        tokens = row["input_ids"].tolist()
        return {"index": index, "tokens": tokens, "padding": len(tokens) - end, "origins": segments}


def draw_row(row: JsonObject) -> str:
    """Return a row for a terminal, with each segment under its origin."""
    padding = f", and {row['padding']:,} of padding" if row["padding"] else ""
    tokens = counted(len(row["tokens"]) - row["padding"], "token")
    lines = [f"\nRow {row['index']}: {tokens} from {counted(len(row['origins']), 'sample')}{padding}"]
    for segment in row["origins"]:
        start = f", from its token {segment['start']:,}" if segment["start"] else ""
        lines.append(draw(f"{segment['store']}: {heading(segment)}{start}", segment["spans"]))
    return "\n".join(lines)
