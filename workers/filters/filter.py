"""What every filter has: its timing within a batch, and the reason under which its drops are counted."""

from enum import Enum, auto
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tokenmill.workers.candidates import Candidates


class Timing(Enum):
    """When a filter runs. The cheapest come first, so that the dearer steps see fewer samples."""

    TEXT = auto()  # before encoding
    TOKENS = auto()
    LANGUAGE = auto()  # last, since fastText is several times slower than the tokenizer


class Filter(Protocol):
    timing: Timing
    reason: str

    def keeps(self, candidates: Candidates) -> NDArray[np.bool_]:
        """Tell which of a batch's samples stay."""
