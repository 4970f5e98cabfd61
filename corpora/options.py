"""The settings that decide which samples a corpus gives."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import date
from typing import Any

from tokenmill.workers.ledger import Tolerance
from tokenmill.writers.errors import UsageError


@dataclass(frozen=True)
class Options:
    """Each is a flag of `tokenmill build`, and a keyword of `build`, `stream` and a reader's constructor."""

    text_key: str | None = None
    source_key: str | None = None
    sample: Mapping[str, float] = field(default_factory=dict)
    min_tokens: int = 0
    max_tokens: int | None = None
    seed: int = 0
    lang: str | None = None
    lang_model: str | None = None
    lang_chars: int | None = None
    chat_template: Any = None
    chat_date: str | None = None
    train_on: str | None = None
    encoding: str | None = None
    max_row_mb: float = 64
    max_bad_rows: int | str = 0
    skip_bad_files: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.sample, Mapping):
            raise UsageError(f"sample maps sources to rates, as in {{'ArXiv': 0.5}}, and cannot be {self.sample!r}.")
        for source, rate in self.sample.items():
            if not 0 <= rate <= 1:
                raise UsageError(f"--sample {source}={rate}: a rate is the share of rows to keep, from 0 to 1.")
        if self.min_tokens < 0:
            raise UsageError("--min-tokens cannot be negative.")
        if self.max_tokens is not None and self.max_tokens < max(self.min_tokens, 1):
            raise UsageError("--max-tokens must be at least 1, and at least --min-tokens.")
        if self.train_on not in (None, "assistant", "last"):
            raise UsageError(f"train_on is 'assistant' or 'last', not {self.train_on!r}.")
        try:
            date.fromisoformat(self.chat_date or "2000-01-01")
        except (TypeError, ValueError):
            raise UsageError(f"--chat-date is a day such as 2025-07-26, not {self.chat_date!r}.") from None
        if self.lang_chars is not None and self.lang_chars < 1:
            raise UsageError("--lang-chars must be at least 1.")
        if not 0 < self.max_row_mb < 2048:
            raise UsageError("--max-row-mb is over 0 and under 2048.")
        if not re.fullmatch(r"\d+|\d*\.?\d+%|all", str(self.max_bad_rows)):
            raise UsageError(f"--max-bad-rows is a number, a share such as 0.1%, or all; not {self.max_bad_rows!r}.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"There is no encoding {self.encoding!r}. Try a name such as utf-16 or gb18030.") from None

    @property
    def max_row_bytes(self) -> int:
        return int(self.max_row_mb * 2**20)

    @property
    def tolerance(self) -> Tolerance:
        limit = str(self.max_bad_rows)
        percent = float(limit[:-1]) if limit.endswith("%") else 100
        rows = int(limit) if limit.isdigit() else math.inf if percent else 0
        return Tolerance(rows, percent, self.skip_bad_files)


OPTION_NAMES = frozenset(option.name for option in fields(Options))
