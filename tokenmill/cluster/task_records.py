"""Which of Slurm's tasks stand for which shards. A store has this record in its own `slurm` folder."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from tokenmill.cluster import slurm
from tokenmill.core.errors import TokenmillError
from tokenmill.writers.disk.files import write_json
from tokenmill.writers.store.folder import SLURM

SIGNATURE = "signature"  # a file with the fingerprint of a submitted export

Queue = dict[int, slurm.Task]  # by shard


class Submissions:
    """The record of the tasks that write a store or an export, and of the clusters on which any may still be."""

    def __init__(self, output: Path, folder: Path | None = None) -> None:
        self.folder = (folder or output / SLURM).absolute()
        self._record = self.folder / "submissions.json"
        self._tag = f"tokenmill:{xxh3_64_hexdigest(os.fsencode(output.resolve()))}:"
        self.reload()

    @classmethod
    def of_export(cls, output: Path) -> "Submissions":
        return cls(output, output.with_name(f".{output.name}.slurm"))

    def reload(self) -> None:
        saved = json.loads(self._record.read_bytes()) if self._record.exists() else {}
        self.shard_count: int | None = saved.get("shards")
        self._tasks: dict[str, str] = saved.get("tasks", {})
        self._clusters: list[str] = saved.get("clusters", [])

    def comment(self, first_shard: int) -> str:
        """Return the comment for an array. It tells whose a queued task is, even if we die before recording it."""
        return f"{self._tag}{first_shard}"

    def in_queue(self) -> Queue:
        """Return the task of each shard that is still in a queue."""
        if not self.folder.exists():
            return {}
        tasks = (task for cluster in self._clusters or [slurm.local_cluster()] for task in self._tasks_on(cluster))
        return {int(task.comment.removeprefix(self._tag)) + task.array_index: task for task in tasks}

    def log_of(self, shard: int) -> Path | None:
        """Return the log of the shard's last submission, if it has had one."""
        return self.folder / f"{self._tasks[str(shard)]}.log" if str(shard) in self._tasks else None

    def begin(self, shard_count: int, clusters: Iterable[str], anew: bool) -> None:
        """Record where to look for tasks before any is submitted, in case we die before sbatch answers."""
        self.shard_count, self._clusters = shard_count, sorted(set(clusters))
        if anew:
            self._tasks = {}
        self._save()

    def record(self, job: slurm.Job, first_shard: int, indices: Iterable[int]) -> None:
        self._tasks |= {str(first_shard + index): f"{job.id}_{index}" for index in indices}
        self._clusters = sorted({*self._clusters, job.cluster})
        self._save()

    def _save(self) -> None:
        write_json(self._record, {"shards": self.shard_count, "tasks": self._tasks, "clusters": self._clusters})

    def _tasks_on(self, cluster: str) -> list[slurm.Task]:
        is_local = cluster == slurm.local_cluster()
        try:
            tasks = slurm.queued_tasks(self.folder.stat().st_uid, cluster)
        except TokenmillError as error:
            if is_local:
                raise
            raise TokenmillError(
                f"{error}\nTasks were submitted to cluster {cluster}. Try again where it can be reached, or delete "
                f"{self._record} if none is left there."
            ) from None
        return [task for task in tasks if task.comment.startswith(self._tag)]
