"""The rule for boundary tokens."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BoundaryTokens:
    """The ids that an export adds. With `eos_leads`, `bos` is an end token that goes before each sample instead."""

    bos: int | None = None
    eos: int | None = None
    pad: int = 0
    eos_leads: bool = False
