"""Describes the rows of an export or a mix, from its receipt and its stores."""

from collections.abc import Sequence
from pathlib import Path

from tokenmill.core.errors import UsageError
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import counted
from tokenmill.core.samples import UNTRAINED_LABEL, SampleDict
from tokenmill.inspection import picking
from tokenmill.inspection.decoding import decode, tokenizer_of
from tokenmill.inspection.picking import heading, pick_ranks
from tokenmill.training.dataset import Mix
from tokenmill.training.plan.replay import Replay
from tokenmill.training.plan.saving import split_plans
from tokenmill.writers.store.store import Store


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
        planner, number = replay.planner(), names.index(split)
        stores, plan = planner.catalog.stores, split_plans(planner)[number]
        self._rows = Mix(stores, receipt, receipt.splits[number], plan, separate_documents=False)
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
        return {
            "index": index,
            "tokens": row["input_ids"].tolist(),
            "padding": len(row["input_ids"]) - end,
            "origins": segments,
        }


def draw(row: JsonObject) -> str:
    """Return a row for a terminal, with each segment under its origin."""
    padding = f", and {row['padding']:,} of padding" if row["padding"] else ""
    tokens = counted(len(row["tokens"]) - row["padding"], "token")
    lines = [f"\nRow {row['index']}: {tokens} from {counted(len(row['origins']), 'sample')}{padding}"]
    for segment in row["origins"]:
        start = f", from its token {segment['start']:,}" if segment["start"] else ""
        lines.append(picking.draw(f"{segment['store']}: {heading(segment)}{start}", segment["spans"]))
    return "\n".join(lines)
