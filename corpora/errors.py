"""Why a row, or the rest of a file, cannot be used."""

from typing import NamedTuple

_KEPT_OF_A_LARGE_ROW_BYTES = 1000


class BadRow(Exception):
    """Raised while a row is handled. `reason` is the name that it is counted under."""

    def __init__(self, reason: str, problem: str) -> None:
        super().__init__(reason, problem)
        self.reason = reason
        self.problem = problem

    def __str__(self) -> str:
        return self.problem


class Unreadable(NamedTuple):
    """Stands in a piece for a row that was found to be bad before parsing."""

    reason: str
    problem: str
    content: bytes

    @classmethod
    def too_large(cls, content: bytes, max_row_bytes: int) -> "Unreadable":
        problem = f"it is over {max_row_bytes / 2**20:g} MB. If it really is one document, raise --max-row-mb."
        return cls("too_large", problem, content[:_KEPT_OF_A_LARGE_ROW_BYTES])


class Malformed(Exception):
    """The file is not what its beginning promised."""
