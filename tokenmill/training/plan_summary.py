"""What an export or a mix says when it is planned."""

from collections.abc import Iterator, Sequence

from tokenmill.core.console import warn
from tokenmill.core.export_settings import shares_of
from tokenmill.core.options import JsonObject
from tokenmill.core.phrases import counted, printable
from tokenmill.training.plan.catalog import have_masks
from tokenmill.training.plan.planner import Account
from tokenmill.training.plan.receipt import Receipt
from tokenmill.training.vocabulary import Vocabulary
from tokenmill.writers.formats.format import ExportFormat
from tokenmill.writers.store.parts import StoreParts

_MIX_TOLERANCE = 0.01
_HARMLESS_REPEATS = 4
_FATES = {"split": "split", "truncate": "truncated", "drop": "dropped"}


def summarize(receipt: Receipt, vocabulary: Vocabulary, with_table: bool = False) -> Iterator[str]:
    yield from _boundary_tokens(receipt, vocabulary)
    settings = receipt.settings
    for account in receipt.splits:
        line = f"{counted(account.samples, 'sample')} in {counted(account.rows, 'row')}"
        tokens = account.tokens
        if settings.pack == "best-fit" and settings.seq_len:
            line += f", {(tokens['out'] - tokens['padded']) / (account.rows * settings.seq_len):.2%} full"
        if count := account.overlong_samples:
            line += f"; {count:,} over {settings.seq_len:,} tokens, and {_FATES[settings.overflow]}"
        if account.untrained_segments:
            line += f"; {counted(account.untrained_segments, 'segment')} left out, for having no trained token"
        yield "\n" + (f"{account.split}: {line}" if account.split else line)
        yield (
            "Tokens: {in:,} in + {added:,} added + {padded:,} padded - {cut:,} cut - {left_over:,} left over"
            " = {out:,} out".format_map(tokens)
        )
        if with_table or len(account.mix) > 1 or settings.tokens or settings.source or receipt.after:
            yield _mix_table(account.mix, with_earlier=bool(receipt.after))


def warn_about_plan(receipt: Receipt, stores: Sequence[StoreParts], format: ExportFormat | None = None) -> None:
    """Print the warnings, which even a quiet run does."""
    warnings = [*_about_format(receipt, format, have_masks(stores))] if format else []
    for account in receipt.splits:
        warnings += _about_mix(account, receipt)
        if account.split_conversations:
            warnings.append(
                f"{counted(account.split_conversations, 'conversation')}{_in_split(account)} had to be split, so some "
                "answers are trained without what came before. Use --pack best-fit with --overflow drop or truncate."
            )
    warnings += [*_about_copies(receipt), *_about_phases(receipt)]
    warn(*(f"Warning: {warning}" for warning in warnings))


def some(names: Sequence[str]) -> str:
    return printable(", ".join(names) if len(names) <= 4 else f"{names[0]} and {len(names) - 1:,} more")


def _boundary_tokens(receipt: Receipt, vocabulary: Vocabulary) -> Iterator[str]:
    def named(token: int) -> str:
        text = vocabulary.text_of(token)
        return f"id {token}" if text is None else f"{printable(text)} (id {token})"

    boundaries = receipt.boundary_tokens
    if boundaries.bos is not None:
        yield f"{'End' if boundaries.eos_leads else 'Start'} token, before each sample: {named(boundaries.bos)}"
    if boundaries.eos is not None:
        yield f"End token, after each sample: {named(boundaries.eos)}"
    elif not boundaries.eos_leads:
        yield "No end token was added (see --eos)."
    if any(account.tokens["padded"] for account in receipt.splits):
        yield f"Padding: {named(boundaries.pad)}"


def _about_format(receipt: Receipt, format: ExportFormat, has_masks: bool) -> Iterator[str]:
    if has_masks and not format.keeps_masks:
        yield (
            f"the {format.name} format cannot hold loss masks, so prompts and other untrained tokens will be trained "
            "on. parquet, mindrecord and scatter keep them."
        )
    elif has_masks and format.note_on_masks:
        yield f"the stores have loss masks. {format.note_on_masks}"
    for account in receipt.splits:
        if account.shards < (receipt.settings.shards or 1):
            yield f"there are rows for only {counted(account.shards, 'output file')}{_in_split(account)}."
        repeated = [each["name"] for each in account.mix if each["taken"] > each["available"]]
        if repeated and format.trainer_splits and not account.split:
            yield (
                f"samples of {some(repeated)} are repeated, so a validation set that the trainer cuts from these rows "
                "would overlap its training data. Add --split train=99,val=1, and give the trainer both splits."
            )


