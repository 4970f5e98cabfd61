"""Runs an export, or one shard of it, and prints its summary."""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec import to_builtins
from msgspec.structs import replace

from tokenmill.core.console import Progress, say
from tokenmill.core.errors import UsageError, writing
from tokenmill.core.phrases import counted, ranges
from tokenmill.core.settings import JsonObject, StrPath
from tokenmill.core.shards import parse_shard
from tokenmill.core.urls import local_path
from tokenmill.exporting.request import Request, Stores, check_data, contents_of_inputs
from tokenmill.exporting.summary import some, summarize, warn
from tokenmill.workers.inputs.input_file import InputFile
from tokenmill.writers.export.exporter import Export, Share, divided
from tokenmill.writers.export.formats.format import Format
from tokenmill.writers.export.shards import Shards, forget_shards
from tokenmill.writers.export.staging import files_of_other_splits, staged
from tokenmill.writers.plan.receipt import Receipt, find_receipt, receipt_path, write_receipt
from tokenmill.writers.store.integrity import checksum_of


class Exporter:
    """One export. Making it checks the arguments, and opens no file. `options` are those of a `Request`."""

    def __init__(
        self,
        stores: Stores,
        output: StrPath | None,
        format: Format,
        *,
        shard: str | tuple[int, int] | None = None,
        shards: int | None = None,
        workers: int | None = None,
        quiet: bool = False,
        **options: Any,
    ) -> None:
        self._format, self._quiet = format, quiet
        self._shard = None if shard is None else parse_shard(shard)
        shards = self._shard[1] if self._shard and shards is None else shards
        self.request = Request(stores, format, shards=shards, **options)
        self._workers = 1 if self._format.links_files else workers
        self._started = time.monotonic()
        self._output = None if output is None else self._checked(output)
        self._left_in_place: set[str] = set()  # files of an earlier export
        if workers is not None and workers < 1:
            raise UsageError("--workers must be at least 1.")
        if shard and self._format.links_files:
            raise UsageError(f"The files of {self._format.name} name each other, so one run writes all. Drop --shard.")

    @property
    def output(self) -> Path:
        if self._output is None:
            raise UsageError("Name the file, prefix or folder to write with -o.")
        return self._output

    def dry_run(self, closing: str = "Nothing was written.") -> JsonObject:
        planner, receipt = self.request.plan()
        if self._output:
            self._require_outside_stores()
            self._require_replaceable(Export(planner, self._format, self._output, receipt.boundary_tokens.pad))
        return self._report(receipt, [], None, closing, with_table=True)

    def run(self, with_receipt: bool = True) -> JsonObject:
        self._require_outside_stores()
        planner, receipt = self.request.plan()
        export = Export(planner, self._format, self.output, receipt.boundary_tokens.pad)
        self._require_replaceable(export)
        if self._shard:
            return self._run_shard(export, receipt, *self._shard)
        check_data(self.request.parts, self._quiet)
        path = receipt_path(self.output)
        replaced = find_receipt(path)
        with writing(self.output, "export again"), staged(self.output, export.places) as stage:
            receipt, paths = self._write(export, export.whole, stage, receipt)
            if with_receipt:
                write_receipt(stage / path.name, receipt, path.parent)
        forget_shards(self.output)
        earlier = (path.parent / name for name in replaced.outputs.keys() - receipt.outputs) if replaced else ()
        self._left_in_place |= set(map(str, filter(Path.exists, earlier)))
        closing = f"Wrote {some(paths)} in {self._elapsed}." + (f" The receipt is {path}." if with_receipt else "")
        return self._report(receipt, paths, path, closing)

    def _run_shard(self, export: Export, receipt: Receipt, index: int, count: int) -> JsonObject:
        shards, share = Shards(self.output, receipt.signature, count), divided(export.whole, index, count)
        with writing(self.output, "run this shard again"):
            with shards.staged(index) as stage:
                check_data(export.parts_read_for(share), self._quiet)
                receipt, paths = self._write(export, share, stage, receipt)
                shards.publish(index, stage, export.places, receipt)
            missing = shards.finish(export.places, receipt)
        path = receipt_path(self.output)
        closing = f"Shard {index} of {count} wrote {counted(len(receipt.outputs), 'file')} in {self._elapsed}. "
        closing += f"Still to come: shards {ranges(missing)}." if missing else f"All are done. The receipt is {path}."
        return self._report(receipt, paths, None if missing else path, closing)

    def _write(self, export: Export, share: Share, stage: Path, receipt: Receipt) -> tuple[Receipt, list[str]]:
        """Write a share of the files. Return the receipt with their checksums, and the paths that they will have."""
        with Progress(export.tokens_to_move(share) * 4, 0, self._quiet) as progress:

            def advance(tokens: int) -> None:
                progress.advance(tokens * 4, 0)

            if max(map(len, share)) > 1:
                from tokenmill.exporting.side_by_side import write_side_by_side

                known = write_side_by_side(export, share, stage, self._workers, advance)
            else:
                known = export.write(share, stage, advance)
        for part in self.request.parts:
            part.check_unchanged()
        if receipt.settings.split:
            prefix = self._format.split_prefix(self.output)
            self._left_in_place = set(files_of_other_splits(stage, self.output.parent, prefix, receipt.settings.split))
        files = sorted(path for path in stage.rglob("*") if path.is_file())
        outputs = {str(path.relative_to(stage)): known.get(path) or checksum_of(path) for path in files}
        return replace(receipt, outputs=outputs), [
            str(self.output.with_name(name)) for name in sorted(os.listdir(stage))
        ]

    def _report(
        self, receipt: Receipt, paths: list[str], receipt_at: Path | None, closing: str, with_table: bool = False
    ) -> JsonObject:
        if not self._quiet:
            say("\n".join([*summarize(receipt, self.request.vocabulary, with_table), "", closing]))
        warn(receipt, self.request.stores, self._format, sorted(self._left_in_place))
        return {
            "format": self._format.name,
            "bos": receipt.boundary_tokens.bos,
            "eos": receipt.boundary_tokens.eos,
            "paths": paths,
            "receipt": receipt_at and str(receipt_at),
            "splits": to_builtins(receipt.splits),
        }

    @property
    def _elapsed(self) -> str:
        return f"{time.monotonic() - self._started:.1f} s"

    def _checked(self, output: StrPath) -> Path:
        path, name = local_path(output), self._format.name
        if os.fspath(output).endswith("/") and not self._format.is_folder(self.request.settings.shards is not None):
            raise UsageError(f"-o {output} is a folder, and {name} writes files. Name them, as in {output}train.")
        path = path.resolve() if path.is_symlink() else path
        if path.name in ("", ".."):
            raise UsageError(f"-o {path} has no name for the export. Give one, as in {path / 'train'}.")
        return path

    def _require_replaceable(self, export: Export) -> None:
        export.check_replaceable()
        for path in filter(Path.is_file, (self.output.parent / place for place in export.places)):
            found = InputFile(str(path), path.name, path.stat().st_size).record()
            for store in self.request.stores:
                if found.size and (found.size, found.hash) in contents_of_inputs(store):
                    raise UsageError(f"{path} is an input of {store.path}, and would be lost. Choose another -o.")

    def _require_outside_stores(self) -> None:
        require_outside_stores(self.output, [store.path for store in self.request.stores])


def require_outside_stores(output: Path, stores: Iterable[Path]) -> None:
    home = output.resolve().parent
    for store in stores:
        if home.is_relative_to(store.resolve()):
            raise UsageError(f"{output} lies in the store {store}. Choose another -o.")
