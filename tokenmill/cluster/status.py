"""How far each shard of a step is: from its files, the record of its tasks, and Slurm's queue."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from tokenmill.cluster import slurm
from tokenmill.cluster.slurm import Job, Task, cancel_command
from tokenmill.core.console import scaled, warn
from tokenmill.core.errors import TokenmillError
from tokenmill.core.phrases import printable, ranges, table
from tokenmill.core.urls import local_path, without_secrets
from tokenmill.curation.scratch import Division, Scratch
from tokenmill.training.exporter import ExportShards, damage_of_export, earlier_export
from tokenmill.writers.disk.files import write_json
from tokenmill.writers.disk.publishing import LOCK, Publisher, is_held
from tokenmill.writers.store.checkpoint import read_heartbeat
from tokenmill.writers.store.folder import (
    has_manifest,
    is_being_appended_to,
    is_flat_store,
    is_store,
    is_unfinished,
    part_path,
)
from tokenmill.writers.store.integrity import Memo, find_damage
from tokenmill.writers.store.manifest import read_manifest
from tokenmill.writers.store.names import CHECKPOINT, SLURM, UNFINISHED
from tokenmill.writers.store.parts import open_shards, shard_count
from tokenmill.writers.store.successor import successor_of

SIGNATURE = "signature"  # a file with the fingerprint of a submitted export

Queue = dict[int, Task]  # by shard or, for a selection, by its shards' numbers through all passes

_TAIL_BYTES = 1 << 13
# Slurm's own line, as in "*** JOB 7 ON node3 CANCELLED AT 2026-01-02T03:04:05 DUE TO PREEMPTION ***".
_ENDED_BY_SLURM = re.compile(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]*[A-Z]))?", re.IGNORECASE)
_FAILURES = {
    "PREEMPTION": "It was preempted, and Slurm did not requeue it: only PreemptMode=REQUEUE does that.",
    "TIME LIMIT": "It reached its time limit before it could requeue itself.",
    "NODE FAILURE": "Its node failed.",
    "": "It was cancelled.",
}

_MAX_SHOWN_ERRORS = 10


class TaskRecord:
    """The record of the tasks that write a store or an export, and of the clusters on which any may still be."""

    def __init__(self, output: Path, folder: Path | None = None) -> None:
        self.folder = (folder or output / SLURM).absolute()
        self._path = self.folder / "submissions.json"
        # An array's comment is this and its first task. It tells whose it is, even if we die before recording it.
        self.tag = f"tokenmill:{xxh3_64_hexdigest(os.fsencode(output.resolve()))}:"
        self.reload()

    @classmethod
    def of_export(cls, output: Path) -> "TaskRecord":
        return cls(output, output.with_name(f".{output.name}.slurm"))

    def reload(self) -> None:
        saved = json.loads(self._path.read_bytes()) if self._path.exists() else {}
        self.shard_count: int | None = saved.get("shards")
        self._tasks: dict[str, str] = saved.get("tasks", {})
        self._clusters: list[str] = saved.get("clusters", [])

    def in_queue(self) -> Queue:
        """Return the task of each shard that is still in a queue."""
        queue: Queue = {}
        for cluster in (self._clusters or [slurm.local_cluster()]) if self.folder.exists() else ():
            try:
                tasks = slurm.queued_tasks(self.folder.stat().st_uid, cluster)
            except TokenmillError as error:
                if cluster == slurm.local_cluster():
                    raise
                raise TokenmillError(
                    f"{error}\nTasks were submitted to cluster {cluster}. Try again where it can be reached, or "
                    f"delete {self._path} if none is left there."
                ) from None
            own = (task for task in tasks if task.comment.startswith(self.tag))
            queue |= {int(task.comment.removeprefix(self.tag)) + task.array_index: task for task in own}
        return queue

    def log_of(self, shard: int) -> str | None:
        """Return the log of the shard's last submission, if it has had one."""
        return f"{self.folder}/{self._tasks[str(shard)]}.log" if str(shard) in self._tasks else None

    def begin(self, shard_count: int, clusters: Iterable[str], anew: bool) -> None:
        """Record where to look for tasks before any is submitted, in case we die before sbatch answers."""
        if anew or shard_count != self.shard_count:
            self._tasks = {}
        self.shard_count, self._clusters = shard_count, sorted(set(clusters))
        self._save()

    def add(self, job: Job, first_shard: int, indices: Iterable[int]) -> None:
        self._tasks |= {str(first_shard + index): f"{job.id}_{index}" for index in indices}
        self._clusters = sorted({*self._clusters, job.cluster})
        self._save()

    def _save(self) -> None:
        write_json(self._path, {"shards": self.shard_count, "tasks": self._tasks, "clusters": self._clusters})


