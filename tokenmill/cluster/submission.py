"""Submits the shards of a build or an export that are still to do, and waits for them."""

import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby

from tokenmill.cluster import slurm
from tokenmill.cluster.status import describe_status, read_status
from tokenmill.cluster.task_records import Queue
from tokenmill.cluster.work import ArrayWork
from tokenmill.core.console import say
from tokenmill.core.errors import TokenmillError, writing
from tokenmill.core.phrases import counted, ranges
from tokenmill.core.urls import without_secrets
from tokenmill.writers.disk.locking import locked
from tokenmill.writers.disk.publishing import LOCK

MAX_POLL_INTERVAL_S = 30.0
_MAX_FAILED_POLLS = 20


class Submission:
    """The Slurm jobs for one build or export."""

    def __init__(self, work: ArrayWork, sbatch_options: Sequence[str], max_running: int | None) -> None:
        self._work, self._submissions = work, work.submissions
        self._output, self._count, self._overwrite = work.output, work.count, work.starts_anew
        self._sbatch_options = slurm.with_clusters_option(sbatch_options)
        self._clusters = slurm.named_clusters(self._sbatch_options)
        self._throttle = f"%{max_running}" if max_running else ""

    def show(self) -> str:
        limit, queue = slurm.DEFAULT_MAX_ARRAY_SIZE, {}
        with suppress(TokenmillError):  # a script may be read where there is no Slurm
            limit, queue = slurm.max_array_size(self._clusters), self._submissions.in_queue()
        arrays = self._arrays(self._to_do(queue), limit)
        calls = [shlex.join(["sbatch", *arguments]) for _, _, arguments in arrays]
        return without_secrets("\n".join([self._work.script, "# It would be submitted so:", *calls]))

    def submit(self) -> None:
        limit, submissions = slurm.max_array_size(self._clusters), self._submissions
        with writing(self._output, "submit again"):
            submissions.folder.mkdir(parents=True, exist_ok=True)
            with locked(submissions.folder / LOCK, f"Another submit is at work on {self._output}."):
                submissions.reload()
                queue = submissions.in_queue()
                shards = self._to_do(queue)
                if not shards:
                    return say(
                        f"Nothing to submit: {self._count - len(queue):,} finished, and {len(queue):,} in the queue."
                    )
                self._stage(queue)
                for first, indices, arguments in self._arrays(shards, limit):
                    job = slurm.submit(arguments)
                    submissions.record(job, first, indices)
                    say(f"Submitted {job}: shards {ranges(first + index for index in indices)} of {self._count}.")
        say(f"The script and the logs are in {submissions.folder}.")
        say(f"Follow it with: tokenmill status {shlex.quote(str(self._output))}")

    def wait(self) -> None:
        interval_s, failed_polls = 0.5, 0
        while True:
            try:
                if not self._submissions.in_queue():
                    break
                failed_polls = 0
            except TokenmillError:  # a busy controller times out now and then
                failed_polls += 1
                if failed_polls > _MAX_FAILED_POLLS:
                    raise
            interval_s = min(interval_s * 1.1, MAX_POLL_INTERVAL_S)
            time.sleep(interval_s)
        statuses = read_status(self._output)
        say(describe_status(statuses))
        failed = [shard for shard, status in enumerate(statuses) if status.state != "finished"]
        if failed:
            raise TokenmillError(f"{counted(len(failed), 'shard')} failed: {ranges(failed)}.")
        say("\n" + self._work.summary())

    def _to_do(self, queue: Queue) -> list[int]:
        if queue and (self._overwrite or self._submissions.shard_count not in (None, self._count)):
            raise TokenmillError(
                f"Shards {ranges(sorted(queue))} of {self._output} are in the queue. Cancel them first, with: "
                + slurm.cancel_command(task.job for task in queue.values())
            )
        return [shard for shard in self._work.unfinished(bool(queue)) if shard not in queue]

    def _stage(self, queue: Queue) -> None:
        if self._overwrite:
            slurm.check_options(self._sbatch_options)  # before anything is removed, in case they are wrong
        clusters = [*(self._clusters or [slurm.local_cluster()]), *(task.job.cluster for task in queue.values())]
        anew = self._overwrite or self._submissions.shard_count != self._count
        self._submissions.begin(self._count, clusters, anew)
        self._work.stage()
        self._work.write(self._work.script_path.name, self._work.script)

    def _arrays(self, shards: list[int], limit: int) -> list[tuple[int, list[int], list[str]]]:
        """Return, for each array, the shard that its index 0 stands for, its indices, and the arguments of `sbatch`."""
        arrays = []
        for first, group in groupby(shards, lambda shard: shard - shard % limit):
            indices = [shard - first for shard in group]
            own = [f"--array={ranges(indices)}{self._throttle}", f"--comment={self._submissions.comment(first)}"]
            own.append(f"--output={slurm.log_pattern(self._submissions.folder)}")
            arrays.append((first, indices, [*self._sbatch_options, *own, str(self._work.script_path), str(first)]))
        return arrays
