"""What every way of turning text into ids offers."""

from array import array
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tokenmill.writers.field import Column


class Engine(Protocol):
    """A fast engine raises ValueError for text that it cannot vouch for, and the guard gives that to the reference."""

    name: str
    min_chars: int = 0  # a single text with fewer is done sooner by the reference

    def encode(self, text: str, parse_special: bool) -> bytes | list[int]:
        """The ids with nothing added at either end, as a list or as the bytes of an int32 array."""

    def encode_batch(self, texts: Sequence[str], parse_special: bool) -> Column:
        return Column.of([array("i", self.encode(text, parse_special)) for text in texts], np.int32)
