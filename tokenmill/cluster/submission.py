"""Submits the shards of a step as Slurm arrays, and waits for them.

The step is checked here once, for all that its tasks would find wrong in the end.
"""

import json
import os
import shlex
import shutil
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from tokenmill.building.preparing import prepare_build
from tokenmill.building.sharding import ShardedBuild
from tokenmill.cluster import slurm
from tokenmill.cluster.status import SIGNATURE, Queue, TaskRecord, describe_status, read_status
from tokenmill.core.console import say, scaled
from tokenmill.core.counts import Ledger
from tokenmill.core.errors import TokenmillError, UsageError, writing
from tokenmill.core.export_settings import ExportOptions
from tokenmill.core.options import Options, as_tuple, declared, flag_of
from tokenmill.core.phrases import bulleted, counted, ranges
from tokenmill.core.settings import LANGUAGE, BuildOptions, SelectOptions
from tokenmill.core.urls import is_url, without_secrets
from tokenmill.curation.scratch import Progress, Scratch
from tokenmill.curation.selector import Selection
from tokenmill.step import Status
from tokenmill.training.exporter import Export, ExportShards
from tokenmill.training.plan.receipt import located, receipt_path
from tokenmill.workers.filters.classify import model_file
from tokenmill.workers.summary import describe_spare_patterns, summarize_store
from tokenmill.workers.tokenizers.loading import bundle_path, save_bundle
from tokenmill.writers.disk.files import read_json, replacing
from tokenmill.writers.disk.publishing import LOCK, locked
from tokenmill.writers.store.checkpoint import Checkpoint
from tokenmill.writers.store.folder import require_own
from tokenmill.writers.store.identity import BuildIdentity
from tokenmill.writers.store.manifest import Layout
from tokenmill.writers.store.names import IDENTITY
from tokenmill.writers.store.parts import StoreParts

StepOptions = TypeVar("StepOptions", bound=BuildOptions | ExportOptions | SelectOptions)

_INPUTS = "inputs.json"
MAX_POLL_INTERVAL_S = 30.0
_MAX_FAILED_POLLS = 20


class _Array(NamedTuple):
    """One call of sbatch. Its index 0 stands for the task `first`."""

    first: int
    indices: list[int]
    arguments: list[str]
    description: str


