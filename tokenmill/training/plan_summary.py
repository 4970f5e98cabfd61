"""What an export or a mix says when it is planned."""

from collections.abc import Iterator

from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import counted, printable, table
from tokenmill.training.plan.receipt import Receipt
from tokenmill.training.request import Vocabulary

_FATES = {"split": "split", "truncate": "truncated", "drop": "dropped"}


def summarize(receipt: Receipt, vocabulary: Vocabulary, with_table: bool = False) -> Iterator[str]:
    yield from _boundary_tokens(receipt, vocabulary)
    settings = receipt.settings
    if settings.where:
        yield f"Only the samples that meet: {printable(' and '.join(settings.where))}"
    for account in receipt.splits:
        line = f"{counted(account.samples, 'sample')} in {counted(account.rows, 'row')}"
        tokens = account.tokens
        if settings.pack == "best-fit" and settings.seq_len:
            line += f", {(tokens['out'] - tokens['padded']) / (account.rows * settings.seq_len):.2%} full"
        if count := account.overlong_samples:
            line += f"; {count:,} over {settings.seq_len:,} tokens, and {_FATES[settings.overflow or 'split']}"
        if account.untrained_segments:
            line += f"; {counted(account.untrained_segments, 'segment')} left out, for having no trained token"
        if account.split_conversations:
            line += f"; {counted(account.split_conversations, 'conversation')} split"
        if account.shards < (settings.shards or 1):
            line += f"; enough for only {counted(account.shards, 'file')}"
        yield "\n" + (f"{account.split}: {line}" if account.split else line)
        yield (
            "Tokens: {in:,} in + {added:,} added + {padded:,} padded - {cut:,} cut - {left_over:,} left over"
            " = {out:,} out".format_map(tokens)
        )
        if with_table or len(account.mix) > 1 or settings.tokens or settings.source or receipt.after:
            yield _mix_table(account.mix, with_earlier=bool(receipt.after))


def _boundary_tokens(receipt: Receipt, vocabulary: Vocabulary) -> Iterator[str]:
    def named(token: int) -> str:
        text = vocabulary.text_of(token)
        return f"id {token}" if text is None else f"{printable(text)} (id {token})"

    boundaries = receipt.boundary_tokens
    if boundaries.bos is not None:
        yield f"{'End' if boundaries.eos_leads else 'Start'} token, before each sample: {named(boundaries.bos)}"
    if boundaries.eos is not None:
        each = "document" if boundaries.spares_conversations else "sample"
        yield f"End token, after each {each}: {named(boundaries.eos)}"
    elif not boundaries.eos_leads:
        yield "No end token was added (see --eos)."
    if any(account.tokens["padded"] for account in receipt.splits):
        yield f"Padding: {named(boundaries.pad)}"


def _mix_table(mix: list[JsonObject], with_earlier: bool) -> str:
    total = sum(each["taken"] for each in mix)
    columns = {
        "from": [printable(each["name"], 40) for each in mix],
        "tokens": [f"{each['available']:,}" for each in mix],
        "wanted": [f"{each['wanted']:,}" for each in mix],
        "taken": [f"{each['taken']:,}" for each in mix],
        "share": [f"{each['taken'] / (total or 1):.1%}" for each in mix],
        "repeated": [f"{each['repeats']:.2f}×{' (capped)' * each['capped']}" for each in mix],
    }
    if with_earlier:
        columns["in all phases"] = [
            f"{(each['taken_before'] + each['taken']) / (each['available'] or 1):.2f}×" for each in mix
        ]
    return table(list(zip(*columns.values(), strict=True)), list(columns))
