"""Progress on stderr: a bar on a terminal, and a plain line now and then in a log."""

import os
import sys
import time
from typing import Any

from tqdm import tqdm

LOG_INTERVAL_S = 30.0


def say(message: str) -> None:
    """Print a line to stderr, above the bar if there is one."""
    with tqdm.external_write_mode(file=sys.stderr, nolock=True):
        print(message, file=sys.stderr, flush=True)


def scaled(number: float, unit: str = "") -> str:
    return tqdm.format_sizeof(number, unit) if number >= 1000 else f"{number:.0f}{unit}"


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no thread, since the workers are forked while the bar is up


def _knows_its_size() -> bool:
    try:
        return min(os.get_terminal_size(sys.stderr.fileno())) > 0
    except OSError:
        return False


class Progress:
    """The progress of one run, by input bytes."""

    def __init__(self, total_bytes: int | None, done_bytes: int, quiet: bool) -> None:
        self._total_bytes = total_bytes
        self._bytes = self._bytes_at_start = done_bytes
        self._tokens = 0
        self._started = self._logged = time.monotonic()
        self._logging = not quiet and not sys.stderr.isatty()
        self._bar = None
        if not quiet and not self._logging:
            # In a terminal that does not know its size, as under some containers, tqdm would draw nothing.
            fit: dict[str, Any] = {"dynamic_ncols": True} if _knows_its_size() else {"ncols": 100, "nrows": 24}
            self._bar = _Bar(
                total=total_bytes, initial=done_bytes, unit="B", unit_scale=True, miniters=1, leave=False, **fit
            )

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, input_bytes: int, tokens: int) -> None:
        self._bytes += input_bytes
        self._tokens += tokens
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(self._token_rate(now), refresh=False)
            self._bar.update(input_bytes)
        elif self._logging and now - self._logged >= LOG_INTERVAL_S:
            self._logged = now
            say(self._log_line(now))

    def _log_line(self, now: float) -> str:
        bytes_per_s = (self._bytes - self._bytes_at_start) / (now - self._started)
        parts = [scaled(self._bytes, "B"), scaled(bytes_per_s, "B/s"), self._token_rate(now)]
        if self._total_bytes and bytes_per_s:
            parts[0] += f" of {scaled(self._total_bytes, 'B')} ({self._bytes / self._total_bytes:.0%})"
            parts.append(f"{tqdm.format_interval((self._total_bytes - self._bytes) / bytes_per_s)} left")
        return ", ".join(filter(None, parts))

    def _token_rate(self, now: float) -> str:
        return f"{scaled(self._tokens / (now - self._started))} tokens/s" if self._tokens else ""
