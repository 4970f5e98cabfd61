"""Runs a function of some samples on the pool's workers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from tokenmill.core.lease import Lease
from tokenmill.core.resources import default_worker_count
from tokenmill.workers.pool.pool import new_pool

Task = TypeVar("Task")
Output = TypeVar("Output")


def on_workers(
    function: Callable[[Task], Iterator[Output]], tasks: Iterable[Task], workers: int | None
) -> Iterator[tuple[Output, Lease | None]]:
    """Yield, in order, what the function yields for each task. That must be something."""
    workers = default_worker_count() if workers is None else workers
    with new_pool(_EachStep(function), workers, 2 * workers + 1) as pool:
        yield from pool.map(tasks)


class _EachStep(Generic[Task, Output]):
    def __init__(self, function: Callable[[Task], Iterator[Output]]) -> None:
        self._function = function

    def setup(self) -> None:
        pass

    def batches(self, task: Task) -> Iterator[Output]:
        return self._function(task)

    def describe(self, task_or_batch: object) -> str:
        return "some of the stores' samples"

    def process(self, batch: Output) -> Output:
        return batch
