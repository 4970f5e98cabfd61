"""The plans of a mix in a folder, which every rank maps."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tokenmill.core.console import progress
from tokenmill.core.errors import TokenmillError
from tokenmill.training.plan.catalog import Marks
from tokenmill.training.plan.packing import Plan
from tokenmill.training.plan.planner import Account, Planner
from tokenmill.training.plan.receipt import Receipt, read_receipt, write_receipt
from tokenmill.training.plan.usage import Usage, write_usage
from tokenmill.writers.disk.files import read_json, replacing, write_json
from tokenmill.writers.disk.growing import Checksum
from tokenmill.writers.store.integrity import Memo, checksum_of, checksums_of, damaged_files
from tokenmill.writers.store.parts import StoreParts, parts_in

RECEIPT, USAGE, CHECKSUMS, _MEMO = "receipt.json", "usage", "checksums.json", "checked"
_ARRAYS = (*Plan._fields, "marks")


class SplitPlan(NamedTuple):
    """All that it takes to read any row of one split."""

    account: Account
    plan: Plan
    marks: Marks  # of each segment's sample


def split_plans(planner: Planner) -> dict[str | None, SplitPlan]:
    splits = zip(planner.accounts, planner.plans, strict=True)
    return {account.split: SplitPlan(account, plan, planner.catalog.marks[plan.samples]) for account, plan in splits}


def save_plans(stage: Path, planner: Planner, receipt: Receipt, earlier: Usage | None) -> list[str]:
    """Write the plans and their checksums, and return the files' names."""
    for number, (_, plan, marks) in enumerate(split_plans(planner).values()):
        for name, array in zip(_ARRAYS, [*plan, marks], strict=True):
            with replacing(stage / f"{number}.{name}.npy") as file:  # `np.save` would not say why a write failed
                np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
                file.write(np.ascontiguousarray(array).data)
    write_receipt(stage / RECEIPT, replace(receipt, usage=write_usage(stage / USAGE, planner, earlier)))
    checksums = {path.name: checksum_of(path) for path in sorted(stage.iterdir())}
    write_json(stage / CHECKSUMS, checksums)
    return [*checksums, CHECKSUMS]


def damage_of_plan(folder: Path, stores: Sequence[StoreParts]) -> list[str]:
    """List the damaged files of a plan and of its stores. Each is read once, and again only after it was touched."""
    try:
        checksums = read_json(folder / CHECKSUMS, dict[str, Checksum])
    except (FileNotFoundError, ValueError):
        return [f"{CHECKSUMS} is missing or damaged"]
    return damaged_files(folder, checksums, Memo(folder / _MEMO)) + damage_of_stores(folder, stores)


def damage_of_stores(plan: Path, stores: Sequence[StoreParts]) -> list[str]:
    checksums = {str(path): checksum for path, checksum in checksums_of(parts_in(stores)).items()}
    with progress(sum(checksum.bytes for checksum in checksums.values())):
        return damaged_files(plan, checksums, Memo(plan / _MEMO), may_be_longer=True)


def open_saved(folder: Path) -> tuple[Receipt, dict[str | None, SplitPlan]]:
    try:
        receipt = read_receipt(folder / RECEIPT)
        return receipt, {each.split: _mapped(folder, number, each) for number, each in enumerate(receipt.splits)}
    except (TokenmillError, FileNotFoundError, ValueError, EOFError):
        raise TokenmillError(f"The plan {folder} is gone or damaged. `mix` makes it again.") from None


def _mapped(folder: Path, number: int, account: Account) -> SplitPlan:
    *plan, marks = (np.asarray(np.load(folder / f"{number}.{name}.npy", mmap_mode="r")) for name in _ARRAYS)
    return SplitPlan(account, Plan(*plan), marks)
