"""Shows samples and rows: picks some, decodes them, and draws them so that no text can act on a terminal."""

import os
import random
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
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
    start = _spans(tokens[:SHOWN_AT_START], mask[:SHOWN_AT_START], tokenizer)
    end = _spans(tokens[-SHOWN_AT_END:], mask[-SHOWN_AT_END:], tokenizer)
    return [*start, TextSpan("", False, left_out=left_out), *end]


def _spans(tokens: str | list[int], mask: list[int], tokenizer: object) -> list[TextSpan]:
    if isinstance(tokens, str) or not isinstance(tokenizer, Tokenizer):
        texts = tokens if isinstance(tokens, str) else map("{} ".format, tokens)
        runs = groupby(zip(mask, texts, strict=True), itemgetter(0))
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


@dataclass
class Excerpt:
    """Some samples of a store, or rows of a receipt: `indices`, or `count` at random, or else the first three."""

    indices: Sequence[int] = ()
    count: int | None = None
    seed: int = 0
    source: str | None = None  # among whose samples the indices count
    split: str | None = None  # by default the largest
    tokenizer: str | None = None
    whole: bool = False

    def samples(self, store: Store) -> list[JsonObject]:
        indices = self._picked(len(store), "sample") if self.source is None else self._picked_in(store, self.source)
        tokenizer, is_built, samples = tokenizer_of(store, self.tokenizer), not is_glm_store(store.path), []
        for index in indices:
            sample = store[index]
            origin = {key: getattr(store.origin(index), key) for key in ("source", "file", "row")} if is_built else {}
            origin |= {"id": row_id} if (row_id := store.id(index)) is not None else {}
            samples.append({"index": index, **origin, **sample, "spans": decode(sample, tokenizer, self.whole)})
        return samples

    def rows(self, path: Path) -> list[JsonObject]:
        replay = Replay(path)
        receipt = replace(replay.receipt, separate_documents=False)
        names, split = [account.split for account in receipt.splits], self.split or receipt.settings.largest_split
        if split not in names:
            listing = f"Its splits are: {', '.join(map(str, names))}" if names[0] else "Leave out --split"
            raise UsageError(f"{path} has no split {split!r}. {listing}.")
        planner = replay.planner()
        mix = Mix(planner.catalog.stores, receipt, split_plans(planner)[split])
        tokenizer = tokenizer_of(Store(planner.catalog.stores[0].path), self.tokenizer)
        return [self._row(mix, index, tokenizer) for index in self._picked(len(mix), "row")]

    def _row(self, mix: Mix, index: int, tokenizer: Tokenizer | None) -> JsonObject:
        row, segments, end = mix[index], [], 0
        tokens, mask = row["input_ids"].tolist(), (row["labels"] != UNTRAINED_LABEL).astype(int).tolist()
        for origin in mix.origins(index):
            start, end = end, end + origin["length"]
            sample = SampleDict(tokens=tokens[start:end], loss_masks=mask[start:end])
            segments.append({**origin, **sample, "spans": decode(sample, tokenizer, self.whole)})
        return {"index": index, "tokens": tokens, "padding": len(tokens) - end, "origins": segments}

    def _picked(self, total: int, noun: str) -> list[int]:
        if beyond := [index for index in self.indices if not -total <= index < total]:
            raise UsageError(f"There is no {noun} {beyond[0]}: the indices go from 0 to {total - 1:,}.")
        if self.count:
            return sorted(random.Random(self.seed).sample(range(total), min(self.count, total)))
        return [index % total for index in self.indices or range(min(3, total))]

    def _picked_in(self, store: Store, source: str) -> list[int]:
        sources = store.statistics["sources"]
        if source not in sources:
            listing = printable(", ".join(sources), 1000)
            raise UsageError(f"No sample has the source {source!r}. The sources are: {listing}.")
        ranks, positions = self._picked(sources[source]["samples"], "sample"), dict[int, int]()
        passed, number = 0, parts_of(store).head.layout.source_names.index(source)
        for own, origins in parts_of(store).read_origins():
            hits = own.start + np.flatnonzero(origins["source"] == number)
            positions |= {rank: int(hits[rank - passed]) for rank in ranks if 0 <= rank - passed < len(hits)}
            if (passed := passed + len(hits)) > max(ranks):
                break
        return [positions[rank] for rank in ranks]


def heading(described: JsonObject) -> str:
    origin = " ({source}), from {file}, row {row}".format_map(described) if "row" in described else ""
    origin += f", id {described['id']}" if described.get("id") is not None else ""
    return f"Sample {described['index']}{origin}: {size_of(cast(SampleDict, described))}"


def as_json(described: JsonObject) -> JsonObject:
    """Return a sample or a row with its spans as objects, and their text joined."""
    if "origins" in described:
        return {**described, "origins": list(map(as_json, described["origins"]))}
    spans = [{"text": text, "trained": trained, "special": special} for text, trained, special, _ in described["spans"]]
    return {**described, "spans": spans, "text": "".join(span["text"] for span in spans)}


def size_of(sample: SampleDict) -> str:
    unit = "character" if isinstance(sample["tokens"], str) else "token"
    return f"{counted(len(sample['tokens']), unit)}, {sum(sample['loss_masks']):,} trained"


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


def draw_row(row: JsonObject) -> str:
    """Return a row for a terminal, with each segment under its origin."""
    padding = f", and {row['padding']:,} of padding" if row["padding"] else ""
    tokens = counted(len(row["tokens"]) - row["padding"], "token")
    lines = [f"\nRow {row['index']}: {tokens} from {counted(len(row['origins']), 'sample')}{padding}"]
    for segment in row["origins"]:
        start = f", from its token {segment['start']:,}" if segment["start"] else ""
        lines.append(draw(f"{segment['store']}: {heading(segment)}{start}", segment["spans"]))
    return "\n".join(lines)
