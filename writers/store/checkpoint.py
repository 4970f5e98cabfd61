"""What a running build keeps in the store's UNFINISHED folder: its checkpoint, and a heartbeat for `status`.

What grows with the number of inputs is written once, so that a checkpoint costs the same for a million files: the
build's identity has a file of its own, and the counts of each finished input are appended to a journal.
"""

import dataclasses
import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, convert, to_builtins
from msgspec.structs import replace

from tokenmill.core.counts import FileCounts, Ledger, Position, Statistics
from tokenmill.core.errors import TokenmillError
from tokenmill.core.options import JsonObject
from tokenmill.core.settings import Settings
from tokenmill.writers.disk.files import MALFORMED, json_lines, read_json, replacing, write_json
from tokenmill.writers.disk.growing import Checksum, GrowingFile
from tokenmill.writers.disk.publishing import process_status, require_locks
from tokenmill.writers.store.folder import has_manifest
from tokenmill.writers.store.identity import Aspect, BuildIdentity, CutRule, InputRecord, differences
from tokenmill.writers.store.manifest import REVISION, Layout, Manifest, read_manifest
from tokenmill.writers.store.names import CHECKPOINT, HEARTBEAT, IDENTITY, JOURNAL, UNFINISHED

CHECKPOINT_VERSION = 1
# If the error that stopped a build names one of these as its cure, the next run may change it.
MENDABLE = ("sample", "source_key", "column", "store_column", "where", "reasoning", "ignore_key", "exclude")

# Another machine's processes cannot be seen, so its build counts as running for this long after a beat.
MAX_HEARTBEAT_AGE_S = 180


class Checkpoint(Struct):
    """A point from which a build can go on. `journal` has the journal's size, if the build has begun one."""

    identity: BuildIdentity
    layout: Layout
    ledger: Ledger
    cut_rule: CutRule = CutRule()
    journal: Checksum | None = None
    revision: int = 1
    # The point before the first row of a file that may yet be refused, and that file's number.
    fallback: "Checkpoint | None" = None
    unverified_file: int | None = None
    named_flags: list[str] = []

    @classmethod
    def at_end_of(cls, manifest: Manifest) -> "Checkpoint":
        identity = manifest.identity
        input_bytes = sum(file.size or 0 for file in identity.inputs)
        ledger = Ledger(manifest.statistics, Position(len(manifest.files)), input_bytes, files=manifest.files)
        cut_rule = identity.shard_range.cut_rule if identity.shard_range else CutRule()
        return cls(identity, manifest.layout, ledger, cut_rule, revision=manifest.run.revision)

    def follows(self, cut_rule: CutRule) -> bool:
        revision = REVISION if self.revision == 2 and "mask" not in self.layout.fields else self.revision
        return (revision, self.cut_rule) == (REVISION, cut_rule)

    def conflicts(self, wanted: BuildIdentity, aspects: Aspect = Aspect.ALL) -> list[str]:
        """List the changes that forbid resuming as `wanted`."""
        # A limit that no row has met yet can be raised, and that is the cure for the first row to meet it.
        is_raised = wanted.settings.max_row_mb > self.identity.settings.max_row_mb
        if is_raised and "too_large" not in self.ledger.statistics.rows.bad:
            aspects &= ~Aspect.ROW_LIMIT
        if wanted.settings.force_resume:
            aspects &= ~Aspect.CODE
        settings, inputs = self._settings_beside(wanted.settings), self._inputs_beside(wanted.inputs)
        return differences(replace(self.identity, settings=settings, inputs=inputs), wanted, aspects)

    def _settings_beside(self, wanted: Settings) -> Settings:
        """Return the settings, with each change that would have made no difference to the rows so far."""
        own, statistics = self.identity.settings, self.ledger.statistics
        named = [*own.column.values(), *own.row_columns]
        spare = [key for key in named if all(each.all_lack(f"column:{key}") for each in self.ledger.files)]
        is_harmless = {
            "sample": all(own.sample.get(name) == wanted.sample.get(name) for name in statistics.rows_by_source),
            "column": wanted.column == {name: key for name, key in own.column.items() if key not in spare},
            "store_column": wanted.store_column == tuple(key for key in own.store_column if key not in spare),
            "ignore_key": {*own.ignore_key} <= {*wanted.ignore_key} and not statistics.rows.bad,
        }
        return dataclasses.replace(own, **{name: getattr(wanted, name) for name in is_harmless if is_harmless[name]})

    def _inputs_beside(self, wanted: list[InputRecord]) -> list[InputRecord]:
        """Return the inputs, with each of which nothing is stored taken as it is now, since such a file may change."""
        position = self.ledger.position
        begun = position.file + (position.piece > 0)
        inputs = list(self.identity.inputs)
        if "exclude" in self.named_flags and not self.identity.shard_range:
            return inputs[:begun] + wanted[begun:]
        for index in range(begun, min(len(inputs), len(wanted))):
            inputs[index] = wanted[index] if wanted[index].name == inputs[index].name else inputs[index]
        return inputs


def read_checkpoint(store: Path) -> Checkpoint | None:
    folder = store / UNFINISHED
    if not (folder / CHECKPOINT).exists():
        return None
    try:
        saved = read_json(folder / CHECKPOINT, dict)
        if saved.get("version", 1) > CHECKPOINT_VERSION:
            raise TokenmillError(f"A later tokenmill began {store}. Upgrade, or start again with --overwrite.")
        identity = BuildIdentity.from_json(read_json(folder / IDENTITY, dict))
        return _restored(saved, identity, (folder / JOURNAL).read_bytes().splitlines(keepends=True))
    except (FileNotFoundError, *MALFORMED) as error:
        raise TokenmillError(
            f"The checkpoint in {folder} is damaged ({error}). Start again with --overwrite."
        ) from None


