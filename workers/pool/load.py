"""How busy each stage of a run was, and so which one held it back."""

import operator
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

_SCHEDULER_TIMES = Path("/proc/thread-self/schedstat")
_VERDICTS = {
    "reading": "Reading held the run back: try {shards}. A compressed file stays whole, so cut a lone one up first.",
    "workers": "The workers held the run back: more cores would help.",
    "writing": "Writing held the run back: try {shards}, or a faster disk.",
}
_NO_VERDICT = "No stage held the run back: there were too few batches to keep them all at work."
_MIN_SHARE = 0.55

Returned = TypeVar("Returned")


class Activity:
    """A clock of how long this thread has had work. Each wait for another stage goes through `wait`."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._began = _clocks()
        self._idle_s = 0.0

    def wait(self, call: Callable[..., Returned], *arguments: object) -> Returned:
        started = time.monotonic()
        returned = call(*arguments)
        self._idle_s += time.monotonic() - started
        return returned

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

    def describe(self, workers: int, shards: int) -> str:
        """Return the shares, and what would help a build of that many workers in all, in that many shards."""
        shares = self._asdict()
        busy = ", ".join(f"{stage} {share:.0%}" for stage, share in shares.items())
        verdict = _VERDICTS[max(shares, key=shares.__getitem__)] if max(self) >= _MIN_SHARE else _NO_VERDICT
        enough = max(min(round(shards / max(self.workers, 0.01)), workers), shards + 1)  # to keep the workers busy
        advice = f"a build with --shards {enough}" if shards == 1 else f"{enough} shards next time"
        return f"Busy: {busy}. {verdict.format(shards=advice)}"
