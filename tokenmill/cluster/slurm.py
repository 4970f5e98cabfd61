"""Slurm: the batch script, and the three commands that we need. `sacct` is none: many clusters keep no accounts."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from tokenmill.core.console import say
from tokenmill.core.errors import TokenmillError
from tokenmill.core.urls import without_secrets

DEFAULT_MAX_ARRAY_SIZE = 1001
# The user's squeue filters would hide our tasks, and the tasks would inherit the limits of a Slurm job that we run in.
# A choice of cluster is passed as an option, so that it cannot misdirect a task's own squeue and scontrol.
_NOT_INHERITED = re.compile(
    r"SQUEUE_.*|SBATCH_(ARRAY_INX|WAIT|NO_REQUEUE|SIGNAL|CLUSTERS)|SLURM_(CPUS_.*|MEM_PER_.*|CLUSTERS)"
)
_CLUSTERS_OPTION = re.compile(r"(?:-M|--clusters?(?:=|$))(.*)")
_JOB_ID = re.compile(r"(\d+)(?:;(\S+))?")

MAX_REQUEUES = 10
WARNING_S = 30  # Slurm may signal up to a minute sooner

_SCRIPT = """\
#!/bin/bash
# One shard of a tokenmill step. The first argument is the shard that the array's task 0 stands for.
#SBATCH --job-name=tokenmill
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --requeue
{signal}#SBATCH --open-mode=append

shard=$((${{1:-0}} + SLURM_ARRAY_TASK_ID))
task=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID
restarts=${{SLURM_RESTART_COUNT:-0}}
echo "Shard $shard of {shards} on $HOSTNAME, attempt $((restarts + 1))."
cd {folder} || exit

# USR1 warns of the time limit, and TERM comes with preemption and scancel. On TERM, the step exits, to resume.
trap 'warned=yes; kill -TERM $! 2>/dev/null' USR1 TERM
{command} --shard="$shard/{shards}" "${{@:2}}" \\
    {arguments} &
wait $!
status=$?
[ -n "$warned" ] || exit $status

trap '' USR1 TERM
wait $! && exit
# A busy controller times out now and then.
retrying() {{ for _ in 1 2 3 4 5 6 7 8; do "$@" && return; sleep 1; done; return 1; }}
# A task that is no longer RUNNING was cancelled or preempted, and whether it runs again is for Slurm to say.
state=$(retrying squeue --noheader --jobs="$task" --format=%T) && [ "$state" = RUNNING ] || exit 1
if ((restarts >= {max_requeues})); then
    echo "Error: requeued {max_requeues} times, and still not done. Submit again, perhaps with a longer --time."
    exit 1
