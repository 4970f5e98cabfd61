"""Which of Slurm's tasks stand for which shards of a store. The record lies in the store's own `slurm` folder."""

import json
import os
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from tokenmill.cluster import slurm
from tokenmill.writers.disk.files import replacing
from tokenmill.writers.store.folder import SLURM


class Submissions:
    """The record of a store's submitted tasks."""

    def __init__(self, store: Path) -> None:
        self.folder = store.absolute() / SLURM
        self._record = self.folder / "submissions.json"
        self._tag = f"tokenmill:{xxh3_64_hexdigest(os.fsencode(store.resolve()))}:"
        self.reload()

    def reload(self) -> None:
        saved = json.loads(self._record.read_bytes()) if self._record.exists() else {}
        self.shard_count: int | None = saved.get("shards")
        self._tasks: dict[str, str] = saved.get("tasks", {})

    def comment(self, first_shard: int) -> str:
        """Return the comment for an array. It tells whose a queued task is, even if we die before recording it."""
        return f"{self._tag}{first_shard}"

    def in_queue(self) -> dict[int, str]:
        """Return Slurm's state of each shard that is still in the queue."""
        if not self.folder.exists():
            return {}
        tasks = (task for task in slurm.queued_tasks(self.folder.stat().st_uid) if task.comment.startswith(self._tag))
        return {int(task.comment.removeprefix(self._tag)) + task.array_index: task.state for task in tasks}

    def log_of(self, shard: int) -> Path | None:
        """Return the log of the shard's last submission, if it has had one."""
        return self.folder / f"{self._tasks[str(shard)]}.log" if str(shard) in self._tasks else None

    def record(self, shard_count: int, tasks: dict[int, str], anew: bool = False) -> None:
        self.shard_count = shard_count
        self._tasks = {**({} if anew else self._tasks), **{str(shard): task for shard, task in tasks.items()}}
        with replacing(self._record) as file:
            file.write(json.dumps({"shards": shard_count, "tasks": self._tasks}).encode())
