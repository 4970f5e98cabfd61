"""An export as the work of a Slurm array. Its script, its logs and its record lie in a hidden folder beside it."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tokenmill.cluster.checking import Flags
from tokenmill.cluster.logs import failure_in
from tokenmill.cluster.script import export_script
from tokenmill.cluster.status import ShardStatus
from tokenmill.cluster.submissions import Queue, Submissions
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.exporting.exporter import Exporter
from tokenmill.writers.disk.files import replacing
from tokenmill.writers.export.formats import find_format
from tokenmill.writers.export.shards import Shards
from tokenmill.writers.plan.receipt import receipt_path

_SIGNATURE, _SCRIPT = "signature", "export.sbatch"


class ShardedExport:
    """The shards of one export, which has been planned here once to check it. `arguments` spell its `flags`."""

    overwrite = False

    def __init__(self, flags: Flags, arguments: Sequence[str], count: int) -> None:
        if "shard" in flags:
            raise UsageError("submit chooses each task's --shard itself: --tasks is their number.")
        flags = {"output": None, **flags, "format": find_format(flags["format"])}
        exporter = Exporter(**flags, shard=(0, count))
        self.output, self.count, self._signature = exporter.output, count, exporter.request.signature
        exporter.dry_run(closing=f"Each of {count:,} tasks is to write its share of that.")
        self.submissions = _submissions_of(self.output)
        self.script = export_script([sys.executable, "-m", "tokenmill", "export"], arguments, os.getcwd(), count)
        self.script_path = self.submissions.folder / _SCRIPT

    def unfinished(self, queue: Queue) -> list[int]:
        if queue and (self.submissions.folder / _SIGNATURE).read_text() != self._signature:
            raise TokenmillError(f"Tasks of another export to {self.output} are in the queue. Cancel them first.")
        return Shards(self.output, self._signature, self.count).missing()

    def stage(self) -> None:
        for name, contents in {_SIGNATURE: self._signature, _SCRIPT: self.script}.items():
            with replacing(self.submissions.folder / name) as file:
                file.write(os.fsencode(contents))

    def status(self) -> list[ShardStatus]:
        return read_export_status(self.output)

    def summary(self) -> str:
        return f"{self.output} is finished. The receipt is {receipt_path(self.output)}."


def is_submitted_export(output: Path) -> bool:
    return bool(output.name) and (_submissions_of(output).folder / _SIGNATURE).exists()


def read_export_status(output: Path) -> list[ShardStatus]:
    submissions = _submissions_of(output)
    count, signature = submissions.shard_count or 0, (submissions.folder / _SIGNATURE).read_text()
    queue = submissions.in_queue()  # first, or a task that ends meanwhile would seem to have failed
    missing = set(Shards(output, signature, count).missing())
    statuses = []
    for shard in range(count):
        log, task = submissions.log_of(shard), queue.get(shard)
        status = ShardStatus(shard, "not started" if shard in missing else "finished", log=str(log) if log else None)
        if task and shard in missing:
            state = "running" if task.state in ("RUNNING", "COMPLETING") else "pending"
            status = status._replace(state=state, job=task.job.id, cluster=task.job.cluster)
        elif log and shard in missing:
            status = status._replace(state="failed", error=failure_in(log))
        statuses.append(status)
    return statuses


def _submissions_of(output: Path) -> Submissions:
    return Submissions(output, output.with_name(f".{output.name}.slurm"))
