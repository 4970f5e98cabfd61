"""The settings that decide which samples a corpus gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tokenmill.writers.errors import UsageError


@dataclass(frozen=True)
class Options:
    """Each is a flag of `tokenmill build`, and a keyword of `build`, `stream` and a reader's constructor."""

    text_key: str | None = None
    source_key: str | None = None
    sample: Mapping[str, float] = field(default_factory=dict)
    min_tokens: int = 0
    seed: int = 0
    lang: str | None = None
    lang_model: str | None = None

    def __post_init__(self) -> None:
        for source, rate in self.sample.items():
            if not 0 <= rate <= 1:
                raise UsageError(f"--sample {source}={rate}: a rate is the share of rows to keep, from 0 to 1.")
        if self.min_tokens < 0:
            raise UsageError("--min-tokens cannot be negative.")
