"""The command line, with a clock on each serial stage: timed_stages.py REPORT.json build ...

The report has CPU seconds, from finding the inputs to the summary, without loading the tokenizer. `gil` is all that
the consumer's other threads spend outside the calls that let go of the GIL, so it is an upper bound on their hold.
"""

import json
import mmap
import os
import struct
import sys
import threading
import time
from pathlib import Path
from queue import SimpleQueue

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from tokenmill.building import builder, preparing
from tokenmill.cli import main
from tokenmill.workers.pool import pool
from tokenmill.writers.disk import growing
from tokenmill.writers.store import field

report = Path(sys.argv.pop(1))
producer_s = mmap.mmap(-1, 8)  # shared with the producer
deciding_thread = threading.get_ident()
deciding_s, consumer_s, writing_s = [], [], []


def in_deciding_thread(call):
    def timed(*arguments):
        thread_before, process_before = time.thread_time(), time.process_time()
        result = call(*arguments)
        deciding_s.append(time.thread_time() - thread_before)
        consumer_s.append(time.process_time() - process_before)
        return result

    return timed


def without_gil(call):
    def timed(*arguments):
        before = time.thread_time()
        result = call(*arguments)
        if threading.get_ident() != deciding_thread:
            writing_s.append(time.thread_time() - before)
        return result

    return timed


def produce(self, tasks, outbox, real=pool.Pool._produce):
    def timed_tasks():
        yield from tasks
        struct.pack_into("d", producer_s, 0, time.process_time())  # of all its threads

    real(self, timed_tasks(), outbox)


pool.Pool._produce = produce
preparing.find_inputs = in_deciding_thread(preparing.find_inputs)
for method in ("__init__", "report"):
    setattr(builder.FolderBuild, method, in_deciding_thread(getattr(builder.FolderBuild, method)))
os.pwrite, os.fsync = map(without_gil, [os.pwrite, os.fsync])
growing._copy, growing._fallocate = map(without_gil, [growing._copy, growing._fallocate])
growing.SimpleQueue = type("TimedQueue", (SimpleQueue,), {"get": without_gil(SimpleQueue.get)})
field._one_append = without_gil(field._one_append)  # a few NumPy calls on 65,536 items
try:
    main()
finally:
    seconds = {
        "producer": struct.unpack("d", producer_s)[0],
        "deciding": sum(deciding_s),
        "gil": sum(consumer_s) - sum(deciding_s) - sum(writing_s),
        "writing": sum(writing_s),
    }
    report.write_text(json.dumps(seconds))
