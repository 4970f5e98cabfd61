"""The step that exports some stores, or one shard of it. It replaces an earlier export, and nothing else unasked.

Each shard leaves a record, and the last to end writes the receipt. Its files wait on the stage if they replace any.
Only the first shard and the last look at the others' files, or N shards would open N² of them.
"""

import dataclasses
import os
import re
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from tokenmill.core.console import is_verbose, progress, say
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.export_settings import ExportOptions
from tokenmill.core.options import JsonObject, StrPath
from tokenmill.core.phrases import counted, ranges, some
from tokenmill.core.settings import parse_shard
from tokenmill.core.urls import local_path
from tokenmill.step import Found, Status, Step
from tokenmill.training.export_files import ExportFiles, Share, divided
from tokenmill.training.plan.planner import Account, Planner
from tokenmill.training.plan.receipt import (
    Phase,
    Receipt,
    find_receipt,
    located,
    read_receipt,
    receipt_path,
    relative_path,
    usage_path,
    write_receipt,
)
from tokenmill.training.plan.usage import write_usage
from tokenmill.training.request import PlanRequest, repeated_stores, summarize
from tokenmill.workers.inputs.input_file import InputFile
from tokenmill.writers.disk.files import read_json, sync_folder, write_json
from tokenmill.writers.disk.growing import Checksum
from tokenmill.writers.disk.publishing import Publisher, move
from tokenmill.writers.formats import ExportFormat, find_format
from tokenmill.writers.store.integrity import DATA_FILES, Memo, checksums_of, damaged_files, require_intact
from tokenmill.writers.store.parts import Part, StoreParts, parts_in

_NUMBER = re.compile(r"_\d{6}(?=\.\w+$)")
_CURE = "Choose another -o, or add --overwrite"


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

    def missing(self, signature: str, count: int, of: Iterable[int] | None = None) -> list[int]:
        """Return the shards that lack any file, asking only those `of`. Raise an error at one of another export."""
        missing = set(range(count))
        for index, record in self.records(of).items():
            if (record.signature, record.count) != (signature, count):
                raise TokenmillError(
                    f"Some shards of {self._output} were written with other stores or settings, or as one of another "
                    f"N. Give every shard the same command. To start again, remove {self.publisher.work} and add "
                    "--overwrite."
                )
            files = ((self._place_of(record) / name, checksum) for name, checksum in record.outputs.items())
            if record.is_moved and all(path.is_file() and path.stat().st_size == each.bytes for path, each in files):
                missing.remove(index)
        return sorted(missing)

    def hand_in(self, index: int, record: _Record, written_in: Path) -> None:
        """Move a shard's files. Its record comes first, so that no other shard takes them for a stranger's."""
        write_json(self.folder / f"{index}.json", record)
        for name in record.outputs:
            move(written_in / name, self._place_of(record) / name)
        for folder in {(self._place_of(record) / name).parent for name in record.outputs}:
            sync_folder(folder)
        write_json(self.folder / f"{index}.json", replace(record, is_moved=True))

    def _place_of(self, record: _Record) -> Path:
        return self.publisher.stage if record.is_staged else self._output.parent