@dataclass
class ShardStatus:
    """How far one shard is."""

    shard: int | None  # None for a build that has no shards
    state: str  # finished, running, pending, failed, stopped or not started
    done_bytes: int = 0
    total_bytes: int | None = None
    bytes_per_s: float | None = None
    error: str | None = None
    log: str | None = None
    preempted: bool = False  # its last attempt was, and no other has begun
    job: int | None = None  # with its cluster, while the shard is in Slurm's queue
    cluster: str | None = None
    current_pass: str | None = None  # of a selection


def read_status(output: Path) -> list[ShardStatus]:
    if local_path(output).name and (TaskRecord.of_export(output).folder / SIGNATURE).exists():
        return _of_export(output)
    Publisher(output).settle()
    if division := Scratch.of(output).division():
        return _of_selection(output, division)
    home = next(filter(is_store, [successor_of(output)]), output)
    if is_flat_store(home):
        return [_of_folder(None, home, None, None)]
    record = TaskRecord(output)
    count = shard_count(home) or record.shard_count
    if not count:
        problem = "is not a store" if output.exists() else "does not exist"
        raise TokenmillError(f"{output} {problem}. Name the folder that was given to -o.")
    paths, queue = [part_path(home, shard, count) for shard in range(count)], {}
    is_submitted = record.shard_count == count  # or that was a build which has been overwritten
    is_finished = all(map(has_manifest, paths))
    try:  # first, or a task that ends meanwhile would seem to have failed
        if is_finished:
            open_shards(home)
        elif is_submitted:
            queue = record.in_queue()
    except TokenmillError as error:
        is_submitted &= is_finished  # without the queue, a log cannot tell that its task has failed
        warn(without_secrets(f"{'' if is_finished else 'Waiting tasks cannot be seen. '}{error}"))
    if not home.exists():  # it has been published meanwhile
        return read_status(output)
    logs = [record.log_of(shard) if is_submitted else None for shard in range(count)]
    return [_of_folder(shard, path, queue.get(shard), logs[shard]) for shard, path in enumerate(paths)]


def _of_export(output: Path) -> list[ShardStatus]:
    record = TaskRecord.of_export(output)
    count, signature = record.shard_count or 0, (record.folder / SIGNATURE).read_text()
    queue, missing = record.in_queue(), set(ExportShards(output).missing(signature, count))
    if (earlier := earlier_export(output)) and earlier.signature == signature and not damage_of_export(output):
        missing.clear()
    return [
        _of_task(shard, queue.get(shard), log) if shard in missing else ShardStatus(shard, "finished", log=log)
        for shard, log in enumerate(map(record.log_of, range(count)))
    ]


def _of_selection(output: Path, division: Division) -> list[ShardStatus]:
    record, scratch, count = TaskRecord(output), Scratch.of(output), division.count
    is_submitted = division.is_sharded and record.shard_count == count
    queue = record.in_queue() if is_submitted else {}  # first, as for a build
    shards = scratch.progress_of_all(count)
    if not scratch.division():  # it has been finished meanwhile
        return read_status(output)
    statuses, least = [], min(each.passes_done for each in shards)
    for shard, own in enumerate(shards):
        number = min(own.passes_done, len(division.passes) - 1)
        task, is_due = queue.get(number * count + shard), own.passes_done == least
        log = record.log_of(number * count + shard) if is_submitted and (task or is_due) else None
        status = _of_task(shard if division.is_sharded else None, task, log)
        status.done_bytes, status.total_bytes = own.done_bytes, own.total_bytes or None
        status.current_pass = division.passes[number]
        if own.passes_done == len(division.passes) > least:
            status.state = "finished"
        elif not task and (scratch.is_running(shard) if division.is_sharded else is_held(output / LOCK)):
            status.state, status.error = "running", None
        elif not (task or log) and (own.passes_done or not division.is_sharded):
            status.state = "stopped"
        statuses.append(status)
    return statuses


