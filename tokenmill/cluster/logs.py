"""Reads from a task's log why it stopped."""

import os
import re
from pathlib import Path

from tokenmill.core.urls import without_secrets

_TAIL_BYTES = 1 << 13
# Slurm's own line, as in "*** JOB 7 ON node3 CANCELLED AT 2026-01-02T03:04:05 DUE TO PREEMPTION ***".
_ENDED_BY_SLURM = re.compile(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+(?: DUE TO ([A-Z ]*[A-Z]))?", re.IGNORECASE)
_FAILURES = {
    "PREEMPTION": "It was preempted, and Slurm did not requeue it: only PreemptMode=REQUEUE does that.",
    "TIME LIMIT": "It reached its time limit before it could requeue itself.",
    "NODE FAILURE": "Its node failed.",
    "": "It was cancelled.",
}


def was_preempted(log: Path) -> bool:
    """Tell whether preemption ended the task's last attempt."""
    return _slurms_reason(_last_attempt(log)) == "PREEMPTION"


def failure_in(log: Path) -> str:
    """Return why a task has left the queue with its shard unfinished."""
    if not log.exists():
        return "It left the queue and wrote no log: it was cancelled, or the nodes cannot write to the store."
    attempt = _last_attempt(log)
    if (reason := _slurms_reason(attempt)) is not None:  # first, since the build knows only that it was interrupted
        return _FAILURES.get(reason, f"Slurm ended it: {reason.lower()}.")
    _, found, message = f"\n{attempt}".partition("\nError: ")
    return message.strip() if found else "It was killed. Its log ends:\n" + "\n".join(attempt.splitlines()[-3:])


def _slurms_reason(attempt: str) -> str | None:
    match = _ENDED_BY_SLURM.search(attempt)
    return (match[1] or "").upper() if match else None


def _last_attempt(log: Path) -> str:
    if not log.exists():
        return ""
    with log.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        return without_secrets(file.read().decode(errors="replace").rpartition(", attempt ")[2].partition("\n")[2])