class Export(Step):
    """Making one checks the options, and opens no file. A job whose store will be gone asks for no receipt."""

    after_a_failure = "export again"

    def __init__(self, options: ExportOptions, format: ExportFormat | None = None, with_receipt: bool = True) -> None:
        self._options, self._format, self._with_receipt = options, format or find_format(options.format), with_receipt
        self.request, self._shard = PlanRequest(options, options.stores, self._format), parse_shard(options.shard)
        if options.output is None and not options.dry_run:
            raise UsageError("Name the file, prefix or folder to write with -o.")
        if self._shard and self._format.links_files:
            raise UsageError(f"The files of {self._format.name} name each other, so one run writes all. Drop --shard.")
        self.output = Path("export") if options.output is None else self._checked(options.output)
        self.overwrite = options.overwrite and not self._shard  # or a late shard would begin the export anew
        self._home, self._receipt_path = self.output.parent, receipt_path(self.output, self._format.is_table)
        self._records = [self._receipt_path.name, usage_path(self._receipt_path).name] * with_receipt
        self._shards, self._started = ExportShards(self.output), time.monotonic()
        self._publisher = self._shards.publisher
        self._made: tuple[Receipt, list[int]] | None = None  # with the shards that are still to come
        own = {receipt_path(self.output, hidden).resolve() for hidden in (False, True)}
        if options.output and options.after and local_path(options.after).resolve() in own:
            raise UsageError(
                f"{options.after} is this export's own receipt, and its phase would be lost. Choose another -o."
            )

    def find(self) -> Found | None:
        self._publisher.settle()
        if earlier := earlier_export(self.output):
            changes = self.request.fingerprint.changes_since(earlier.signature)
            places = [relative_path(store.path, self._home) for store in self.request.stores]
            has_moved = places != [record.relative_path for record in earlier.stores]
            return Found(True, changes or ["its stores have moved"] * has_moved)
        return Found(is_finished=False) if self._shards.handed_in() else None

    def damage(self) -> list[str]:
        return damage_of_export(self.output)

    def tidy(self) -> None:
        if self._publisher.work.exists() and not (self._shard or self._shards.folder.exists()):
            with suppress(TokenmillError, OSError), self._publisher.claimed("in use"):
                self._publisher.clear()

    def make(self) -> None:
        _, files, receipt = self._planned
        if self._shard:
            return self._make_share(files, receipt, *self._shard)
        self._require_replaceable()
        _check_data(parts_in(self.request.stores))
        with self._publisher.claimed(f"Another export is writing {self.output}. Wait for it, or choose another -o."):
            for name in self._shards.placed_files():  # of an unfinished export
                (self._home / name).unlink(missing_ok=True)
            with self._publisher.staging() as stage:
                receipt = self._written(files, files.whole, stage, receipt)
                self._require_replaceable()  # again, since hours may have passed
                self._publish(receipt, receipt.outputs)
        self._made = receipt, []

    def report(self, closing: str = "Nothing was written.") -> JsonObject:
        """Run the step, unless it is a dry run that ends with `closing`. Print the accounts, and return them."""
        paths, has_receipt = list[str](), False
        if self._options.dry_run:
            receipt = self._planned[2]
            if self._options.output is not None:
                self._require_replaceable()
        else:
            self.run()
            receipt, missing = self._made or (read_receipt(self._receipt_path), [])
            paths = sorted({str(self._home / Path(name).parts[0]) for name in receipt.outputs})
            closing = f"Wrote {some(paths) or 'no file'} in {time.monotonic() - self._started:.1f} s."
            closing = closing if self._made else f"{self.output} is up to date. Nothing to do."
            has_receipt = self._with_receipt and not missing
            closing += f" The receipt is {self._receipt_path}." * has_receipt
            closing += f" Still to come: shards {ranges(missing)}." * bool(missing)
        if is_verbose():
            say("\n".join([*summarize(receipt, self.request.vocabulary, self._options.dry_run), "", closing]))
        return {
            "format": self._format.name,
            "bos": receipt.boundary_tokens.bos,
            "eos": receipt.boundary_tokens.eos,
            "paths": paths,
            "receipt": str(self._receipt_path) if has_receipt else None,
            "splits": to_builtins(receipt.splits),
        }

    @cached_property
    def _planned(self) -> tuple[Planner, ExportFiles, Receipt]:
        weights = {} if self._options.source_key else self._options.source
        counts = (each for store in self.request.stores for each in store.head.statistics.sources.items())
        if any(own.has_untrained for name, own in counts if weights.get(name) or not weights):
            self._format.check_masks(self._options.ignore_masks)
        planner, receipt = self.request.plan()
        self._require_trainable(receipt.splits)
        return planner, ExportFiles(planner, self._format, self.output, receipt.boundary_tokens.pad), receipt

    def _require_trainable(self, accounts: list[Account]) -> None:
        format, shards = self._format, self._options.shards or 1
        if format.divides_by_rows and (fewest := min(account.rows for account in accounts)) < shards:
            raise UsageError(f"{counted(fewest, 'row')} cannot give each of {shards:,} ranks one. Lower --shards.")
        mix = accounts[0].mix if format.trainer_splits and not accounts[0].split else []
        repeated = [each["name"] for each in mix if each["taken"] > max(each["available"] - each["taken_before"], 0)]
        if repeated := repeated or (mix and repeated_stores(self.request.stores)):
            cure = "Begin the phases with" if self._options.after else "Add"
            raise UsageError(
                f"Samples of {some(repeated)} are repeated, so a validation set that the trainer cuts from these rows "
                f"would be trained on too. {cure} --split train=99,val=1, and give the trainer both. "
                "If it cuts none, add --split train=1."
            )

    def _make_share(self, files: ExportFiles, receipt: Receipt, index: int, count: int) -> None:
        shards, share = self._shards, divided(files.whole, index, count)
        others = shards.handed_in()
        is_done = index not in shards.missing(receipt.signature, count, of=[index, *islice(others, 1)])
        if others:
            self._require_own(self._files_named(files.names(share)), shards.placed_files([index]))
        else:
            self._require_replaceable()
        if is_done:
            written = replace(receipt, outputs=shards.records([index])[index].outputs)
        else:
            own = Publisher(shards.folder, str(index))
            with own.claimed(f"Another export is writing shard {index} of {self.output}."), own.staging() as stage:
                _check_data(files.parts_read_for(share))
                written = self._written(files, share, stage, receipt)
                names = [*self._records, *self._earlier_files(), *written.outputs]
                replaces_any = any(os.path.lexists(self._home / name) for name in names)
                shards.hand_in(index, _Record(receipt.signature, count, written.outputs, replaces_any), stage)
        with self._publisher.claimed():
            missing = sorted(set(range(count)) - shards.handed_in())
            if len(missing) in (0, count):  # the second if another shard has just published them all
                missing = [] if self.state().status is Status.CURRENT else shards.missing(receipt.signature, count)
            if not missing and (records := shards.records().values()):
                outputs = dict(sorted(pair for record in records for pair in record.outputs.items()))
                self._publish(replace(receipt, outputs=outputs), outputs.keys() - shards.placed_files())
        self._made = written, missing

    def _written(self, files: ExportFiles, share: Share, stage: Path, receipt: Receipt) -> Receipt:
        outputs = files.write(share, stage, self._options.workers)
        for part in parts_in(self.request.stores):
            part.check_unchanged()
        return replace(receipt, outputs=outputs)

    def _publish(self, receipt: Receipt, staged: Collection[str]) -> None:
        stage = self._publisher.stage
        if self._with_receipt:
            stage.mkdir(exist_ok=True)
            path = stage / self._receipt_path.name
            usage = write_usage(usage_path(path), self._planned[0], self.request.earlier_usage)
            write_receipt(path, replace(receipt, usage=usage), self._home)
        self._publisher.publish([*staged, *self._records], self._earlier_files() - receipt.outputs.keys())

    def _checked(self, output: StrPath) -> Path:
        path, name = local_path(output), self._format.name
        if os.fspath(output).endswith("/") and not self._format.is_folder(self._options.shards is not None):
            raise UsageError(f"-o {output} is a folder, and {name} writes files. Name them, as in {output}train.")
        path = path.resolve() if path.is_symlink() else path
        if path.name in ("", ".."):
            raise UsageError(f"-o {path} has no name for the export. Give one, as in {path / 'train'}.")
        return path

    def _require_replaceable(self) -> None:
        """Require that no input is in the way and, without `overwrite`, no file that we did not write."""
        _, files, receipt = self._planned
        require_outside_stores(self.output, [store.path for store in self.request.stores])
        self._publisher.settle()
        names = [*files.names(files.whole), *self._records]
        present, ours = self._files_named(names) | self._files_read_with(names), self._earlier_files()
        ours |= self._shards.placed_files()
        for name in names:
            if (path := self._home / name).is_dir() and not any(each.startswith(f"{name}/") for each in ours):
                raise UsageError(f"{path} is a folder, and this export writes a file there. Choose another -o.")
        self._require_own(present | ours, ours)
        earlier = not self._options.overwrite and earlier_export(self.output)
        if earlier and not all(phase.differs_from(earlier) for phase in receipt.after):
            raise UsageError(f"{self.output} is an earlier phase of this export. {_CURE}.")
        if earlier and _is_same_command(earlier, receipt) and receipt.differs_from(earlier):
            raise UsageError(
                f"An earlier release wrote other rows to {self.output}, so a run that is under way could not resume on "
                f"these. {_CURE}."
            )

    def _require_own(self, names: set[str], ours: set[str]) -> None:
        paths = {name: self._home / name for name in sorted(names)}
        _require_no_input(list(filter(Path.is_file, paths.values())), self.request.stores)
        ours = ours | {*self._records[1:]}  # a usage file is of no use once its receipt has been removed
        strangers = names - ours and names - ours - self._earlier_files()
        if strangers and not self._options.overwrite:
            raise UsageError(
                f"No export to {self.output} wrote {some([str(paths[name]) for name in sorted(strangers)])}. "
                f"{_CURE}, which replaces only files of the same names."
            )

    def _earlier_files(self) -> set[str]:
        earlier = earlier_export(self.output)
        path = located(receipt_path(self.output))
        return {path.name, usage_path(path).name, *earlier.outputs} if earlier else set()

    def _files_named(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if os.path.lexists(self._home / name) and not (self._home / name).is_dir()}

    def _files_read_with(self, names: list[str]) -> set[str]:
        """Return the files that a trainer would read with these: others of their series, or in their folder."""
        home, series = self._home, {_NUMBER.sub("_", name) for name in names if self._options.shards}
        tops = {Path(name).parts[0] for name in names if "/" in name}
        numbered = (path.name for path in home.glob("*_*") if _NUMBER.search(path.name))
        within = (str(path.relative_to(home)) for top in tops for path in (home / top).rglob("*"))
        return self._files_named([*tops, *within, *(name for name in numbered if _NUMBER.sub("_", name) in series)])


