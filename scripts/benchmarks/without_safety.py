"""tokenmill with its checkpoints, checksums and fsync taken out, to show what they cost."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from tokenmill.building.store_sink import StoreSink
from tokenmill.cli import main
from tokenmill.writers import files

StoreSink._checkpoint = lambda sink: None
files.crc32 = lambda data, value: 0
os.fsync = lambda descriptor: None
main()
