"""What an export is asked to do, apart from its stores and its format."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal

from tokenmill.core.errors import UsageError

Pack = Literal["concat", "best-fit"]
Overflow = Literal["split", "truncate", "drop"]

MAX_SEQ_LEN = 1 << 30
MAX_SPLITS = 100
_COUNT = re.compile(r"(\d[\d_]*(?:\.\d+)?(?:e\d\d?)?)([kmbgt]?)", re.I)
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


@dataclass(frozen=True)
class BoundaryTokens:
    """The ids that an export adds. With `eos_leads`, `bos` is an end token that goes before each sample instead."""

    bos: int | None = None
    eos: int | None = None
    pad: int = 0
    eos_leads: bool = False


@dataclass(frozen=True)
class ExportSettings:
    """The settings of an export. Each is a flag of `tokenmill export`."""

    seq_len: int | None = None
    pack: Pack | None = None
    overflow: Overflow = "split"
    shuffle: bool = False
    seed: int = 0
    split: Mapping[str, float] = field(default_factory=dict)
    source: Mapping[str, float] = field(default_factory=dict)
    tokens: int | None = None
    shards: int | None = None
    max_repeats: int | None = None

    def __post_init__(self) -> None:
        if self.pack not in (None, "concat", "best-fit"):
            raise UsageError(f"pack is 'concat' or 'best-fit', not {self.pack!r}.")
        if self.overflow not in ("split", "truncate", "drop"):
            raise UsageError(f"overflow is 'split', 'truncate' or 'drop', not {self.overflow!r}.")
        if self.seq_len is None and (self.pack or self.overflow != "split"):
            raise UsageError(f"--{'pack' if self.pack else 'overflow'} needs --seq-len, the length of a row.")
        if self.seq_len is not None and not 1 <= self.seq_len <= MAX_SEQ_LEN:
            raise UsageError(f"--seq-len is from 1 to {MAX_SEQ_LEN:,}.")
        for flag, count in [("tokens", self.tokens), ("shards", self.shards)]:
            if count is not None and count < 1:
                raise UsageError(f"--{flag} must be at least 1.")
        if self.max_repeats is not None and self.max_repeats < 1:
            raise UsageError("--max-repeats is how often a sample may be taken, so the least is 1.")
        check_weights(self.source, "--source")
        check_weights(self.split, "--split")
        if len(self.split) > MAX_SPLITS or not all(re.fullmatch(r"\w[\w-]*", name) for name in self.split):
            raise UsageError(f"--split takes up to {MAX_SPLITS} names of letters, digits, - and _: they name files.")

    @property
    def largest_split(self) -> str | None:
        """The one split that may repeat samples. Of equal ones, it is the first that was named."""
        return max(self.split, key=self.split.__getitem__, default=None)


def shares_of(weights: Mapping[Any, float]) -> dict[Any, Fraction]:
    """Return exact fractions of the weights as they were written, so that 0.98 and 0.02 act as 98 and 2."""
    exact = {name: Fraction(str(weight)) for name, weight in weights.items()}
    total = sum(exact.values()) or 1
    return {name: weight / total for name, weight in exact.items()}


def check_weights(weights: Mapping[str, float], where: str) -> None:
    if not isinstance(weights, Mapping):
        raise UsageError(f"{where} maps names to weights, as in {{'a': 98, 'b': 2}}, and cannot be {weights!r}.")
    for name, weight in weights.items():
        if not 0 <= weight < math.inf:
            raise UsageError(f"{where} gives {name} the weight {weight}. A weight is a number from 0 up.")
    if weights and not any(weights.values()):
        raise UsageError(f"{where} has no weight above 0.")


def token_count(tokens: int | str | None) -> int | None:
    """Return the number that a `--tokens` such as 10B stands for."""
    if not isinstance(tokens, str):
        return None if tokens is None else int(tokens)
    match = _COUNT.fullmatch(tokens.strip())
    if not match:
        raise UsageError(f"--tokens is a number such as 500000, 250M, 10B or 1.5T, not {tokens!r}.")
    return int(Decimal(match[1].replace("_", "")) * _MULTIPLES[match[2].lower()])
