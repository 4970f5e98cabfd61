"""Puts the files of one `--shard` in place. The last shard to finish writes the receipt.

Until then, each has a record in a hidden folder beside the output. It writes that before it moves a file, and another
lists the files before it reads the records. So none takes a neighbour's file for an old one, and no lock is needed.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from tokenmill.core.errors import TokenmillError
from tokenmill.writers.disk.appending import Checksum
from tokenmill.writers.disk.files import make_folder, read_json, sync_tree, write_json
from tokenmill.writers.disk.moving import move_together
from tokenmill.writers.export.staging import data_and_indexes, further_files, whole_series, workplace
from tokenmill.writers.plan.receipt import Receipt, find_receipt, receipt_path, write_receipt


class _Record(Struct):
    signature: str
    index: int
    count: int
    outputs: dict[str, Checksum]
    is_in_place: bool = False


class Shards:
    """The `count` shards of the export to `output` that has this signature."""

    def __init__(self, output: Path, signature: str, count: int) -> None:
        self._output, self._home, self._signature, self._count = output, output.parent, signature, count
        self._folder = _folder_of(output)

    def missing(self) -> list[int]:
        """Return the shards that are still to do. Raise an error if those of another export are under way."""
        records = self._records()
        if has_outputs(self._output, self._signature):
            return []
        done = {each.index for each in records if each.is_in_place and _are_there(self._home, each.outputs)}
        return [index for index in range(self._count) if index not in done]

    @contextmanager
    def staged(self, index: int) -> Iterator[Path]:
        """Yield a folder for one shard to write in."""
        self._records()
        make_folder(self._folder)
        refusal = f"Another export is writing shard {index} of {self._output}. Wait for it, or stop it."
        with workplace(self._folder / str(index), refusal) as (new, _):
            yield new

    def publish(self, index: int, stage: Path, places: Sequence[Path], receipt: Receipt) -> None:
        """Move a shard's files, which are the `receipt`'s outputs, in place of any earlier export."""
        sync_tree(stage)
        record, path = _Record(self._signature, index, self._count, receipt.outputs), self._folder / f"{index}.json"
        write_json(path, record)
        self._remove_earlier(list(receipt.outputs), places, receipt.settings.shards or 1)
        for name in receipt.outputs:
            make_folder((self._home / name).parent)
        stages = data_and_indexes(list(receipt.outputs))
        move_together([[(stage / name, self._home / name) for name in names] for names in stages])
        with suppress(FileNotFoundError):  # a shard that was run twice may find the folder cleared
            write_json(path, replace(record, is_in_place=True))

    def finish(self, places: Sequence[Path], receipt: Receipt) -> list[int]:
        """Write the receipt, if every shard is in place. Return those that are not."""
        missing = self.missing()
        if missing:
            return missing
        outputs = {name: checksum for record in self._records() for name, checksum in record.outputs.items()}
        if not has_outputs(self._output, self._signature):  # or another has written it, and may be clearing up
            write_receipt(receipt_path(self._output), replace(receipt, outputs=dict(sorted(outputs.items()))))
        for folder in (path for place in places for path in (self._home / place).glob("*/")):
            with suppress(OSError):
                folder.rmdir()  # if it held only files of a larger, earlier export
        for path in self._folder.glob("*.json"):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            self._folder.rmdir()
        return []

    def _remove_earlier(self, own: list[str], places: Sequence[Path], file_count: int) -> None:
        home, folders = self._home, {self._home / place.parts[0] for place in places}
        series = {name for each in own if "/" not in each for name in whole_series(each, file_count)}
        found = {name for name in series if (home / name).is_file()} | set(further_files(home, series))
        found |= {str(path.relative_to(home)) for folder in folders for path in folder.rglob("*") if path.is_file()}
        found -= {name for record in self._records() for name in record.outputs}
        receipt = find_receipt(receipt_path(self._output))
        if receipt and receipt.signature == self._signature:
            found -= receipt.outputs.keys()
        elif receipt:
            receipt_path(self._output).unlink(missing_ok=True)
        for names in reversed(data_and_indexes(sorted(found))):
            for name in reversed(names):
                (home / name).unlink(missing_ok=True)

    def _records(self) -> list[_Record]:
        records = []
        for path in self._folder.glob("*.json"):
            with suppress(FileNotFoundError):
                records.append(read_json(path, _Record))
        if any((record.signature, record.count) != (self._signature, self._count) for record in records):
            raise TokenmillError(
                f"Some shards of {self._output} were written with other stores or settings, or as one of another N. "
                f"Give every shard the same command, or remove {self._folder} to start again."
            )
        return records


def has_outputs(output: Path, signature: str) -> bool:
    """Tell whether the export with this signature is at `output`, with its receipt and all its files."""
    receipt = find_receipt(receipt_path(output))
    return receipt is not None and receipt.signature == signature and _are_there(output.parent, receipt.outputs)


def forget_shards(output: Path) -> None:
    """Remove the records of unfinished shards, whose files an export in one run has replaced."""
    shutil.rmtree(_folder_of(output), ignore_errors=True)


def _folder_of(output: Path) -> Path:
    return output.with_name(f".{output.name}.shards")


def _are_there(home: Path, outputs: dict[str, Checksum]) -> bool:
    return all((home / name).is_file() and (home / name).stat().st_size == each.bytes for name, each in outputs.items())