def _about_mix(account: Account, receipt: Receipt) -> Iterator[str]:
    """Yield a warning for each store or source that gives less than its weight asks for, or is repeated too often."""
    where, max_repeats = _in_split(account), receipt.settings.max_repeats
    wanted, taken = (sum(each[key] for each in account.mix) for key in ("wanted", "taken"))
    for each in account.mix:
        name = printable(each["name"])
        if each["capped"]:
            yield (
                f"--max-repeats {max_repeats} holds {name} to {each['taken']:,} of {each['wanted']:,} tokens{where}, "
                f"so it is {each['taken'] / taken:.1%} of the mix and not {each['wanted'] / wanted:.1%}."
            )
        elif each["wanted"] - each["taken"] > _MIX_TOLERANCE * each["wanted"]:
            if not each["available"]:
                reason = "none of its samples falls into that split"
            elif each["wanted"] > each["available"] and account.split != receipt.settings.largest_split:
                reason = "it has no more there, and only the largest split repeats samples"
            else:
                reason = "its samples are too long to come closer"
            yield f"{name} gives {each['taken']:,} of {each['wanted']:,} tokens{where}: {reason}."
        repeats = _repeats_so_far(each)
        if repeats > _HARMLESS_REPEATS and each["taken"]:
            earlier = ", with the earlier phases" if each["taken_before"] else ""
            yield (
                f"{name} is repeated {repeats:,.2f} times{earlier}. "
                f"More than {_HARMLESS_REPEATS} repeats teach a model little, and --max-repeats caps them."
            )
    if any(each["capped"] for each in account.mix) and wanted - taken > _MIX_TOLERANCE * wanted:
        yield f"the mix has only {taken:,} of {wanted:,} tokens{where}, since nothing in it may be repeated again."


def _about_copies(receipt: Receipt) -> Iterator[str]:
    """Yield a warning if a store is given twice, since its repeats are then counted as those of two."""
    firsts = {store.checksum: store for store in reversed(receipt.stores)}
    if copies := [store for store in receipt.stores if store.samples and store is not firsts[store.checksum]]:
        yield (
            f"the samples of {some([store.path for store in copies])} are given more than once, and that is not "
            "counted as a repeat. Name a store once, with a weight."
        )


def _about_phases(receipt: Receipt) -> Iterator[str]:
    if not receipt.after:
        return
    earlier = {store.checksum for phase in receipt.after for store in phase.stores}
    new = [store.path for store in receipt.stores if store.checksum not in earlier]
    if len(new) == len(receipt.stores):
        yield "--after changes nothing, since the earlier phases had none of these stores."
    for store in receipt.stores:
        if store.shares_inputs_with:
            yield (
                f"{store.path} is new, so all its samples count as unused. But it shares input files with "
                f"{store.shares_inputs_with} of an earlier phase, whose samples may so be repeated."
            )
    if any(shares_of(phase.settings.split) != shares_of(receipt.settings.split) for phase in receipt.after):
        yield (
            "an earlier phase had another --split, so one phase may train on what another holds out. "
            "Give every phase the same."
        )


def _in_split(account: Account) -> str:
    return f" in {account.split}" if account.split else ""


def _repeats_so_far(ingredient: JsonObject) -> float:
    return (ingredient["taken_before"] + ingredient["taken"]) / (ingredient["available"] or 1)


def _mix_table(mix: list[JsonObject], with_earlier: bool) -> str:
    from tabulate import tabulate

    total = sum(each["taken"] for each in mix)
    table = {
        "from": [printable(each["name"], 40) for each in mix],
        "tokens": [f"{each['available']:,}" for each in mix],
        "taken": [f"{each['taken']:,}" for each in mix],
        "share": [f"{each['taken'] / total:.1%}" for each in mix],
        "repeated": [f"{each['repeats']:.2f}×" for each in mix],
    }
    if with_earlier:
        table["in all phases"] = [f"{_repeats_so_far(each):.2f}×" for each in mix]
    return tabulate(table, "keys", disable_numparse=True, colalign=["left", *["right"] * (len(table) - 1)])