class Submission(ABC, Generic[StepOptions]):
    """The `count` shards of a step, each of which is the `command` with its `options` and a --shard.

    If the step has `passes`, a shard has a task in each. The tasks are numbered through, pass by pass.
    """

    command: str
    output: Path
    record: TaskRecord
    starts_anew = False
    passes: Sequence[str] = ()

    def __init__(
        self, options: StepOptions, count: int, sbatch_options: Sequence[str], max_running: int | None
    ) -> None:
        if options.shard:
            raise UsageError("submit chooses each task's --shard itself: --tasks is their number.")
        self.count, self._throttle = count, f"%{max_running}" if max_running else ""
        self._sbatch_options, self._clusters = slurm.with_clusters(sbatch_options)
        self.options: StepOptions = self.prepare(options)

    @abstractmethod
    def prepare(self, options: StepOptions) -> StepOptions:
        """Check the step, set `output` and `record`, and return the options for the tasks."""

    @abstractmethod
    def unfinished(self, has_queued_tasks: bool) -> list[int]:
        """Return the tasks that are not done. Raise an error if they, or the queued tasks, are of another step."""

    @abstractmethod
    def stage(self) -> None:
        """Write what the tasks need beside the script."""

    def summary(self) -> str:
        return summarize_store(StoreParts(self.output), self.output, f"{self.output} is finished.")

    def show(self) -> str:
        limit, queue = slurm.DEFAULT_MAX_ARRAY_SIZE, {}
        with suppress(TokenmillError):  # a script may be read where there is no Slurm
            limit, queue = slurm.max_array_size(self._clusters), self.record.in_queue()
        lines = [self._script(), "# It would be submitted so:"]
        for number, arrays in enumerate(self._arrays(self._to_do(queue), limit)):
            lines += ["# With a --dependency on the pass before:"] * bool(number)
            lines += [shlex.join(["sbatch", *self._sbatch_options, *array.arguments]) for array in arrays]
        return without_secrets("\n".join(lines))

    def submit(self) -> None:
        limit, record = slurm.max_array_size(self._clusters), self.record
        with writing(self.output, "submit again"):
            record.folder.mkdir(parents=True, exist_ok=True)
            with locked(record.folder / LOCK, f"Another submit is at work on {self.output}."):
                record.reload()
                queue = record.in_queue()
                tasks, queued = self._to_do(queue), len({task % self.count for task in queue})
                if not tasks:
                    return say(f"Nothing to submit: {self.count - queued:,} finished, and {queued:,} in the queue.")
                if self.starts_anew:
                    slurm.check_options(self._sbatch_options)  # before anything is removed, in case they are wrong
                clusters = [*(self._clusters or [slurm.local_cluster()])]
                clusters += [task.job.cluster for task in queue.values()]
                record.begin(self.count, clusters, self.starts_anew)
                self.stage()
                self._write(f"{self.command}.sbatch", self._script())
                self._submit_arrays(tasks, limit)
        say(f"The script and the logs are in {record.folder}.")
        say(f"Follow it with: tokenmill status {shlex.quote(str(self.output))}")

    def wait(self) -> None:
        interval_s, failed_polls = 0.5, 0
        while True:
            try:
                if not self.record.in_queue():
                    break
                failed_polls = 0
            except TokenmillError:  # a busy controller times out now and then
                failed_polls += 1
                if failed_polls > _MAX_FAILED_POLLS:
                    raise
            interval_s = min(interval_s * 1.1, MAX_POLL_INTERVAL_S)
            time.sleep(interval_s)
        statuses = read_status(self.output)
        say(describe_status(statuses))
        unfinished = [shard for shard, status in enumerate(statuses) if status.state != "finished"]
        if failed := [shard for shard in unfinished if statuses[shard].state == "failed"] or unfinished:
            raise TokenmillError(f"{counted(len(failed), 'shard')} failed: {ranges(failed)}.")
        say("\n" + self.summary())

    def _script(self) -> str:
        words = [sys.executable, "-m", "tokenmill", self.command]
        return slurm.batch_script(words, _arguments(self.options), self.count, resumes=self.command != "export")

    def _write(self, name: str, contents: str) -> None:
        """Write a file that only its owner can open, since the tasks need URLs with their secrets."""
        with replacing(self.record.folder / name, mode=0o600) as file:
            file.write(os.fsencode(contents))

    def _to_do(self, queue: Queue) -> list[int]:
        queued_count = self.record.shard_count or self.count
        if queue and (self.starts_anew or queued_count != self.count):
            raise TokenmillError(
                f"Shards {ranges(sorted({task % queued_count for task in queue}))} of {self.output} are in the queue. "
                f"Cancel them first, with: {slurm.cancel_command(task.job for task in queue.values())}"
            )
        return [task for task in self.unfinished(bool(queue)) if task not in queue]

    def _submit_arrays(self, tasks: list[int], limit: int) -> None:
        options, jobs = self._sbatch_options, list[slurm.Job]()
        for arrays in self._arrays(tasks, limit):
            earlier, jobs = jobs, []
            for array in arrays:
                job = slurm.submit(options, array.arguments, after=earlier)
                self.record.add(job, array.first, array.indices)
                say(f"Submitted {job}: {array.description}.")
                jobs.append(job)
                if self.passes and self._clusters:  # a job can wait only for those of its own cluster
                    options = [*self._sbatch_options, f"--clusters={job.cluster}"]

    def _arrays(self, tasks: list[int], limit: int) -> Iterator[list[_Array]]:
        """Yield the arrays of each pass."""
        for number, own in groupby(tasks, lambda task: task // self.count):
            blocks = groupby((task % self.count for task in own), lambda shard: shard - shard % limit)
            yield [self._array(number, first, list(shards)) for first, shards in blocks]

    def _array(self, pass_number: int, first_shard: int, shards: list[int]) -> _Array:
        first, indices = pass_number * self.count + first_shard, [shard - first_shard for shard in shards]
        folder, description = self.record.folder, f"shards {ranges(shards)} of {self.count}"
        arguments = [f"--array={ranges(indices)}{self._throttle}", f"--comment={self.record.tag}{first}"]
        arguments += [f"--output={slurm.log_pattern(folder)}", f"{folder}/{self.command}.sbatch", str(first_shard)]
        if self.passes:
            arguments.append(f"--only-pass={self.passes[pass_number]}")
            description += f", in the pass {self.passes[pass_number]}"
        return _Array(first, indices, arguments, description)


class BuildSubmission(Submission[BuildOptions]):
    """Its tasks get the list of inputs, and copies of the tokenizer and of each model: a node needs no network."""

    command = "build"

    def prepare(self, options: BuildOptions) -> BuildOptions:
        if options.shards or options.append:
            raise UsageError("--tasks is the number of shards, and none of them can --append.")
        self.output, rule, inputs = prepare_build(options)
        require_own(self.output)
        self._step, self.starts_anew = ShardedBuild(self.output, rule, inputs, self.count), options.overwrite
        self.record, self._tokenizer = TaskRecord(self.output), rule.reader.tokenizer
        self._models, folder = {name: model_file(model) for name, model in options.models.items()}, self.record.folder
        copies = {name: str(folder / f"{name}-{file.name}") for name, file in self._models.items()}
        size = scaled(inputs.total_bytes or 0, "B")
        say(f"{counted(len(inputs.files), 'file')} ({size}) in {counted(self.count, 'shard')}.")
        self._step.tell_of_idle_shards()
        if spare := describe_spare_patterns(inputs.for_a_part([])):
            say(spare)
        return replace(
            options,
            inputs=(),
            exclude=(),
            files_from=folder / _INPUTS,
            tokenizer=self._tokenizer and bundle_path(self._tokenizer, folder),
            lang_model=options.lang_model and copies[LANGUAGE],
            classify={name: copies[name] for name in options.classify},
            chat_date=self._step.identity.settings.chat_date,
            overwrite=False,  # or a requeued task would overwrite its own work
        )

    def unfinished(self, has_queued_tasks: bool) -> list[int]:
        step = self._step
        if self.starts_anew:
            return list(range(self.count))
        if has_queued_tasks:
            queued = BuildIdentity.from_json(read_json(self.record.folder / IDENTITY, dict))
            if changes := Checkpoint(queued, Layout(), Ledger()).conflicts(step.identity):
                raise TokenmillError(f"Tasks of another build are in the queue:{bulleted(changes)}\nCancel them first.")
        status, reasons = step.state()
        if status is Status.STALE:
            step.refuse(reasons)
        if status is Status.CURRENT:
            StoreParts(self.output)  # which refuses parts that do not match
            return []
        return step.unfinished() or [0]  # which then publishes them all

    def stage(self) -> None:
        if self._tokenizer:
            save_bundle(self._tokenizer, self.record.folder)
        for name, file in self._models.items():
            with file.open("rb") as model, replacing(Path(self.options.models[name])) as copy:
                shutil.copyfileobj(model, copy)
        self._write(_INPUTS, json.dumps(self._step.inputs.to_json()))
        self._write(IDENTITY, json.dumps(self._step.identity.to_json()))
        if self.starts_anew:
            with self._step.claimed():
                self._step.start_anew()


class ExportSubmission(Submission[ExportOptions]):
    """Its script, its logs and its record lie in a hidden folder beside the output."""

    command = "export"

    def prepare(self, options: ExportOptions) -> ExportOptions:
        if options.output is None:
            raise UsageError("Name the file, prefix or folder to write with -o.")
        self._step = Export(replace(options, shard=(0, self.count), dry_run=True))
        self._step.report(closing=f"Each of {self.count:,} tasks is to write its share of that.")
        self.output, self.record = self._step.output, TaskRecord.of_export(self._step.output)
        self._signature = str(self._step.request.fingerprint)
        return options

    def unfinished(self, has_queued_tasks: bool) -> list[int]:
        if has_queued_tasks and (self.record.folder / SIGNATURE).read_text() != self._signature:
            raise TokenmillError(f"Tasks of another export to {self.output} are in the queue. Cancel them first.")
        if self._step.state().status is Status.CURRENT:
            return []
        return ExportShards(self.output).missing(self._signature, self.count) or [0]

    def stage(self) -> None:
        self._write(SIGNATURE, self._signature)

    def summary(self) -> str:
        return f"{self.output} is finished. The receipt is {located(receipt_path(self.output))}."


class SelectSubmission(Submission[SelectOptions]):
    """Each task reads the lists and the test sets itself, and refuses to go on if they have changed."""

    command = "select"

    def prepare(self, options: SelectOptions) -> SelectOptions:
        for path in map(str, [*as_tuple(options.drop_ids), *as_tuple(options.drop_overlap)]):
            if path == "-" or path.startswith("/dev/") or (not is_url(path) and Path(path).is_fifo()):
                raise UsageError(f"The tasks cannot read {path}, which is a pipe. Save it as a file.")
        self._step = Selection(replace(options, shard=(0, self.count)))
        self.output, self.record, self.passes = self._step.output, TaskRecord(self._step.output), self._step.passes
        return replace(options, overwrite=False)

    def unfinished(self, has_queued_tasks: bool) -> list[int]:
        status, reasons = self._step.state()
        if status is Status.CURRENT:
            return []
        if has_queued_tasks:  # since new tasks could not wait for an array in which one has failed
            if not self._step.begun():
                raise TokenmillError(f"Tasks of another step on {self.output} are in the queue. Cancel them first.")
            return []
        if status is Status.STALE and not self._step.overwrite:
            self._step.refuse(reasons)
        scratch, tasks = Scratch.of(self.output), range(self.count * len(self.passes))
        shards = scratch.progress_of_all(self.count) if self._step.begun() else [Progress()] * self.count
        done = [each.passes_done for each in shards]
        return [task for task in tasks if task // self.count >= done[task % self.count]] or [tasks[-self.count]]

    def stage(self) -> None:
        self._step.overwrite = True  # it was checked before the record of the tasks made the folder look like a build's
        self._step.begin_shards()

    def summary(self) -> str:
        store = StoreParts(self.output)
        return summarize_store(store, self.output, f"{self._step.remark_on(store)}{self.output} is finished.")


SUBMISSIONS = {each.command: each for each in (BuildSubmission, ExportSubmission, SelectSubmission)}


def _arguments(options: Options) -> Iterator[str]:
    """Spell options as a command's arguments."""
    given, by_name = options.given(), {each.name: each for each in declared(type(options))}
    for name in sorted(given, key=lambda name: by_name[name].is_argument):
        option, value = by_name[name], given[name]
        if isinstance(value, Mapping):
            value = [f"{key}={json.dumps(each) if name == 'template_arg' else each}" for key, each in value.items()]
        if option.is_argument:
            yield from ["--", *value]
        elif option.kind is bool:
            yield flag_of(name if value else f"no_{name}")
        else:
            yield from (f"{option.flag}={each}" for each in (value if option.is_repeatable else [value]))
