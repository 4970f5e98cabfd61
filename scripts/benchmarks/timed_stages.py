"""The command line, with a clock on each serial stage: timed_stages.py REPORT.json build ...

The report has CPU seconds. `gil` is all that the consumer's other threads spend outside the calls that let go of
the GIL, so it is an upper bound on how long they hold it.
"""

import json
import mmap
import os
import struct
import sys
import threading
import time
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from tokenmill.cli import main
from tokenmill.workers.pool import pool
from tokenmill.writers.disk import blocks

report = Path(sys.argv.pop(1))
producer_s = mmap.mmap(-1, 8)
without_gil_s: list[float] = []
other_threads_at_start_s: list[float] = []
real_end, real_map = pool.End, pool.Pool.map


def other_threads_s():
    return time.process_time() - time.thread_time()


def timed(call):
    def timed_call(*arguments):
        started = time.thread_time()
        result = call(*arguments)
        if threading.current_thread() is not threading.main_thread():
            without_gil_s.append(time.thread_time() - started)
        return result

    return timed_call


def produce(*arguments):
    pool.End = lambda *fields: struct.pack_into("d", producer_s, 0, time.process_time()) or real_end(*fields)
    real_produce(*arguments)


def map_(*arguments):
    other_threads_at_start_s.append(other_threads_s())  # one has loaded the tokenizer
    return real_map(*arguments)


real_produce, pool.Pool._produce, pool.Pool.map = pool.Pool._produce, produce, map_
os.pwrite, os.fsync, blocks._copy, blocks._fallocate = map(
    timed, [os.pwrite, os.fsync, blocks._copy, blocks._fallocate]
)
try:
    main()
finally:
    seconds = {
        "producer": struct.unpack("d", producer_s)[0],
        "deciding": time.thread_time(),
        "gil": other_threads_s() - sum(other_threads_at_start_s) - sum(without_gil_s),
        "writing": sum(without_gil_s),
    }
    report.write_text(json.dumps(seconds))