fi
echo "Requeuing."
retrying scontrol requeue "$task"
exit 1
"""


class Job(NamedTuple):
    """A job array. Its id means something only on its cluster."""

    id: int
    cluster: str

    def __str__(self) -> str:
        return f"job {self.id}" if self.cluster == local_cluster() else f"job {self.id} on cluster {self.cluster}"


class Task(NamedTuple):
    """One task of a job array, as `squeue` lists it."""

    job: Job
    array_index: int
    state: str
    comment: str

    @property
    def is_running(self) -> bool:
        return self.state in ("RUNNING", "SIGNALING")  # which it is while the signals of a grace time are sent


def submit(options: Sequence[str], arguments: Sequence[str], after: Sequence[Job]) -> Job:
    """Submit a job that starts once those `after` have succeeded, or else leaves the queue.

    sbatch's messages are shown as they come, since it may wait minutes for room in the queue.
    """
    job, dependency = None, "--dependency=afterok" + "".join(f":{each.id}" for each in after)
    options = [*options, dependency, "--kill-on-invalid-dep=yes"] if after else options
    for line in _run("sbatch", "--parsable", *options, *arguments, show=_show).splitlines():
        if match := _JOB_ID.fullmatch(line):
            job = Job(int(match[1]), match[2] or local_cluster())
        else:
            _show(line)
    if not job:
        raise TokenmillError("sbatch gave no job id. Check its options.")
    return job


def check_options(options: Sequence[str]) -> None:
    _run("sbatch", "--test-only", *options, "--wrap=true")


def with_clusters(options: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return sbatch's options, and the clusters that they or else the environment choose. `all` is a name too."""
    names = ""
    for option, following in pairwise([*options, ""]):
        if match := _CLUSTERS_OPTION.fullmatch(option):
            names = match[1] or following
    if not names and (names := os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS", "")):
        options = [f"--clusters={names}", *options]
    return list(options), list(filter(None, names.split(",")))


def local_cluster() -> str:
    """Return the name of the cluster that Slurm's commands reach from here when they are given none."""
    return "".join(re.findall(r"^ClusterName\s*= (\S+)", _configuration(), re.MULTILINE))


def queued_tasks(user_id: int, cluster: str) -> list[Task]:
    """Return the user's array tasks that wait, run or are being ended."""
    # Not with --array, which silently leaves out another cluster's array if it would be too long for this one.
    listing = _run("squeue", *_reaching(cluster), "--all", f"--user={user_id}", "--format=%F %K %T %k")
    tasks = []
    for line in listing.splitlines():
        if line.startswith("CLUSTER: "):
            cluster = line.removeprefix("CLUSTER: ")
        elif match := re.fullmatch(r"(\d+) (\d\S*) (\S+) (.*)", line):
            tasks += [Task(Job(int(match[1]), cluster), index, match[3], match[4]) for index in _indices(match[2])]
    return tasks


def cancel_command(jobs: Iterable[Job]) -> str:
    ids: dict[str, list[str]] = {}
    for job in sorted(set(jobs)):
        ids.setdefault(job.cluster, []).append(str(job.id))
    return "; ".join(shlex.join(["scancel", *_reaching(cluster), *ids[cluster]]) for cluster in ids)


def max_array_size(clusters: Sequence[str]) -> int:
    """Return the limit that every index of an array must be under, or a site's limit on its tasks if lower."""
    # scontrol asks one cluster at a time, so this one stands for `all`.
    configurations = [_configuration(*_reaching(name)) for name in clusters if name != "all"] or [_configuration()]
    limits = re.findall(r"(?:^MaxArraySize\s*= |max_array_tasks=)(\d+)", "".join(configurations), re.MULTILINE)
    limit = min(map(int, limits), default=DEFAULT_MAX_ARRAY_SIZE)
    if limit == 0:
        raise TokenmillError("This cluster allows no job arrays. Submit a job for each `tokenmill build --shard I/N`.")
    return limit


def log_pattern(folder: Path) -> str:
    if "\\" in str(folder):
        raise TokenmillError(f"Slurm cannot write logs to {folder}, which has a backslash. Choose another -o.")
    return str(folder).replace("%", "%%") + "/%A_%a.log"


def _indices(ranges: str) -> Iterator[int]:
    """Expand squeue's list of an array's tasks, such as "3,7-9%4" or "0-8:2"."""
    for first, last, step in re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", ranges.partition("%")[0]):
        yield from range(int(first), int(last or first) + 1, int(step or 1))


def _reaching(cluster: str) -> list[str]:
    """Return the options that send a command to a cluster. They need a database that a lone cluster may not have."""
    return [] if cluster == local_cluster() else [f"--clusters={cluster}"]


@cache
def _configuration(*options: str) -> str:
    return _run("scontrol", *options, "show", "config")


def _show(message: str) -> None:
    say(without_secrets(message.rstrip()))


def _run(*command: str, show: Callable[[str], None] | None = None) -> str:
    """Return a command's output. Each line of its messages goes to `show`, or else into the error if it fails."""
    environment = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
    environment["SLURM_BITSTR_LEN"] = "0"  # or a long list of an array's tasks is cut short
    messages: list[str] = []
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.PIPE, env=environment
            )
        except FileNotFoundError:
            raise TokenmillError(
                f"There is no {command[0]} here. Run this on a Slurm login node, or use `tokenmill build --shard I/N`."
            ) from None
        with process:
            try:
                for line in process.stderr or ():
                    (show or messages.append)(line.decode(errors="replace"))
            except BaseException:
                process.kill()  # or a waiting sbatch would submit after we are gone
                raise
        if process.returncode:
            reason = without_secrets("".join(messages).strip())
            raise TokenmillError(f"{command[0]} failed" + (", for the reason above." if show else f": {reason}"))
        output.seek(0)
        return output.read()


def batch_script(command: Sequence[str], arguments: Iterable[str], shards: int, resumes: bool) -> str:
    """Return a script that runs in this folder. Only a step that `resumes` gains by a warning of the time limit."""
    signal, folder = f"#SBATCH --signal=B:USR1@{WARNING_S}\n" * resumes, shlex.quote(os.getcwd())
    words = {"command": shlex.join(command), "arguments": " \\\n    ".join(map(shlex.quote, arguments))}
    return _SCRIPT.format(signal=signal, folder=folder, shards=shards, max_requeues=MAX_REQUEUES, **words)
