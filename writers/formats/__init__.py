"""What an export format can hold, and where it writes. Each module here lists its own `FORMATS`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.columns import Column
from tokenmill.core.errors import UsageError
from tokenmill.core.export_settings import FORMATS, ExportSettings
from tokenmill.core.samples import UNTRAINED_LABEL
from tokenmill.writers.disk.growing import Checksum, GrowingFile

_MODULES = {"parquet": "tables", "jsonl": "tables", "pickle": "lists", "scatter": "lists", "mindrecord": "mindrecord"}


class Rows(NamedTuple):
    """A batch of rows of the output."""

    ids: Column
    trained: NDArray[np.bool_] | None  # None for a format that keeps no masks
    segments: Column  # the lengths of each row's segments, which its padding follows
    continued: NDArray[np.bool_]  # for each segment, whether it goes on from the row before
    row_ids: Column | None = None  # for each segment, the id of its sample's row

    @property
    def labels(self) -> Column:
        if self.trained is None:
            return self.ids
        return self.ids._replace(data=np.where(self.trained, self.ids.data, UNTRAINED_LABEL))


class OutputFile(NamedTuple):
    """The rows of one output file. The files must be read in turn, each to its end."""

    paths: list[Path]
    row_count: int
    token_count: int
    batches: Iterator[Rows]


class Target(NamedTuple):
    """Where one split goes, and what its format must know of the stores."""

    path: Path
    is_sharded: bool
    file_count: int
    tokenizer_name: str
    dtype: np.dtype
    have_masks: bool  # some token is untrained
    have_runs: bool  # some store has a mask field, and not only prompts
    is_packed: bool
    has_row_ids: bool
    checksums: dict[Path, Checksum]  # of the files that `appending` wrote, which so need not be read again

    @contextmanager
    def appending(self, path: Path) -> Iterator[GrowingFile]:
        """Open a new file, which is flushed to the disk in the background."""
        with closing(GrowingFile(path)) as file:
            yield file
        self.checksums[path] = file.checksum


@dataclass(frozen=True)
class ExportFormat:
    """An export format: its writer, and what it can hold."""

    name: str
    write: Callable[[Target, Sequence[OutputFile]], None]
    files: Callable[[Target, int], list[Path]] = lambda target, number: [target.path]  # of one output file
    id_type: Callable[[int], np.dtype] = lambda vocab_size: np.dtype("<i4")
    joins_rows: bool = False  # its trainer reads them as one stream, in which only a token can end a document
    keeps_masks: bool = False
    trainer_ignores_masks: bool = False
    is_table: bool = False  # it keeps row ids, and its receipt is hidden, or `load_dataset` would take that for data
    pads: bool = True
    packs: bool = True
    eos_leads: bool = False
    max_shards: int = 1_000_000
    divides_by_rows: bool = False
    links_files: bool = False  # its files name each other, so one process must write them all
    trainer_splits: bool = False  # its trainer cuts a validation set from the rows, unless it is given one
    suffixes: tuple[str, ...] = ()
    folder: Literal["never", "if sharded", "always", "for each split"] = "never"

    def check(self, settings: ExportSettings) -> None:
        if (settings.shards or 1) > self.max_shards:
            raise UsageError(f"The {self.name} format takes at most --shards {self.max_shards:,}.")
        if settings.pack and not self.packs:
            raise UsageError(f"The {self.name} format holds samples, and its trainer packs them. Leave out --pack.")

    def check_masks(self, are_ignored: bool) -> None:
        if not are_ignored and (self.trainer_ignores_masks or not self.keeps_masks):
            raise UsageError(
                f"The samples have loss masks, which a trainer does not get from the {self.name} format, so it would "
                "train on the prompts too. Use --format parquet, or accept that with --ignore-masks."
            )

    def is_folder(self, is_sharded: bool) -> bool:
        return is_sharded if self.folder == "if sharded" else self.folder != "never"

    def place(self, output: Path, split: str | None, is_sharded: bool) -> Path:
        """Return where a split goes, relative to the folder of `output`: `out/val`, `out_val.bin` or `out_val`."""
        if split is None:
            return Path(output.name)
        if self.is_folder(is_sharded) and self.folder != "for each split":
            return Path(output.name, split)
        suffix = output.suffix if output.suffix in self.suffixes else ""
        return Path(f"{output.name.removesuffix(suffix)}_{split}{suffix}")


def find_format(name: str) -> ExportFormat:
    """Return a format. Only its own module is imported, since some need slow or optional libraries."""
    if name not in FORMATS:
        raise UsageError(f"There is no format {name!r}. Choose one of: {', '.join(FORMATS)}.")
    module = import_module(f"{__name__}.{_MODULES.get(name, 'streams')}")
    return next(each for each in module.FORMATS if each.name == name)
