"""The command line with workers that tokenize one batch each, and then hand over that result for every other.

idle_workers.py full|empty build ...: with `empty` they hand over no samples, which leaves the producer alone.
"""

import os
import sys
from dataclasses import replace

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from tokenmill.cli import main
from tokenmill.workers.results import PieceReport
from tokenmill.workers.worker import Worker

is_full = sys.argv.pop(1) == "full"
real_process, nothing, first = Worker.process, None, None


def process(worker, batch):
    global first, nothing
    if first is None:
        first, nothing = real_process(worker, batch[:1]), real_process(worker, [])
        others = [PieceReport(piece.place) for piece in batch[1:]]
        return replace(first, pieces=first.pieces + others)
    reports = [PieceReport(piece.place) for piece in batch]
    if not is_full:
        return replace(nothing, pieces=reports)
    return replace(first, pieces=[replace(first.pieces[0], place=batch[0].place), *reports[1:]])


Worker.process = process
main()
