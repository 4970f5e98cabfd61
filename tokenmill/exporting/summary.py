"""What an export says when it is done."""

import time
from collections.abc import Iterator, Sequence

from tokenmill.core.phrases import counted, printable
from tokenmill.core.settings import JsonObject
from tokenmill.exporting.boundary_tokens import Vocabulary
from tokenmill.writers.export.formats.format import Format
from tokenmill.writers.plan.settings import BoundaryTokens, ExportSettings

_MIX_TOLERANCE = 0.01
_FATES = {"split": "split", "truncate": "truncated", "drop": "dropped"}


def describe_boundary_tokens(boundaries: BoundaryTokens, vocabulary: Vocabulary, report: JsonObject) -> Iterator[str]:
    def named(token: int) -> str:
        text = vocabulary.found_tokens.get(token)
        return f"id {token}" if text is None else f"{printable(text)} (id {token})"

    if boundaries.bos is not None:
        yield f"{'End' if boundaries.eos_leads else 'Start'} token, before each sample: {named(boundaries.bos)}"
    if boundaries.eos is not None:
        yield f"End token, after each sample: {named(boundaries.eos)}"
    elif not boundaries.eos_leads:
        yield "No end token was added (see --eos)."
    if any(account["tokens"]["padded"] for account in report["splits"]):
        yield f"Padding: {named(boundaries.pad)}"


def summarize(report: JsonObject, settings: ExportSettings, started: float) -> Iterator[str]:
    for account in report["splits"]:
        line = f"{counted(account['samples'], 'sample')} in {counted(account['rows'], 'row')}"
        tokens = account["tokens"]
        if settings.pack == "best-fit" and settings.seq_len:
            line += f", {(tokens['out'] - tokens['padded']) / (account['rows'] * settings.seq_len):.2%} full"
        if count := account["overlong_samples"]:
            line += f"; {count:,} over {settings.seq_len:,} tokens, and {_FATES[settings.overflow]}"
        yield "\n" + (f"{account['split']}: {line}" if account["split"] else line)
        yield (
            "Tokens: {in:,} in + {added:,} added + {padded:,} padded - {cut:,} cut - {left_over:,} left over"
            " = {out:,} out".format_map(tokens)
        )
        if len(account["mix"]) > 1 or settings.tokens or settings.source:
            yield _mix_table(account["mix"])
    yield f"\nWrote {_some(report['paths'])} in {time.monotonic() - started:.1f} s."


def warnings(
    report: JsonObject, format: Format, settings: ExportSettings, has_masks: bool, other_splits: Sequence[str]
) -> Iterator[str]:
    if has_masks and not format.keeps_masks:
        yield (
            f"the {format.name} format cannot hold loss masks, so prompts and other untrained tokens will be trained "
            "on. parquet, mindrecord and scatter keep them."
        )
    elif has_masks and format.note_on_masks:
        yield f"the stores have loss masks. {format.note_on_masks}"
    for account in report["splits"]:
        where = f" in {account['split']}" if account["split"] else ""
        if account["shards"] < (settings.shards or 1):
            yield f"there are rows for only {counted(account['shards'], 'output file')}{where}."
        yield from _shortfalls(account, where, may_repeat=account["split"] == settings.largest_split)
        repeated = [each["name"] for each in account["mix"] if each["taken"] > each["available"]]
        if repeated and format.trainer_splits and not account["split"]:
            yield (
                f"samples of {_some(repeated)} are repeated, so a validation set that the trainer cuts from these rows "
                "would overlap its training data. Add --split train=99,val=1, and give the trainer both splits."
            )
    if other_splits:
        yield (
            f"this export did not write {_some(other_splits)}. A split of an earlier export may share samples with "
            "the new ones: remove it, or name it in --split."
        )


def _shortfalls(account: JsonObject, where: str, may_repeat: bool) -> Iterator[str]:
    """Yield a warning for each store or source that gives fewer tokens than its weight asks for."""
    for each in account["mix"]:
        if each["wanted"] - each["taken"] > _MIX_TOLERANCE * each["wanted"]:
            if not each["available"]:
                reason = "none of its samples falls into that split"
            elif each["wanted"] > each["available"] and not may_repeat:
                reason = "it has no more there, and only the largest split repeats samples"
            else:
                reason = "its samples are too long to come closer"
            yield f"{printable(each['name'])} gives {each['taken']:,} of {each['wanted']:,} tokens{where}: {reason}."


def _some(names: Sequence[str]) -> str:
    return printable(", ".join(names) if len(names) <= 4 else f"{names[0]} and {len(names) - 1:,} more")


def _mix_table(mix: list[JsonObject]) -> str:
    from tabulate import tabulate

    total = sum(each["taken"] for each in mix)
    body = [
        [
            printable(each["name"], 40),
            *(f"{each[key]:,}" for key in ("available", "taken")),
            f"{each['taken'] / total:.1%}",
            f"{each['repeats']:.2f}×",
        ]
        for each in mix
    ]
    headers = ["from", "tokens", "taken", "share", "repeated"]
    return tabulate(body, headers, disable_numparse=True, colalign=["left", *["right"] * 4])
