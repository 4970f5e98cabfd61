"""Runs an export, and prints its summary."""

import time
from collections.abc import Sequence
from pathlib import Path

from tokenmill.core.console import Progress, say
from tokenmill.core.errors import UsageError, writing
from tokenmill.core.settings import JsonObject
from tokenmill.exporting.boundary_tokens import Vocabulary
from tokenmill.exporting.summary import describe_boundary_tokens, summarize, warnings
from tokenmill.writers.export.exporter import Export
from tokenmill.writers.export.formats.format import Format
from tokenmill.writers.plan.settings import BoundaryTokens, ExportSettings
from tokenmill.writers.store.integrity import require_intact, sample_checksums
from tokenmill.writers.store.parts import StoreParts


def run_export(
    stores: Sequence[StoreParts],
    weights: Sequence[float] | None,
    output: Path,
    format: Format,
    settings: ExportSettings,
    boundaries: BoundaryTokens,
    vocabulary: Vocabulary,
    quiet: bool = False,
) -> JsonObject:
    started = time.monotonic()
    output = output.resolve() if output.is_symlink() else output
    if output.name in ("", ".."):
        raise UsageError(f"-o {output} has no name for the export. Give one, as in {output / 'train'}.")
    for store in stores:
        if output.resolve().parent.is_relative_to(store.path.resolve()):
            raise UsageError(f"{output} lies in the store {store.path}. Choose another -o.")
    checksums = sample_checksums(stores)
    with Progress(sum(checksum.bytes for checksum in checksums.values()), 0, quiet) as progress:
        require_intact(checksums, lambda size: progress.advance(size, 0))  # first, since the plan trusts the files
    planned = Export(stores, weights, format, settings, boundaries)
    progress = Progress(planned.tokens_to_move * 4, 0, quiet)
    with writing(output, "export again"), progress:
        report = planned.write(output, lambda tokens: progress.advance(tokens * 4, 0))
    report = {"format": format.name, "bos": boundaries.bos, "eos": boundaries.eos, **report}
    if not quiet:
        say(
            "\n".join(
                [*describe_boundary_tokens(boundaries, vocabulary, report), *summarize(report, settings, started)]
            )
        )
    for warning in warnings(report, format, settings, planned.has_masks, planned.other_splits):
        say(f"Warning: {warning}")
    return report
