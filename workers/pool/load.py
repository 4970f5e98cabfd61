"""How busy each stage of a run was, and so which one held it back."""

import operator
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_SCHEDULER_TIMES = Path("/proc/thread-self/schedstat")
_VERDICTS = {
    "reading": "Reading held the run back: smaller compressed files, or several shards at once, would help.",
    "workers": "The workers held the run back: more cores would help.",
    "writing": "Writing held the run back: more cores would not help, but a faster disk or several shards might.",
}
_NO_VERDICT = "No stage held the run back: there were too few batches to keep them all at work."
_MIN_SHARE = 0.55


class Activity:
    """A clock of how long this thread has had work. Each wait for another stage goes inside `idle`."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._began = _clocks()
        self._idle_s = 0.0

    @contextmanager
    def idle(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._idle_s += time.monotonic() - started

    @property
    def busy_s(self) -> float:
        """The seconds of work. Waiting for a core is left out, or a lack of cores would look like a slow stage."""
        elapsed_s, running_s, queued_s = map(operator.sub, _clocks(), self._began)
        return max(running_s, elapsed_s - self._idle_s - queued_s)


def _clocks() -> tuple[float, float, float]:
    queued_ns = int(_SCHEDULER_TIMES.read_bytes().split()[1]) if _SCHEDULER_TIMES.exists() else 0
    return time.monotonic(), time.thread_time(), queued_ns / 1e9


class Load(NamedTuple):
    """The fraction of the run's time in which each stage had work, and was not waiting for another."""

    reading: float
    workers: float
    writing: float

    def describe(self) -> str:
        shares = self._asdict()
        busy = ", ".join(f"{stage} {share:.0%}" for stage, share in shares.items())
        verdict = _VERDICTS[max(shares, key=shares.__getitem__)] if max(self) >= _MIN_SHARE else _NO_VERDICT
        return f"Busy: {busy}. {verdict}"
