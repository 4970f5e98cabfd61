"""The options of `export` and `mix`."""

import math
import operator
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal

from tokenmill.core.conditions import spelled_alike, value_name
from tokenmill.core.errors import UsageError
from tokenmill.core.options import Options, StrPath, argument, option, parse_weights, run_option
from tokenmill.core.settings import parse_shard, quiet_option, switch, where_option, workers_option
from tokenmill.core.urls import local_path

FORMATS = ("megatron", "nanotron", "flat", "llmc", "parquet", "jsonl", "mindrecord", "pickle", "scatter")
MAX_SEQ_LEN = 1 << 30
MAX_SPLITS = 100
_COUNT = re.compile(r"(\d[\d_]*(?:\.\d+)?(?:e\d\d?)?)([kmbgt]?)", re.I)
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


def _parse_stores(words: Sequence[str]) -> object:
    for word in words:
        local_path(word)  # first, or a URL's query would be taken for a weight, and shown
    is_weighted = {"=" in os.path.basename(word) and not os.path.exists(word) for word in words}
    if len(is_weighted) > 1:
        raise ValueError("give every store a weight, or none")
    return parse_weights(words) if True in is_weighted else list(words)


def _parse_split(words: Sequence[str]) -> dict[str, float]:
    return parse_weights(each.strip() for word in words for each in word.split(","))


def _token_option(role: str, flag: str) -> Any:
    text = f"In place of the tokenizer's {role} token. Implies {flag}."
    return option(None, "TEXT|ID", text, parse=lambda word: int(word) if word.isascii() and word.isdigit() else word)


def _stores_argument() -> Any:
    return argument("STORE[=WEIGHT]...", kind=Sequence[str], parse=_parse_stores, is_in_recipe=False)


