"""A build as the work of a Slurm array."""

from collections.abc import Callable

from tokenmill.building.sharding import check_layout
from tokenmill.cluster.checking import CheckedBuild, Flags
from tokenmill.cluster.status import ShardStatus, read_status
from tokenmill.cluster.submissions import Queue, Submissions
from tokenmill.cluster.task_files import TaskFiles
from tokenmill.workers.summary import summarize_store
from tokenmill.writers.store.folder import clear_flat, clear_parts, has_manifest
from tokenmill.writers.store.parts import StoreParts


class ShardedBuild:
    """The shards of one build. `as_arguments` turns the flags of `tokenmill build` back into its arguments."""

    def __init__(self, build: CheckedBuild, as_arguments: Callable[[Flags], list[str]]) -> None:
        self._build = build
        self.output, self.count, self.overwrite = build.store, build.count, bool(build.flags["overwrite"])
        self.submissions = Submissions(build.store)
        self._task_files = TaskFiles(build, self.submissions.folder, as_arguments)
        self.script, self.script_path = self._task_files.script, self._task_files.script_path

    def unfinished(self, queue: Queue) -> list[int]:
        check_layout(self.output, self.count, self.overwrite)
        if self.overwrite:
            return list(range(self.count))
        self._build.require_unchanged(self._task_files.last_identity() if queue else None)
        shards = [shard for shard, part in enumerate(self._build.parts) if not has_manifest(part)]
        if not (shards or queue):
            StoreParts(self.output)  # which refuses parts that do not match
        return shards

    def stage(self) -> None:
        if self.overwrite:
            clear_flat(self.output)
            clear_parts(self.output)
        self._task_files.write()

    def status(self) -> list[ShardStatus]:
        return read_status(self.output)

    def summary(self) -> str:
        return summarize_store(StoreParts(self.output), self.output, f"{self.output} is finished.")
