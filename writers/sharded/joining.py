"""The parts of a store as one whole. The joint manifest of shards is the one that a single run would have written."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tokenmill.writers.errors import TokenmillError
from tokenmill.writers.manifest import Layout, Manifest, read_manifest
from tokenmill.writers.part import Part
from tokenmill.writers.sharded.shards import open_shards
from tokenmill.writers.statistics import Statistics
from tokenmill.writers.store_folder import PARTS, REJECTS, TOKENIZER_FOLDER, is_sharded


class Placement(NamedTuple):
    """Where a part lies in the whole: which input is its first, and how many of that input's rows came before it."""

    first_input: int = 0
    rows_before: int = 0

    def row(self, file: int, row: int) -> int:
        """Return the true number of a row that the part counted so in its own input `file`."""
        return row if file else row + self.rows_before


class StoreParts:
    """A finished store as parts: its own folder, or one for each shard. `head` is its manifest without inputs."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.is_sharded = is_sharded(self.path)
        self.parts = open_shards(self.path) if self.is_sharded else [Part(self.path)]
        self.head = joined_head(self.parts) if self.is_sharded else self.parts[0].head
        if self.is_sharded and not self.head.statistics.samples:
            raise TokenmillError(
                f"No shard of {self.path} kept a sample. {self.head.statistics.rows}. Check the corpus and the filters."
            )

    @cached_property
    def _joined(self) -> tuple[Manifest, list[Placement]]:
        return joined_manifest(self.parts) if self.is_sharded else (read_manifest(self.path), [Placement()])

    @property
    def manifest(self) -> Manifest:
        return self._joined[0]

    @property
    def placements(self) -> list[Placement]:
        return self._joined[1]

    @property
    def tokenizer_path(self) -> Path | None:
        tokenizer, first = self.head.identity.tokenizer, next(filter(len, self.parts), self.parts[0])
        return first.path / TOKENIZER_FOLDER / tokenizer.file if tokenizer and tokenizer.file else None

    @property
    def rejects_name(self) -> str:
        """The path or pattern of the store's bad rows, from its folder."""
        return f"{PARTS}/*/{REJECTS}" if self.is_sharded else REJECTS


def joined_head(parts: Sequence[Part]) -> Manifest:
    """Return the parts' joint manifest without its inputs. It has no checksums, since each part has its own files."""
    heads = [part.head for part in parts if part.head.statistics.rows.read] or [parts[0].head]
    statistics = Statistics()
    for head in heads:
        statistics.add(head.statistics)
    layout = Layout(
        fields=next((head.layout.fields for head in heads if head.layout.fields), {}),
        source_names=list(dict.fromkeys(name for head in heads for name in head.layout.source_names)),
        largest_id=max(head.layout.largest_id for head in heads),
    )
    tokenizers = [head.identity.tokenizer for head in heads if head.identity.tokenizer]
    identity = replace(
        heads[0].identity,
        tokenizer=replace(tokenizers[0], vocab_size=max(each.vocab_size for each in tokenizers))
        if tokenizers
        else None,
        forced_resumes=[],
        skipped={path: reason for head in heads for path, reason in head.identity.skipped.items()},
        shard_range=None,
        accepts_other_code=False,
        inputs=[],
    )
    return Manifest(layout, identity, statistics, [], heads[0].run)


def joined_manifest(parts: Sequence[Part]) -> tuple[Manifest, list[Placement]]:
    """Return the parts' joint manifest, and where each part lies in it."""
    whole, placements, samples_before = joined_head(parts), [], 0
    for part in parts:
        own = read_manifest(part.path)
        inputs, shard_range = own.identity.inputs, own.identity.shard_range
        placement = Placement(len(whole.files))
        if inputs and shard_range and shard_range.start.piece:  # it begins within the previous part's last file
            placement = Placement(len(whole.files) - 1, whole.files[-1].lines)
            whole.files[-1].add(own.files.pop(0))
            del inputs[0]
        whole.files += own.files
        whole.identity.inputs += inputs
        whole.identity.forced_resumes += [
            replace(
                forced,
                sample=forced.sample + samples_before,
                input=forced.input + placement.first_input,
                row=placement.row(forced.input, forced.row),
            )
            for forced in own.identity.forced_resumes
        ]
        placements.append(placement)
        samples_before += len(part)
    return whole, placements
