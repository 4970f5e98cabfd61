"""Keeps the plans of a mix in a folder, which every rank maps. The folder appears whole or not at all."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import TokenmillError, writing
from tokenmill.writers.disk.files import PARTIAL_SUFFIX, make_folder, sync_folder, sync_tree, waiting_for_lock
from tokenmill.writers.plan.packing import Plan
from tokenmill.writers.plan.planner import Planner
from tokenmill.writers.plan.receipt import Receipt, read_receipt, write_receipt

_RECEIPT = "receipt.json"
_ARRAYS = (*Plan._fields, "gets_bos")


class SplitPlan(NamedTuple):
    """All that it takes to read any row of one split."""

    plan: Plan
    gets_bos: NDArray[np.bool_]  # for each segment, whether its sample is given a start token


def split_plans(planner: Planner) -> list[SplitPlan]:
    gets_bos = planner.catalog.gets_bos
    return [SplitPlan(plan, gets_bos[plan.samples]) for plan in planner.plans]


def ensure_saved(folder: Path, make: Callable[[], tuple[Planner, Receipt]]) -> None:
    """Make and save the plans, unless they are there. Of processes that come together, one does, and the rest wait."""
    if folder.exists():
        return
    with writing(folder.parent, "try again, or name another plan_folder"):
        make_folder(folder.parent)
        with waiting_for_lock(folder.with_suffix(".lock")) as is_alone:
            if folder.exists():
                return
            for left_by_a_kill in folder.parent.glob(f"{folder.name}.*{PARTIAL_SUFFIX}") if is_alone else ():
                shutil.rmtree(left_by_a_kill, ignore_errors=True)
            _save(folder, *make())


def open_saved(folder: Path) -> tuple[Receipt, list[SplitPlan]]:
    try:
        receipt = read_receipt(folder / _RECEIPT)
        return receipt, [_mapped(folder, number) for number in range(len(receipt.splits))]
    except (TokenmillError, FileNotFoundError, ValueError, EOFError):
        raise TokenmillError(f"The plan {folder} is gone or damaged. Remove it, and `mix` makes it again.") from None


def _save(folder: Path, planner: Planner, receipt: Receipt) -> None:
    partial = folder.with_name(f"{folder.name}.{os.urandom(8).hex()}{PARTIAL_SUFFIX}")
    partial.mkdir()
    try:
        for number, (plan, gets_bos) in enumerate(split_plans(planner)):
            for name, array in zip(_ARRAYS, [*plan, gets_bos], strict=True):
                np.save(partial / f"{number}.{name}.npy", array)
        write_receipt(partial / _RECEIPT, receipt)
        sync_tree(partial)
        partial.rename(folder)
        sync_folder(folder.parent)
    except OSError:
        if not folder.exists():  # where locks do not reach, another machine may have saved the same plans first
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _mapped(folder: Path, number: int) -> SplitPlan:
    *plan, gets_bos = (np.asarray(np.load(folder / f"{number}.{name}.npy", mmap_mode="r")) for name in _ARRAYS)
    return SplitPlan(Plan(*plan), gets_bos)
