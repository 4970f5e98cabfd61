"""tokenmill without checkpoints and checksums, to show what they cost: without_safety.py sync|no-sync ARGUMENT..."""

import os
import sys

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from tokenmill.building.builder import StoreSink
from tokenmill.cli import main
from tokenmill.workers import results
from tokenmill.writers.disk import growing

StoreSink._checkpoint = lambda sink: None
growing.crc32 = results.crc32 = lambda *arguments: 0
if sys.argv.pop(1) == "no-sync":
    os.fsync = lambda descriptor: None
main()