def earlier_export(output: Path) -> Receipt | None:
    receipt = find_receipt(receipt_path(output))
    return receipt if receipt and receipt.outputs else None  # a mix's has none


def damage_of_export(output: Path) -> list[str]:
    receipt = read_receipt(path := located(receipt_path(output)))
    usage = {usage_path(path).name: receipt.usage.checksum} if receipt.usage else {}
    return damaged_files(output.parent, receipt.outputs | usage, Memo.for_output(output), path)


def _check_data(parts: Iterable[Part]) -> None:
    """Check the files of these parts that planning has not."""
    checksums = checksums_of(parts, DATA_FILES.__contains__)
    with progress(sum(checksum.bytes for checksum in checksums.values())):
        require_intact(checksums)


def _is_same_command(earlier: Phase, now: Phase) -> bool:
    """Tell whether only the defaults of two releases can differ between two exports."""
    one, other = (
        dataclasses.replace(each, overflow=each.overflow or "split", shuffle=None, split_by=None)
        for each in (earlier.settings, now.settings)
    )
    stores = [[(each.checksum, each.weight) for each in phase.stores] for phase in (earlier, now)]
    return earlier.version < now.version and one == other and stores[0] == stores[1]


def _require_no_input(files: list[Path], stores: Iterable[StoreParts]) -> None:
    """Refuse a file that a store was built from. It is known by its contents, or after an edit by its real path."""
    sizes = {path: path.stat().st_size for path in files}
    for store in stores if files else ():
        inputs = store.manifest.identity.inputs
        contents, known_sizes = {(each.size, each.hash) for each in inputs if each.size}, {each.size for each in inputs}
        names = {os.path.basename(each) for path in files for each in (path, path.resolve())}
        named = [each.path for each in inputs if os.path.basename(each.path) in names]
        places = {(folder / path).resolve() for path in named for folder in (Path(), store.path.parent)}
        for path, size in sizes.items():
            is_alike = size in known_sizes and (size, InputFile(str(path), "", size).hash_of_ends()) in contents
            if is_alike or path.resolve() in places:
                raise UsageError(
                    f"{path} is an input of {store.path}, and would be lost or mixed in. Choose another -o."
                )


def require_outside_stores(output: Path, stores: Iterable[Path]) -> None:
    for store in stores:
        if output.resolve().is_relative_to(store.resolve()):
            raise UsageError(f"{output} lies in the store {store}. Choose another -o.")
