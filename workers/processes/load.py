"""How busy each stage of a run was, and so which one held it back."""

import time
from typing import NamedTuple

_VERDICTS = {
    "reading": "Reading held the run back: more cores would not help, but more files or a faster source might.",
    "workers": "The workers held the run back: more cores would help.",
    "writing": "Writing held the run back: more cores would not help, but a faster disk or --dtype uint16 might.",
}


class Stopwatch:
    """Adds up the time spent in its `with` blocks."""

    seconds = 0.0

    def __enter__(self) -> "Stopwatch":
        self._started = time.monotonic()
        return self

    def __exit__(self, *exception: object) -> None:
        self.seconds += time.monotonic() - self._started


class Load(NamedTuple):
    """The share of the run's time in which each stage had work, and was not waiting for another."""

    reading: float
    workers: float
    writing: float

    def describe(self) -> str:
        shares = self._asdict()
        busy = ", ".join(f"{stage} {share:.0%}" for stage, share in shares.items())
        return f"Busy: {busy}. {_VERDICTS[max(shares, key=shares.__getitem__)]}"
