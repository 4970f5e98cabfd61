"""`export`."""

import operator
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from tokenmill.core.console import Progress, say
from tokenmill.core.errors import UsageError, writing
from tokenmill.exporting.boundary_tokens import Vocabulary, choose_marks
from tokenmill.exporting.summary import describe_marks, summarize, warnings
from tokenmill.writers.export.exporter import Export
from tokenmill.writers.export.formats import find_format
from tokenmill.writers.export.formats.format import Format
from tokenmill.writers.plan.catalog import common_tokenizer
from tokenmill.writers.plan.settings import ExportSettings, Marks, Overflow, Pack, check_weights
from tokenmill.writers.store.parts import StoreParts
from tokenmill.writers.store.store import StoreLike, open_all

_COUNT = re.compile(r"(\d[\d_]*(?:\.\d+)?(?:e\d\d?)?)([kmbgt]?)", re.I)
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


def export(
    stores: StoreLike | Iterable[StoreLike] | Mapping[Any, float],
    output: str | os.PathLike[str],
    format: str,
    *,
    bos: bool = False,
    eos: bool | None = None,
    bos_token: str | int | None = None,
    eos_token: str | int | None = None,
    seq_len: int | None = None,
    pack: Pack | None = None,
    overflow: Overflow = "split",
    shuffle: bool = False,
    seed: int = 0,
    split: Mapping[str, float] | None = None,
    source: Mapping[str, float] | None = None,
    tokens: int | str | None = None,
    shards: int | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Write stores in a trainer's format, and return the accounts that `tokenmill export --json` prints.

    `stores` is one, a list, or a mapping from each to its weight. `bos_token` and `eos_token` may be ids.
    Every keyword means what the flag of its name does in `tokenmill export --help`.
    """
    if bos not in (None, False, True) or eos not in (None, False, True):
        raise UsageError("bos and eos are True or False. To name a token, use bos_token or eos_token.")
    seq_len, shards = (None if count is None else operator.index(count) for count in (seq_len, shards))
    settings = ExportSettings(
        seq_len, pack, overflow, shuffle, operator.index(seed), split or {}, source or {}, _count(tokens), shards
    )
    weights = None
    if isinstance(stores, Mapping):
        if source:
            raise UsageError("Give weights to the stores or to their sources, not to both.")
        check_weights(stores, "The mix")
        weights = list(stores.values())
    if eos_token is not None and eos is False:
        raise UsageError("Choose one of --eos-token and --no-eos.")
    eos = eos_token is not None or eos
    layout = find_format(format)
    layout.check(settings, eos)
    if os.fspath(output).endswith("/") and not layout.is_folder(shards is not None):
        raise UsageError(f"-o {output} is a folder, and {format} writes files. Name them, as in {output}train.")

    opened = open_all(stores)
    vocabulary = Vocabulary(common_tokenizer(opened), opened[0].tokenizer_path)
    marks = choose_marks(
        vocabulary,
        bos=bos_token if bos_token is not None else bool(bos),
        eos=eos_token if eos_token is not None else bool(eos),
        pads=layout.pads and pack == "best-fit",
        eos_leads=layout.eos_leads,
    )
    return run_export(opened, weights, Path(output), layout, settings, marks, vocabulary, quiet)


def run_export(
    stores: Sequence[StoreParts],
    weights: Sequence[float] | None,
    output: Path,
    format: Format,
    settings: ExportSettings,
    marks: Marks,
    vocabulary: Vocabulary,
    quiet: bool = False,
) -> dict[str, Any]:
    started = time.monotonic()
    output = output.resolve() if output.is_symlink() else output
    if output.name in ("", ".."):
        raise UsageError(f"-o {output} has no name for the export. Give one, as in {output / 'train'}.")
    for store in stores:
        if output.resolve().parent.is_relative_to(store.path.resolve()):
            raise UsageError(f"{output} lies in the store {store.path}. Choose another -o.")
    planned = Export(stores, weights, format, settings, marks)
    progress = Progress(planned.tokens_to_move * 4, 0, quiet)
    with writing(output, "export again"), progress:
        report = planned.write(output, lambda tokens: progress.advance(tokens * 4, 0))
    report = {"format": format.name, "bos": marks.bos, "eos": marks.eos, **report}
    if not quiet:
        say("\n".join([*describe_marks(marks, vocabulary, report), *summarize(report, settings, started)]))
    for warning in warnings(report, format, settings, planned.has_masks):
        say(f"Warning: {warning}")
    return report


def _count(tokens: int | str | None) -> int | None:
    if not isinstance(tokens, str):
        return None if tokens is None else int(tokens)
    if not (match := _COUNT.fullmatch(tokens.strip())):
        raise UsageError(f"--tokens is a number such as 500000, 250M, 10B or 1.5T, not {tokens!r}.")
    return int(Decimal(match[1].replace("_", "")) * _MULTIPLES[match[2].lower()])
