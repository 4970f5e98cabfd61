"""One finished folder of samples: a whole store, or one shard's part of it. It keeps no file open."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.field import Field, named_type
from tokenmill.writers.manifest import read_manifest
from tokenmill.writers.samples import ORIGIN
from tokenmill.writers.store_folder import is_being_appended_to

_ORIGINS_PER_STEP = 1 << 18


class Part:
    """`head` is the manifest without its inputs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.head = read_manifest(path, with_inputs=False)
        may_be_longer = is_being_appended_to(path)
        for name, checksum in self.head.layout.checksums.items():
            file = path / name
            excess = (file.stat().st_size if file.exists() else -1) - checksum.bytes
            if excess < 0 or (excess and not may_be_longer):
                raise TokenmillError(
                    f"{file} is missing, or does not have the {checksum.bytes:,} bytes that were written. "
                    "Copy or build the store again."
                )

    def __len__(self) -> int:
        return self.head.statistics.samples

    def open_fields(self) -> dict[str, Field]:
        return {
            name: Field(self.path / name, named_type(dtype), len(self))
            for name, dtype in self.head.layout.fields.items()
        }

    def read_lengths(self) -> NDArray[np.int32]:
        return np.fromfile(self.path / "lengths", np.int32, len(self))

    def read_origins(self) -> Iterator[NDArray[Any]]:
        """Files and sources are numbered as in this part's own manifest."""
        with (self.path / "origins").open("rb") as file:
            for left in range(len(self), 0, -_ORIGINS_PER_STEP):
                yield np.fromfile(file, ORIGIN, min(left, _ORIGINS_PER_STEP))

    def check_unchanged(self) -> None:
        if read_manifest(self.path, with_inputs=False).layout != self.head.layout:
            raise TokenmillError(f"{self.path} changed while it was read. Run again when it is at rest.")