def _of_folder(shard: int | None, folder: Path, task: Task | None, log: str | None) -> ShardStatus:
    folder = next(filter(is_unfinished, [successor_of(folder)]), folder)
    heartbeat = read_heartbeat(folder)
    if has_manifest(folder) and not (heartbeat and is_being_appended_to(folder)):
        manifest = read_manifest(folder)
        shard_range = manifest.identity.shard_range
        size = shard_range.input_bytes if shard_range else sum(file.size or 0 for file in manifest.identity.inputs)
        if problems := find_damage(folder, Memo.for_output(folder)):
            error = f"It is damaged: {problems[0]}. Add --overwrite."
            return ShardStatus(shard, "failed", size, size, error=error, log=log)
        return ShardStatus(shard, "finished", size, size, manifest.run.bytes_per_s, log=log)
    status = _of_task(shard, task, log)
    if not (task or log) and (folder / UNFINISHED / CHECKPOINT).exists():
        status.state = "stopped"
    if heartbeat:
        status.done_bytes, status.total_bytes = heartbeat.done_bytes, heartbeat.total_bytes
        # A task that has left the queue is dead, however fresh its last beat. But the shard may now be run by hand.
        if heartbeat.is_alive and (task.is_running if task else not (log and heartbeat.in_slurm)):
            return replace(status, state="running", bytes_per_s=heartbeat.bytes_per_s, error=None, preempted=False)
        if heartbeat.error and not (task or log):
            status.state, status.error = "failed", without_secrets(heartbeat.error)
    return status


def _of_task(shard: int | None, task: Task | None, log: str | None) -> ShardStatus:
    """Return what Slurm's queue and log say of an unfinished shard."""
    is_running = task and (task.is_running or task.state == "COMPLETING")
    failure = _failure_in(Path(log)) if log and not is_running else None
    status = ShardStatus(shard, "not started", log=log, preempted=failure == _FAILURES["PREEMPTION"])
    if task:
        return replace(status, state="running" if is_running else "pending", job=task.job.id, cluster=task.job.cluster)
    return replace(status, state="failed", error=failure) if failure is not None else status


def _failure_in(log: Path) -> str:
    """Return what ended a task's last attempt."""
    if not log.exists():
        return "It left the queue and wrote no log: it was cancelled, or the nodes cannot write to the store."
    with log.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        attempt = without_secrets(file.read().decode(errors="replace").rpartition(", attempt ")[2].partition("\n")[2])
    if match := _ENDED_BY_SLURM.search(attempt):  # first, since the build knows only that it was interrupted
        reason = match[1] or ""
        return _FAILURES.get(reason.upper(), f"Slurm ended it: {reason.lower()}.")
    _, found, message = f"\n{attempt}".partition("\nError: ")
    return message.strip() if found else "It was killed. Its log ends:\n" + "\n".join(attempt.splitlines()[-3:])


def describe_status(statuses: list[ShardStatus]) -> str:
    counts = Counter(status.state for status in statuses)
    lines = [table(list(map(_line, statuses)), ["shard", "state", "done", "read", "rate"], texts=[1]), ""]
    lines += [", ".join(f"{count:,} {state}" for state, count in counts.most_common()) + "."]
    if requeued := [status.shard or 0 for status in statuses if status.preempted and status.state == "pending"]:
        lines.append(f"Preempted and requeued, to go on from a checkpoint: shards {ranges(requeued)}.")
    if jobs := {Job(status.job, status.cluster) for status in statuses if status.job and status.cluster}:
        lines.append(f"In the queue: {', '.join(map(str, sorted(jobs)))}. To cancel: {cancel_command(jobs)}")
    for status in [status for status in statuses if status.error][:_MAX_SHOWN_ERRORS]:
        lines += ["", f"{'The build' if status.shard is None else f'Shard {status.shard}'} failed:"]
        lines += [f"  {printable(line)}" for line in str(status.error).splitlines()]
        lines += [f"  Log: {printable(status.log)}"] if status.log else []
    if counts["failed"] or counts["stopped"]:
        lines += ["", "The same command goes on from what is saved."]
    return "\n".join(lines)


def _line(status: ShardStatus) -> list[object]:
    done = 1 if status.state == "finished" else status.total_bytes and min(status.done_bytes / status.total_bytes, 1)
    share, rate = "" if done is None else f"{done:.0%}", scaled(status.bytes_per_s, "B/s") if status.bytes_per_s else ""
    state = status.state + (f" ({status.current_pass})" if status.current_pass and status.state != "finished" else "")
    read = scaled(status.done_bytes, "B") if status.done_bytes else ""  # not every step records it
    return ["all" if status.shard is None else status.shard, state, share, read, rate]