@dataclass(frozen=True, kw_only=True)
class _RowLayoutOptions(Options):
    """Which samples a plan takes, and how it lays them out in rows."""

    seq_len: int | None = option(None, "N", "The most tokens that a row may have.")
    pack: Literal["concat", "best-fit"] | None = option(
        None, None, "Cut rows from one stream, or fill them with whole samples.  [default: a sample a row]"
    )
    overflow: Literal["split", "truncate", "drop"] | None = option(
        None, None, "The fate of a sample over --seq-len.  [default: split a document, and refuse a conversation]"
    )
    shuffle: bool | None = option(None, None, "Put samples and rows in a random order.  [default: for a weighted mix]")
    seed: int = option(0, "N", "Seeds the shuffle and the mix.")
    split: Mapping[str, float] = option(None, "train=98,val=2", "Hold some samples out.", parse=_parse_split)
    split_by: Literal["text", "prompt", "id"] | None = option(
        None, None, "Samples that share this stay in one split.  [default: prompt, or the text of a document]"
    )
    source: Mapping[str, float] = option(
        None, "NAME=WEIGHT", "Mix these sources by tokens, and leave out the others.", parse=parse_weights
    )
    source_key: str | None = option(None, "KEY[:EDGE,...]", "The stored column whose values --source names.")
    where: Sequence[str] = where_option()
    tokens: int | str | None = option(None, "N", "The mix's size, such as 10B.  [default: all that repeats nothing]")
    max_repeats: int | None = option(None, "N", "Take no sample more than N times, over all phases.", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_whole("seq_len", "seed", "max_repeats")
        self._set("shuffle", None if self.shuffle is None else bool(self.shuffle))
        self._set("tokens", self.token_count)
        self._set("where", spelled_alike(self.where))
        for name in ("split", "source"):
            self._set(name, checked_weights(getattr(self, name) or {}, f"--{name}"))
        if self.source_key:
            self._set("source", {value_name(value): weight for value, weight in self.source.items()})
        if self.seq_len is None and (self.pack or self.overflow not in (None, "split")):
            raise UsageError(f"--{'pack' if self.pack else 'overflow'} needs --seq-len, the length of a row.")
        if self.seq_len is not None and not 1 <= self.seq_len <= MAX_SEQ_LEN:
            raise UsageError(f"--seq-len is from 1 to {MAX_SEQ_LEN:,}.")
        if self.token_count is not None and self.token_count < 1:
            raise UsageError("--tokens must be at least 1.")
        if len(self.split) > MAX_SPLITS or not all(re.fullmatch(r"\w[\w-]*", name) for name in self.split):
            raise UsageError(f"--split takes up to {MAX_SPLITS} names of letters, digits, - and _: they name files.")

    @property
    def token_count(self) -> int | None:
        """The number that a `--tokens` such as 10B stands for."""
        if not isinstance(self.tokens, str):
            return None if self.tokens is None else int(self.tokens)
        if not (match := _COUNT.fullmatch(self.tokens.strip())):
            raise UsageError(f"--tokens is a number such as 500000, 250M, 10B or 1.5T, not {self.tokens!r}.")
        return int(Decimal(match[1].replace("_", "")) * _MULTIPLES[match[2].lower()])

    @property
    def largest_split(self) -> str | None:
        """The one split that may repeat samples. Of equal ones, it is the first that was named."""
        return max(self.split, key=self.split.__getitem__, default=None)


@dataclass(frozen=True, kw_only=True)
class ExportSettings(_RowLayoutOptions):
    """The options that decide a plan, as a receipt records them."""

    shards: int | None = option(None, "N", "Write this many files.", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_whole("shards")


@dataclass(frozen=True, kw_only=True)
class PlanOptions(_RowLayoutOptions):
    """The options that `export` and `mix` share."""

    bos: bool = option(False, None, "Begin each sample with the start token.")
    eos: bool | None = option(None, None, "End each sample with the end token.  [default: where documents are joined]")
    bos_token: str | int | None = _token_option("start", "--bos")
    eos_token: str | int | None = _token_option("end", "--eos")
    after: StrPath | None = run_option(
        None, "RECEIPT", "Go on with the samples that this earlier phase did not use.", kind=str, is_path=True
    )
    after_row: int | None = option(None, "N", "That phase was stopped after N rows.  [default: all]", least=0)
    quiet: bool = quiet_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_whole("after_row")
        if self.after_row is not None and self.after is None:
            raise UsageError("--after-row counts the rows of an earlier phase. Name its receipt with --after.")
        if self.split_by and not (self.split or self.after):
            raise UsageError("--split-by needs --split, as in --split train=98,val=2.")
        if self.bos not in (None, False, True) or self.eos not in (None, False, True):
            raise UsageError("bos and eos are True or False. To name a token, use bos_token or eos_token.")
        if self.eos_token is not None and self.eos is False:
            raise UsageError("Choose one of --eos-token and --no-eos.")

    def boundary(self, role: str) -> bool | str | int | None:
        """Return whether to add the tokenizer's own "bos" or "eos", if that was said, or else the token to add."""
        token = getattr(self, f"{role}_token")
        if token is None:
            return None if getattr(self, role) is None else bool(getattr(self, role))
        return token if isinstance(token, str) else operator.index(token)


@dataclass(frozen=True)
class ExportOptions(PlanOptions, ExportSettings):
    stores: Any = _stores_argument()
    output: StrPath | None = run_option(
        MISSING, "PATH", "A file, a prefix or a folder, by the format.", kind=str, short="-o", is_path=True
    )
    format: str = option(MISSING, "FORMAT", f"One of {', '.join(FORMATS)}.")
    _: KW_ONLY
    shard: str | tuple[int, int] | None = run_option(
        None, "I/N", "Write share I of N of the files, which are N unless --shards says.", kind=str, is_in_recipe=False
    )
    ignore_masks: bool = run_option(False, None, "Train on prompts too, in a format that cannot hold loss masks.")
    workers: int | None = workers_option()
    overwrite: bool = switch("Replace files that no earlier export to -o has written.")
    dry_run: bool = switch("Print the mix table and the counts, and write nothing.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (shard := parse_shard(self.shard)) and self.shards is None:
            self._set("shards", shard[1])


@dataclass(frozen=True)
class MixOptions(PlanOptions):
    stores: Any = _stores_argument()
    _: KW_ONLY
    format: str | None = option(None, None, "Give exactly this format's rows: parquet has no padding.")
    separate_documents: bool = run_option(
        True, None, "Positions restart at each document, whose first token has no label."
    )
    plan_folder: StrPath | None = run_option(None, None, "Where the plan is kept.  [default: the user's cache]")
    receipt: StrPath | None = run_option(
        None, None, "A file to write. If it is there, the mix must be what it records."
    )


def shares_of(weights: Mapping[Any, float]) -> dict[Any, Fraction]:
    """Return exact fractions of the weights as they were written, so that 0.98 and 0.02 act as 98 and 2."""
    exact = {name: Fraction(str(weight)) for name, weight in weights.items()}
    total = sum(exact.values()) or 1
    return {name: weight / total for name, weight in exact.items()}


def checked_weights(weights: Mapping[Any, float], where: str) -> dict[Any, float]:
    """Return weights of any numeric type as a receipt will hold them."""
    if not isinstance(weights, Mapping):
        raise UsageError(f"{where} maps names to weights, as in {{'a': 98, 'b': 2}}, and cannot be {weights!r}.")
    for name, weight in weights.items():
        if not 0 <= weight < math.inf:
            raise UsageError(f"{where} gives {name} the weight {weight}. A weight is a number from 0 up.")
    if weights and not any(weights.values()):
        raise UsageError(f"{where} has no weight above 0.")
    return {name: float(Fraction(str(weight))) for name, weight in weights.items()}
