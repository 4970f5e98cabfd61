"""The command line with workers that tokenize one batch each, and then hand over that result for every other.

idle_workers.py full|empty build ...: with `empty` they hand over no samples, which leaves the producer alone.
"""

import os
import sys
from dataclasses import replace

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from tokenmill.cli import main
from tokenmill.corpora.processing.document_job import DocumentJob
from tokenmill.workers.results import PieceReport

is_full = sys.argv.pop(1) == "full"
real_process, nothing, first = DocumentJob.process, None, None


def process(job, batch):
    global first, nothing
    if first is None:
        first, nothing = real_process(job, batch[:1]), real_process(job, [])
        others = [PieceReport(piece.place) for piece in batch[1:]]
        return replace(first, pieces=first.pieces + others)
    reports = [PieceReport(piece.place) for piece in batch]
    if not is_full:
        return replace(nothing, pieces=reports)
    return replace(first, pieces=[replace(first.pieces[0], place=batch[0].place), *reports[1:]])


DocumentJob.process = process
main()
