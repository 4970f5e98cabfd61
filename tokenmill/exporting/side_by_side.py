"""Writes the output files of an export in several processes, each with a share of them."""

import pickle
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path

from tokenmill.core.errors import TokenmillError
from tokenmill.workers.pool.child import Child, Notice, kill_all
from tokenmill.workers.pool.messages import Failure
from tokenmill.workers.pool.resources import default_worker_count
from tokenmill.writers.export.exporter import Export, Share, divided
from tokenmill.writers.store.integrity import Checksums

MIN_TOKENS_PER_WORKER = 1 << 22  # fewer are written sooner than a process starts


def write_side_by_side(
    export: Export, share: Share, stage: Path, workers: int | None, advance: Callable[[int], None]
) -> Checksums:
    """Do what `export.write` does, with up to `workers` processes."""
    useful = workers or min(default_worker_count(), export.tokens_to_move(share) // MIN_TOKENS_PER_WORKER)
    count = min(useful, max(map(len, share)))
    if count <= 1:
        return export.write(share, stage, advance)
    children: list[Child] = []
    try:
        for index in range(count):
            children.append(Child("export worker", partial(_write, export, divided(share, index, count), stage)))
        return _collect(children, advance)
    finally:
        kill_all(children)


def _write(export: Export, share: Share, stage: Path, outbox: Connection, notice: Notice) -> None:
    """Send the counts of tokens as they are read, and at last the checksums or an error."""

    def send(message: int | Checksums | Exception) -> None:
        outbox.send_bytes(pickle.dumps(message))

    try:
        send(export.write(share, stage, send))
    except Exception as error:
        send(error if isinstance(error, OSError) else Failure.of(0, error, "An export worker").error)


def _collect(children: list[Child], advance: Callable[[int], None]) -> Checksums:
    running = {child.inbox: child for child in children}
    checksums: Checksums = {}
    while running:
        ready = wait(list(running))
        for inbox in [each for each in running if each in ready]:
            try:
                message = pickle.loads(inbox.recv_bytes())
            except (EOFError, OSError):
                raise TokenmillError(
                    f"{running[inbox].cause_of_death()}. Export again, with fewer --workers."
                ) from None
            if isinstance(message, Exception):
                raise message
            if isinstance(message, int):
                advance(message)
            else:
                checksums |= message
                del running[inbox]
    return checksums
