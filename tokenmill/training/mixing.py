"""Opens a mix: finds its plan on the disk, or makes it."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from tokenmill.core.cache import cache_folder
from tokenmill.core.console import is_verbose, say
from tokenmill.core.errors import TokenmillError, writing
from tokenmill.core.export_settings import MixOptions
from tokenmill.core.phrases import bulleted
from tokenmill.core.urls import local_path
from tokenmill.step import Fingerprint, Found, Status, Step
from tokenmill.training.dataset import Mix
from tokenmill.training.plan.receipt import Receipt, read_receipt, usage_path, write_receipt
from tokenmill.training.plan.saving import CHECKSUMS, USAGE, damage_of_plan, damage_of_stores, open_saved, save_plans
from tokenmill.training.request import PlanRequest, summarize
from tokenmill.writers.disk.files import replacing
from tokenmill.writers.disk.publishing import LockLost, Publisher, require_locks
from tokenmill.writers.formats import find_format


class PlanStep(Step):
    """Keeps a mix's plan in a folder that is named by its fingerprint. One rank makes it, and the others wait."""

    after_a_failure = "try again, or name another plan_folder"

    def __init__(self, request: PlanRequest, home: Path) -> None:
        self._request, paths = request, [os.fspath(store.path) for store in request.stores]
        self.output = home.absolute() / str(Fingerprint(plan=[str(request.fingerprint), paths]))
        self._publisher = Publisher(self.output)
        self._was_missing = self.find() is None

    def find(self) -> Found | None:
        return Found(is_finished=True) if (self.output / CHECKSUMS).exists() else None

    def damage(self) -> list[str]:
        return damage_of_plan(self.output, self._request.stores)

    def make(self) -> None:
        with suppress(LockLost), self._publisher.claimed(gives_up=self._has_appeared):
            if self.state().status is not Status.CURRENT:
                return self._make()
        self._was_missing = False
        self.run()  # another rank has made it, or has taken the lock while this one stood still

    def _has_appeared(self) -> bool:
        """Tell whether another rank has finished the plan, so that hundreds need not take the lock in turn."""
        return self._was_missing and self.find() is not None

    def _make(self) -> None:
        request = self._request
        planner, receipt = request.plan()
        if problems := damage_of_stores(self.output, request.stores):
            raise TokenmillError(f"A store is damaged:{bulleted(problems)}\nCopy or build it again.")
        require_locks()
        with self._publisher.staging() as stage:
            self._publisher.publish(save_plans(stage, planner, receipt, request.earlier_usage), old=())
        self.damage()  # once, for the other ranks too
        if is_verbose():
            say("\n".join([*summarize(receipt, request.vocabulary), "", f"The plan is kept in {self.output}."]))


def open_mix(options: MixOptions) -> dict[str | None, Mix]:
    """Return a mix for each split."""
    request = PlanRequest(options, options.stores, None if options.format is None else find_format(options.format))
    home, receipt_path = (None if path is None else local_path(path) for path in (options.plan_folder, options.receipt))
    step = PlanStep(request, home or cache_folder("plans"))
    step.run()
    receipt, plans = open_saved(step.output)
    receipt = replace(receipt, separate_documents=options.separate_documents)
    if receipt_path:
        _keep(receipt, receipt_path, step.output / USAGE)
    return {split: Mix(request.stores, receipt, plan, step.output) for split, plan in plans.items()}


def _keep(receipt: Receipt, path: Path, usage: Path) -> None:
    """Write the receipt or, if a run has written it already, require that this one goes on with the same rows."""
    if not path.exists():
        publisher = Publisher(path.parent, path.name)
        with writing(path, "try again"), suppress(LockLost), publisher.claimed(gives_up=path.exists):
            if not path.exists():
                with usage.open("rb") as source, replacing(usage_path(path)) as copy:
                    shutil.copyfileobj(source, copy)
                write_receipt(path, receipt)
    earlier = read_receipt(path)
    difference = receipt.differs_from(earlier)
    if earlier.separate_documents not in (None, receipt.separate_documents):
        difference = difference or f"it had separate_documents={earlier.separate_documents}"
    if difference:
        raise TokenmillError(
            f"{path} is the receipt of another mix: {difference}. A run that resumed now would see other rows. Undo "
            f"the change, or go on with after={str(path)!r}, after_row= the rows trained so far, and a new receipt."
        )
