"""The shards of an export. Each leaves a record in the publisher's folder, and the last to end writes the receipt.

A shard's files wait on the stage if they are to replace any. Otherwise they go straight to their place.
Only the first shard and the last look at the others' files, or N shards would open N² of them.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from tokenmill.core.errors import TokenmillError
from tokenmill.training.plan.receipt import Receipt
from tokenmill.writers.disk.files import read_json, sync_folder, write_json
from tokenmill.writers.disk.growing import Checksum
from tokenmill.writers.disk.publishing import Publisher, move


class _Record(Struct):
    signature: str
    count: int
    outputs: dict[str, Checksum]
    is_staged: bool
    is_moved: bool = False


class ExportShards:
    """The records of the shards of the export to `output`."""

    def __init__(self, output: Path) -> None:
        self._output, self.publisher = output, Publisher(output.parent, output.name)
        self.folder = self.publisher.work / "shards"

    def handed_in(self) -> set[int]:
        """Return the shards that have a record, without opening any."""
        with suppress(FileNotFoundError):
            return {int(name[:-5]) for name in os.listdir(self.folder) if name.endswith(".json")}
        return set()

    def records(self, of: Iterable[int] | None = None) -> dict[int, _Record]:
        records = {}
        for index in self.handed_in() if of is None else of:
            with suppress(FileNotFoundError):
                records[index] = read_json(self.folder / f"{index}.json", _Record)
        return records

    def placed_files(self, of: Iterable[int] | None = None) -> set[str]:
        return {name for record in self.records(of).values() if not record.is_staged for name in record.outputs}

    def done(self, signature: str, count: int, of: Iterable[int] | None = None) -> set[int]:
        """Return the shards whose files are all there. Raise an error if they are of another export."""
        records = self.records(of)
        if any((record.signature, record.count) != (signature, count) for record in records.values()):
            raise TokenmillError(
                f"Some shards of {self._output} were written with other stores or settings, or as one of another N. "
                f"Give every shard the same command. To start again, remove {self.publisher.work} and add --overwrite."
            )
        return {index for index, record in records.items() if record.is_moved and self._are_there(record)}

    def missing(self, signature: str, count: int) -> list[int]:
        return sorted(set(range(count)) - self.done(signature, count))

    def hand_in(self, index: int, count: int, written_in: Path, receipt: Receipt, replaces_any: bool) -> None:
        """Move a shard's files. Its record comes first, so that no other shard takes them for a stranger's."""
        record, path = _Record(receipt.signature, count, receipt.outputs, replaces_any), self.folder / f"{index}.json"
        write_json(path, record)
        for name in record.outputs:
            move(written_in / name, self._place_of(record) / name)
        for folder in {(self._place_of(record) / name).parent for name in record.outputs}:
            sync_folder(folder)
        write_json(path, replace(record, is_moved=True))

    def discard(self) -> None:
        """Remove what the shards of an unfinished export have written."""
        for name in self.placed_files():
            (self._output.parent / name).unlink(missing_ok=True)
        self.publisher.clear()

    def _place_of(self, record: _Record) -> Path:
        return self.publisher.stage if record.is_staged else self._output.parent

    def _are_there(self, record: _Record) -> bool:
        files = ((self._place_of(record) / name, checksum) for name, checksum in record.outputs.items())
        return all(path.is_file() and path.stat().st_size == checksum.bytes for path, checksum in files)