def _restored(saved: JsonObject, identity: BuildIdentity, journal: list[bytes]) -> Checkpoint:
    fallback = saved.get("fallback") and _restored({**saved, **saved["fallback"], "fallback": None}, identity, journal)
    checkpoint = convert({**saved, "identity": identity, "fallback": fallback}, Checkpoint)
    lines = journal[: checkpoint.ledger.position.file]
    if len(lines) != checkpoint.ledger.position.file:
        raise ValueError(f"{JOURNAL} is cut short")
    checkpoint.ledger.files[:0] = convert(list(map(json.loads, lines)), list[FileCounts])
    checkpoint.journal = Checksum(sum(map(len, lines)), "0")
    return checkpoint


def snapshot(layout: Layout, ledger: Ledger) -> JsonObject:
    """Return a copy of a build's state, without the finished files' counts, which the journal has."""
    current = ledger.position.file
    return to_builtins({"layout": layout, "ledger": replace(ledger, files=ledger.files[current : current + 1])})


def final_statistics(store: Path) -> Statistics | None:
    """Return the counts of a build that has read all its input, though it may not be finished."""
    with suppress(OSError, *MALFORMED):  # first, since the checkpoint goes only after the manifest has come
        saved = read_json(store / UNFINISHED / CHECKPOINT, dict)
        return convert(saved["ledger"]["statistics"], Statistics) if saved["has_ended"] else None
    return read_manifest(store, with_inputs=False).statistics if has_manifest(store) else None


def read_progress(store: Path) -> Checkpoint | None:
    """Return how far a build has got: the end of its store if it is finished, and otherwise its last checkpoint."""
    return Checkpoint.at_end_of(read_manifest(store)) if has_manifest(store) else read_checkpoint(store)


class CheckpointWriter:
    """Writes the checkpoints of one run, which goes on from `start`. `fallback` is a `snapshot` to go back to."""

    def __init__(self, store: Path, start: Checkpoint) -> None:
        self._folder = store / UNFINISHED
        self._folder.mkdir(exist_ok=True)
        self._cut_rule = start.cut_rule
        self.fallback = snapshot(start.fallback.layout, start.fallback.ledger) if start.fallback else None
        self.unverified_file = start.unverified_file if start.fallback else None
        self.named_flags: list[str] = []
        if start.journal is None:
            self.discard()  # an earlier checkpoint would not match the files that are about to be written
        else:
            self._write(start.layout, start.ledger)  # it may be a fallback, to which the files are about to be cut
        self._journal = GrowingFile(self._folder / JOURNAL, start.journal)
        self._journaled = start.ledger.position.file if start.journal else 0
        head, inputs = json.dumps(start.identity.head_json()).encode(), b",".join(json_lines(start.identity.inputs))
        with replacing(self._folder / IDENTITY) as file:
            file.write(b'%s, "inputs": [%s]}' % (head[:-1], inputs))

    def save(self, layout: Layout, ledger: Ledger, has_ended: bool = False) -> None:
        """Swap in a new checkpoint. `layout` must describe data that is on the disk already."""
        current = ledger.position.file
        self._journal.append(b"\n".join([*json_lines(ledger.files[self._journaled : current]), b""]))
        self._journaled = current
        self._journal.sync()
        self._write(layout, ledger, has_ended)

    def _write(self, layout: Layout, ledger: Ledger, has_ended: bool = False) -> None:
        require_locks()
        saved = {
            "version": CHECKPOINT_VERSION,
            "revision": REVISION,
            "cut_rule": self._cut_rule,
            "has_ended": has_ended,
            "named_flags": self.named_flags,
            **snapshot(layout, ledger),
        }
        if self.unverified_file == ledger.position.file:
            saved |= {"fallback": self.fallback, "unverified_file": self.unverified_file}
        write_json(self._folder / CHECKPOINT, saved)

    def discard(self) -> None:
        (self._folder / CHECKPOINT).unlink(missing_ok=True)

    def close(self) -> None:
        self._journal.close()


class Heartbeat(Struct):
    """A build's last report of itself. `process` is its id and its start time, and `at` is the time of the report."""

    done_bytes: int
    total_bytes: int | None
    bytes_per_s: float
    error: str | None
    host: str
    process: str
    in_slurm: bool
    at: float

    @property
    def is_alive(self) -> bool:
        if self.error is None and self.host == socket.gethostname():
            return _process_name(int(self.process.partition("@")[0])) == self.process
        return self.error is None and time.time() - self.at < MAX_HEARTBEAT_AGE_S


def beat(store: Path, done_bytes: int, total_bytes: int | None, bytes_per_s: float, error: str | None = None) -> None:
    host, process, in_slurm = socket.gethostname(), _process_name(os.getpid()), "SLURM_JOB_ID" in os.environ
    state = Heartbeat(done_bytes, total_bytes, bytes_per_s, error, host, process, in_slurm, time.time())
    path = store / UNFINISHED / HEARTBEAT
    with suppress(OSError), replacing(path, is_durable=False) as file:  # a lost heartbeat must not fail the build
        file.write(json.dumps(to_builtins(state)).encode())


def read_heartbeat(store: Path) -> Heartbeat | None:
    with suppress(OSError, ValueError):
        return read_json(store / UNFINISHED / HEARTBEAT, Heartbeat)
    return None


def _process_name(pid: int) -> str:
    """Return a process's id with its start time, since ids are used again. It is empty if the process has ended."""
    status = process_status(pid)
    return f"{pid}@{status[19]}" if status and status[0] != "Z" else ""
