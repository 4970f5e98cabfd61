"""The batch script. A user's text gets into it only as quoted words."""

import shlex
from collections.abc import Sequence

MAX_REQUEUES = 10
WARNING_S = 30  # Slurm may signal up to a minute sooner

_SCRIPT = """\
#!/bin/bash
# One shard of a tokenmill step. The argument is the shard that the array's task 0 stands for.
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

# USR1 warns of the time limit, and TERM comes with preemption and scancel. On TERM, the build checkpoints and exits.
trap 'warned=yes; kill -TERM $! 2>/dev/null' USR1 TERM
{command} --shard="$shard/{shards}" \\
    {arguments} &
wait $!
status=$?
[ -n "$warned" ] || exit $status

trap '' USR1 TERM
wait $! && exit
# A task that is no longer RUNNING was cancelled or preempted, and whether it runs again is for Slurm to say.
[ "$(squeue --noheader --jobs="$task" --format=%T)" = RUNNING ] || exit 1
if ((restarts >= {max_requeues})); then
    echo "Error: requeued {max_requeues} times, and still not done. Submit again, perhaps with a longer --time."
    exit 1
fi
echo "Requeuing."
scontrol requeue "$task"
exit 1
"""


def batch_script(command: Sequence[str], arguments: Sequence[str], folder: str, shards: int, resumes: bool) -> str:
    """Return the script. Only a step that `resumes` gains by a warning of the time limit."""
    return _SCRIPT.format(
        signal=f"#SBATCH --signal=B:USR1@{WARNING_S}\n" * resumes,
        command=shlex.join(command),
        arguments=" \\\n    ".join(map(shlex.quote, arguments)),
        folder=shlex.quote(folder),
        shards=shards,
        max_requeues=MAX_REQUEUES,
    )
