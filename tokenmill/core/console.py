"""Messages, which go through the logger `tokenmill`, and progress: a bar on a terminal, and lines in a log."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

from tqdm import tqdm

LOG_INTERVAL_S = 30.0
_MAX_REMEMBERED = 10_000

logger = logging.getLogger("tokenmill")


class Message(NamedTuple):
    level: int
    text: str
    is_once: bool


class Advance(NamedTuple):
    input_bytes: int
    tokens: int


class _Call(NamedTuple):
    """One call of a public function."""

    quiet: bool = False
    said: set[str] | None = None
    meter: "_Meter | None" = None


_call = ContextVar("call", default=_Call())  # noqa: B039, since it is frozen
_to_parent: list[Callable[[Message | Advance], None]] = []


@contextmanager
def _within(**changes: Any) -> Iterator[None]:
    token = _call.set(_call.get()._replace(**changes))
    try:
        yield
    finally:
        _call.reset(token)


def reporting(quiet: bool) -> Any:
    """Return a context in which no warning or note is repeated, and in which `quiet` leaves only the warnings."""
    outer = _call.get()
    return _within(quiet=quiet or outer.quiet, said=set() if outer.said is None else outer.said)


def forward_to(parent: Callable[[Message | Advance], None]) -> None:
    """In a child process, leave all output to the parent."""
    _to_parent[:] = [parent]


def is_verbose() -> bool:
    """Tell whether summaries are shown. They are by default, unless the program has set up logging without them."""
    is_left_alone = not (logger.level or logger.hasHandlers())
    return not _call.get().quiet and logger.isEnabledFor(logging.WARNING if is_left_alone else logging.INFO)


def say(text: str, once: bool = False) -> None:
    if is_verbose():
        show(Message(logging.INFO, text, once))


def warn(*texts: str) -> None:
    for text in filter(None, texts):
        show(Message(logging.WARNING, text, is_once=True))


def advance(input_bytes: int, tokens: int = 0) -> None:
    """Count some work towards the progress that is being shown, if any is."""
    show(Advance(input_bytes, tokens))


def show(event: Message | Advance) -> None:
    call = _call.get()
    if _to_parent:
        _to_parent[0](event)
    elif isinstance(event, Advance):
        if call.meter:
            call.meter.advance(*event)
    elif not (event.is_once and event.text in (call.said or ())):
        if event.is_once and call.said is not None and len(call.said) < _MAX_REMEMBERED:
            call.said.add(event.text)
        if logger.hasHandlers():
            logger.log(event.level, "%s", event.text)
        elif logger.isEnabledFor(logging.WARNING):
            _print(event.text)


class Stderr(logging.Handler):
    """Prints messages as they are, above the bar if there is one."""

    def emit(self, record: logging.LogRecord) -> None:
        _print(record.getMessage())


def _print(text: str) -> None:
    with tqdm.external_write_mode(file=sys.stderr, nolock=True):
        print(text, file=sys.stderr, flush=True)


def print_result(text: str) -> None:
    """Print to stdout while progress may be shown."""
    with tqdm.external_write_mode(nolock=True) if sys.stdout.isatty() else nullcontext():
        print(text)


@contextmanager
def progress(total_bytes: int | None, done_bytes: int = 0) -> Iterator[None]:
    """Show what `advance` counts, unless this is a part of some larger work that does."""
    if _to_parent or _call.get().meter or not is_verbose():
        yield
        return
    with closing(_Meter(total_bytes, done_bytes)) as meter, _within(meter=meter):
        yield


def scaled(number: float, unit: str = "") -> str:
    return tqdm.format_sizeof(number, unit) if number >= 1000 else f"{number:.0f}{unit}"


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no thread, since the workers are forked while the bar is up


def _knows_its_size() -> bool:
    try:
        return min(os.get_terminal_size(sys.stderr.fileno())) > 0
    except OSError:
        return False


class _Meter:
    """The progress of one run, by input bytes."""

    def __init__(self, total_bytes: int | None, done_bytes: int) -> None:
        self._total_bytes = total_bytes
        self._bytes = self._bytes_at_start = done_bytes
        self._tokens = 0
        self._started = self._logged = time.monotonic()
        self._bar = None
        if sys.stderr.isatty():
            # In a terminal that does not know its size, as under some containers, tqdm would draw nothing.
            fit: dict[str, Any] = {"dynamic_ncols": True} if _knows_its_size() else {"ncols": 100, "nrows": 24}
            self._bar = _Bar(
                total=total_bytes, initial=done_bytes, unit="B", unit_scale=True, miniters=1, leave=False, **fit
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, input_bytes: int, tokens: int) -> None:
        self._bytes += input_bytes
        self._tokens += tokens
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(self._token_rate(now), refresh=False)
            self._bar.update(input_bytes)
        elif now - self._logged >= LOG_INTERVAL_S:
            self._logged = now
            show(Message(logging.INFO, self._log_line(now), is_once=False))

    def _log_line(self, now: float) -> str:
        bytes_per_s = (self._bytes - self._bytes_at_start) / (now - self._started)
        parts = [scaled(self._bytes, "B"), scaled(bytes_per_s, "B/s"), self._token_rate(now)]
        if self._total_bytes and bytes_per_s:
            parts[0] += f" of {scaled(self._total_bytes, 'B')} ({self._bytes / self._total_bytes:.0%})"
            parts.append(f"{tqdm.format_interval((self._total_bytes - self._bytes) / bytes_per_s)} left")
        return ", ".join(filter(None, parts))

    def _token_rate(self, now: float) -> str:
        return f"{scaled(self._tokens / (now - self._started))} tokens/s" if self._tokens else ""
