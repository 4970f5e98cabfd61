"""Moves several files as one step, as far as a file system allows."""

import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tokenmill.writers.disk.files import sync_folder

Move = tuple[Path, Path]  # from, to


def move_together(stages: Iterable[Sequence[Move]]) -> None:
    """Make all the moves or, after a failure, none. Ctrl-C, SIGTERM and SIGHUP wait until then.

    A kill or a power cut may leave a stage half done, but each is on the disk before the next begins.
    """
    done: list[Move] = []
    with signals_put_off():
        try:
            for stage in stages:
                for source, target in stage:
                    source.replace(target)
                    done.append((source, target))
                for folder in {path.parent for move in stage for path in move}:
                    sync_folder(folder)
        except BaseException:
            for source, target in reversed(done):
                target.replace(source)
            raise


@contextmanager
def signals_put_off() -> Iterator[None]:
    """Handle the signals that end a process only after the block. Masking them would not do: any thread takes them."""
    caught: list[int] = []
    try:
        with ExitStack() as handlers:
            if threading.current_thread() is threading.main_thread():  # no other may set a handler
                for number in filter(_is_replaceable, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)):
                    earlier = signal.signal(number, lambda number, _: caught.append(number))
                    handlers.callback(signal.signal, number, earlier)
            yield
    finally:
        for received in caught:
            signal.raise_signal(received)


def _is_replaceable(number: int) -> bool:
    return signal.getsignal(number) is not None  # a handler that was not set from Python could not be put back
