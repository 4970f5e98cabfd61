"""One shard of a build: its inputs, and its part of a store that other shards may be writing at the same moment."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from tokenmill.building.identity import identify
from tokenmill.building.stale_rows import require_current_rows
from tokenmill.core.console import say
from tokenmill.core.errors import TokenmillError
from tokenmill.corpora.rules import ReaderRule
from tokenmill.workers.inputs.input_file import Inputs
from tokenmill.workers.inputs.shard_ranges import Division
from tokenmill.writers.disk.files import make_folder
from tokenmill.writers.store.checkpoint import read_progress
from tokenmill.writers.store.folder import UNFINISHED, clear_flat, clear_parts, is_flat_store, part_numbers, require_own
from tokenmill.writers.store.identity import Aspect, CutRule
from tokenmill.writers.store.parts import part_path

_MAX_PARTS_ASKED = 8  # of what may be thousands, by each of as many shards


def inputs_of_shard(store: Path, rule: ReaderRule, inputs: Inputs, shard: int, count: int) -> Inputs:
    """Return the shard's range of the inputs."""
    division = divide(store, rule, inputs, shard, count)
    for index in islice(_other_parts(store, shard, count), 0 if rule.settings.overwrite else _MAX_PARTS_ASKED):
        _require_current_sibling(part_path(store, index, count), rule, inputs)
    idle = division.why_idle(shard)
    if idle:
        say(f"Warning: this shard is idle. {idle}")
    return division.inputs_of(shard)


def _other_parts(store: Path, shard: int, count: int) -> Iterator[int]:
    return (index for index, of in part_numbers(store) if of == count and index != shard)


def _require_current_sibling(part: Path, rule: ReaderRule, inputs: Inputs) -> None:
    begun = None
    with suppress(TokenmillError, OSError):  # its shard may be clearing it
        begun = read_progress(part)
    if begun:
        require_current_rows(part, begun, rule, inputs)


def divide(store: Path, rule: ReaderRule, inputs: Inputs, shard: int, count: int) -> Division:
    """Divide the inputs as this shard sees them. The rule takes on the cut rule that the store was begun with."""
    rule.input_options = rule.input_options.cut_by(_begun_rule(store, rule, shard, count))
    return Division(inputs, rule.input_options, count)


def _begun_rule(store: Path, rule: ReaderRule, shard: int, count: int) -> CutRule:
    """Return the cut rule of the shard's own part, or else of another part, which an earlier release may have begun."""
    wanted = identify(rule, Inputs())
    others = _other_parts(store, shard, count)
    for index in islice(chain([] if rule.settings.overwrite else [shard], others), _MAX_PARTS_ASKED):
        with suppress(TokenmillError, OSError):  # its shard may be clearing it
            begun = read_progress(part_path(store, index, count))
            if begun and not begun.conflicts(wanted, Aspect.TOKENIZER | Aspect.SETTINGS | Aspect.CODE):
                return begun.cut_rule
    return rule.input_options.cut_rule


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
