"""One shard of a build: its inputs, and its part of a store that other shards may be writing at the same moment."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

from tokenmill.core.console import say
from tokenmill.core.errors import TokenmillError
from tokenmill.corpora.rules import ReaderRule
from tokenmill.workers.inputs.input_file import Inputs
from tokenmill.workers.inputs.shard_ranges import Division
from tokenmill.writers.disk.files import make_folder
from tokenmill.writers.store.checkpoint import read_progress
from tokenmill.writers.store.folder import (
    UNFINISHED,
    clear_flat,
    clear_parts,
    has_manifest,
    is_flat_store,
    part_numbers,
    require_own,
)
from tokenmill.writers.store.identity import CutRule
from tokenmill.writers.store.parts import part_path

_MAX_PARTS_ASKED = 8  # of what may be thousands, by each of as many shards


def inputs_of_shard(store: Path, rule: ReaderRule, inputs: Inputs, shard: int, count: int) -> Inputs:
    """Return the shard's range of the inputs."""
    division = Division(inputs, rule.input_options, count)
    if not (rule.settings.overwrite or has_manifest(part_path(store, shard, count))):
        require_same_rules(store, count, rule.input_options.cut_rule)
    idle = division.why_idle(shard)
    if idle:
        say(f"Warning: this shard is idle. {idle}")
    return division.inputs_of(shard)


def require_same_rules(store: Path, count: int, cut_rule: CutRule) -> None:
    """Require that a shard which has work to do would read its rows as the others have."""
    for index, _ in islice(part_numbers(store), _MAX_PARTS_ASKED):
        begun = None
        with suppress(TokenmillError, OSError):  # its shard may be clearing it
            begun = read_progress(part_path(store, index, count))
        if begun:
            begun.require_rules(store, cut_rule)


def check_layout(store: Path, count: int, overwrite: bool) -> None:
    require_own(store)
    other_counts = {other for _, other in part_numbers(store, but_of=count)}
    if (other_counts or is_flat_store(store)) and not overwrite:
        kind = (
            f"has the parts of {min(other_counts)} shards" if other_counts else "is a store that was built in one run"
        )
        raise TokenmillError(f"{store} {kind}. Choose another -o, or replace it with --overwrite.")


def prepare_part(store: Path, shard: int, count: int, overwrite: bool) -> Path:
    """Make the shard's folder. This removes only what no shard of this build writes, so all may do it at once."""
    check_layout(store, count, overwrite)
    part = part_path(store, shard, count)
    require_own(part)
    if not is_flat_store(part):  # first, so that the others take the folder for a store while it is cleared
        make_folder(part / UNFINISHED)
    if is_flat_store(store):
        clear_flat(store)
    clear_parts(store, but_of=count)
    return part
