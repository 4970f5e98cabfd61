"""What a format says of itself, and what it is told."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from tokenmill.core.errors import UsageError
from tokenmill.writers.disk.appending import GrowingFile
from tokenmill.writers.export.rows import Shard
from tokenmill.writers.plan.settings import ExportSettings


class Target(NamedTuple):
    """Where one split goes. The stores `have_masks` if any token is untrained, and `have_runs` if not by prompts."""

    path: Path
    is_sharded: bool
    tokenizer_name: str
    vocab_size: int
    have_masks: bool
    have_runs: bool

    @property
    def unsigned_type(self) -> np.dtype[Any]:
        return np.dtype("<u2" if self.vocab_size <= 1 << 16 else "<u4")

    def numbered(self, shard: int, suffix: str) -> Path:
        """`PREFIX_000012.bin`, also from `PREFIX.bin`."""
        return self.path.with_name(f"{self.path.name.removesuffix(suffix)}_{shard:06}{suffix}")


@dataclass(frozen=True)
class Format:
    """`marks_off` is what a reader can tell apart with no end token: nothing, rows, or also the documents in a row.

    A format that writes a folder, always or with `--shards`, knows an earlier one by the pattern `own_files`.
    """

    name: str
    write: Callable[[Target, Sequence[Shard]], None]
    marks_off: Literal["nothing", "rows", "documents"]
    keeps_masks: bool = False
    pads: bool = True
    packs: bool = True
    eos_leads: bool = False
    max_shards: int = 1_000_000
    shards_by_rows: bool = False
    suffixes: tuple[str, ...] = ()
    folder: Literal["never", "if sharded", "always", "for each split"] = "never"
    own_files: str = ""
    note_on_masks: str | None = None

    def check(self, settings: ExportSettings, eos: bool | None) -> None:
        if (settings.shards or 1) > self.max_shards:
            raise UsageError(f"The {self.name} format takes at most --shards {self.max_shards:,}.")
        if settings.pack and not self.packs:
            raise UsageError(f"The {self.name} format holds samples, and its trainer packs them. Leave out --pack.")
        if eos is None and (self.marks_off == "nothing" or (self.marks_off == "rows" and settings.pack)):
            raise UsageError(
                f"The {self.name} format keeps no mark between {'packed ' if settings.pack else ''}documents. "
                "Add --eos to end each with the end token, or --no-eos to let them run together."
            )

    def is_folder(self, is_sharded: bool) -> bool:
        return is_sharded if self.folder == "if sharded" else self.folder != "never"

    def place(self, output: Path, split: str | None, is_sharded: bool) -> Path:
        """Where a split goes, from the folder of `output`: `out/val`, `out_val.bin` or `out_val`."""
        if split is None:
            return Path(output.name)
        if self.is_folder(is_sharded) and self.folder != "for each split":
            return Path(output.name, split)
        suffix = output.suffix if output.suffix in self.suffixes else ""
        return Path(f"{output.name.removesuffix(suffix)}_{split}{suffix}")


def appending(path: Path) -> closing[GrowingFile]:
    """A new file, which is on its way to the disk while it is written."""
    return closing(GrowingFile(path))
