"""The batch scripts. A user's text gets into them only as quoted words."""

import shlex
from collections.abc import Sequence

MAX_REQUEUES = 10
WARNING_S = 30  # Slurm may signal up to a minute sooner

_SCRIPT = """\
#!/bin/bash
# One shard of a tokenmill build. The argument is the shard that the array's task 0 stands for.
#SBATCH --job-name=tokenmill
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --requeue
#SBATCH --signal=B:USR1@{warning_s}
#SBATCH --open-mode=append

shard=$((${{1:-0}} + SLURM_ARRAY_TASK_ID))
task=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID
restarts=${{SLURM_RESTART_COUNT:-0}}
echo "Shard $shard of {shards} on $HOSTNAME, attempt $((restarts + 1))."
cd {folder} || exit

# USR1 warns of the time limit, and TERM comes with preemption and scancel. On TERM, the build checkpoints and exits.
trap 'warned=yes; kill -TERM $! 2>/dev/null' USR1 TERM
{command} \\
    --shard="$shard/{shards}" &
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


# An export has no checkpoints, so it gains nothing by a warning of the time limit.
_EXPORT_SCRIPT = """\
#!/bin/bash
# One shard of a tokenmill export. The argument is the shard that the array's task 0 stands for.
#SBATCH --job-name=tokenmill
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --requeue
#SBATCH --open-mode=append

shard=$((${{1:-0}} + SLURM_ARRAY_TASK_ID))
echo "Shard $shard of {shards} on $HOSTNAME, attempt $((${{SLURM_RESTART_COUNT:-0}} + 1))."
cd {folder} || exit
exec {command} --shard="$shard/{shards}" {arguments}
"""


def export_script(command: Sequence[str], arguments: Sequence[str], folder: str, shards: int) -> str:
    words = {"command": shlex.join(command), "arguments": shlex.join(arguments)}
    return _EXPORT_SCRIPT.format(**words, folder=shlex.quote(folder), shards=shards)


def batch_script(command: Sequence[str], arguments: Sequence[str], folder: str, shards: int) -> str:
    lines = " \\\n    ".join([shlex.join(command), *map(shlex.quote, arguments)])
    return _SCRIPT.format(
        command=lines, folder=shlex.quote(folder), shards=shards, warning_s=WARNING_S, max_requeues=MAX_REQUEUES
    )
