"""A step: some options, some inputs and one output. Build, merge, select, export and a mix's plan are each one."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from msgspec import to_builtins
from xxhash import xxh3_64_hexdigest

from tokenmill.core.errors import TokenmillError, writing
from tokenmill.core.phrases import bulleted
from tokenmill.writers.store.folder import claimed, is_unfinished
from tokenmill.writers.store.integrity import Memo, find_damage
from tokenmill.writers.store.parts import finished_folders
from tokenmill.writers.store.successor import tidy


class Fingerprint:
    """A hash of all that decides an output. It has a part for each keyword, so that it can say what has changed."""

    def __init__(self, **parts: object) -> None:
        self._hashes = {name: xxh3_64_hexdigest(json.dumps(to_builtins(each)).encode()) for name, each in parts.items()}

    def __str__(self) -> str:
        return "-".join(self._hashes.values())

    def changes_since(self, recorded: str | None) -> list[str]:
        hashes = (recorded or "").split("-")
        if len(hashes) != len(self._hashes):
            return ["another command, or an earlier release, made it"]
        pairs = zip(self._hashes.items(), hashes, strict=True)
        return [f"its {name} have changed" for (name, now), before in pairs if now != before]


class Found(NamedTuple):
    """What lies at a step's output, and how its record differs from what the step would make."""

    is_finished: bool
    changes: Sequence[str] = ()


class Status(Enum):
    MISSING = auto()
    BEGUN = auto()
    CURRENT = auto()
    STALE = auto()


class State(NamedTuple):
    status: Status
    reasons: Sequence[str] = ()  # for which it is stale


class Step(ABC):
    """Makes `output`, unless it is current. A stale one is refused, or with `overwrite` replaced."""

    output: Path
    overwrite = False
    after_a_failure = "run the same command to resume"

    @abstractmethod
    def find(self) -> Found | None: ...

    @abstractmethod
    def damage(self) -> list[str]:
        """List the files of a finished output that are not as its record says."""

    @abstractmethod
    def make(self) -> None:
        """Make or finish the output, and publish it."""

    def claimed(self) -> AbstractContextManager[None]:
        """Hold the output against other runs, from `find` to the end of `make`."""
        return nullcontext()

    def refuse(self, reasons: Sequence[str]) -> None:  # noqa: B027
        """Raise an error, if a stale output may be replaced only with `overwrite`."""

    def tidy(self) -> None:  # noqa: B027
        """Clear what earlier runs have left beside a current output."""

    def state(self) -> State:
        found = self.find()
        if found is None:
            return State(Status.MISSING)
        if reasons := found.changes or (self.damage() if found.is_finished else ()):
            return State(Status.STALE, reasons)
        return State(Status.CURRENT if found.is_finished else Status.BEGUN)

    def run(self) -> bool:
        """Bring the output up to date, and tell whether there was anything to do."""
        with writing(self.output, self.after_a_failure), self.claimed():
            status, reasons = State(Status.MISSING) if self.overwrite else self.state()
            if status is Status.STALE:
                self.refuse(reasons)
            if status is not Status.CURRENT:
                self.make()
                return True
        self.tidy()
        return False


class StoreStep(Step):
    """A step whose output is a store."""

    other_cure = "Choose another -o"

    def claimed(self) -> AbstractContextManager[None]:
        return claimed(self.output)

    def damage(self) -> list[str]:
        return damage_of_store(self.output, self.finished_folders())

    def finished_folders(self) -> list[Path]:
        return finished_folders(self.output)

    def is_begun(self) -> bool:
        return is_unfinished(self.output)

    def refuse(self, reasons: Sequence[str]) -> None:
        if self.is_begun():
            problem, cure = f"Cannot resume {self.output}", "Undo that, or start again"
        else:
            problem = f"{self.output} already holds a store made from other inputs or settings, or a damaged one"
            cure = f"{self.other_cure}, or replace it"
        raise TokenmillError(f"{problem}:{bulleted(reasons)}\n{cure} with --overwrite. Nothing was touched.")

    def tidy(self) -> None:
        tidy(self.output)


def damage_of_store(store: Path, folders: Sequence[Path]) -> list[str]:
    memo = Memo.for_output(store)
    return [problem for folder in folders for problem in find_damage(folder, memo)]
