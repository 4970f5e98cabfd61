"""Opens a mix: finds its plan on the disk, or makes it."""

import os
from pathlib import Path

from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from tokenmill.core.cache import cache_folder
from tokenmill.core.console import say
from tokenmill.core.errors import TokenmillError, writing
from tokenmill.exporting.request import Request, check_data
from tokenmill.exporting.summary import summarize, warn
from tokenmill.writers.disk.files import make_folder
from tokenmill.writers.mix import Mix
from tokenmill.writers.plan.planner import Planner
from tokenmill.writers.plan.receipt import Receipt, read_receipt, write_receipt
from tokenmill.writers.plan.saving import ensure_saved, open_saved


def open_mix(
    request: Request, separate_documents: bool, plan_folder: Path | None, receipt_path: Path | None, quiet: bool
) -> dict[str | None, Mix]:
    """Return a mix for each split."""
    places = xxh3_64_hexdigest(b"\0".join(os.fsencode(store.path) for store in request.stores))
    folder = (plan_folder or cache_folder("plans")).absolute() / f"{request.signature}-{places}"

    def make() -> tuple[Planner, Receipt]:
        planner, receipt = request.plan()
        check_data(request.parts, quiet)
        if not quiet:
            say("\n".join([*summarize(receipt, request.vocabulary), "", f"The plan is kept in {folder}."]))
        return planner, receipt

    ensure_saved(folder, make)
    receipt, plans = open_saved(folder)
    warn(receipt, request.stores)
    if receipt_path:
        _keep(replace(receipt, separate_documents=separate_documents), receipt_path)
    return {
        account.split: Mix(request.stores, receipt, account, plan, separate_documents, folder)
        for account, plan in zip(receipt.splits, plans, strict=True)
    }


def _keep(receipt: Receipt, path: Path) -> None:
    """Write the receipt or, if a run has written it already, require that this one goes on with the same rows."""
    if not path.exists():
        with writing(path, "try again"):
            make_folder(path.parent)
            write_receipt(path, receipt)
    elif difference := _difference(read_receipt(path), receipt):
        raise TokenmillError(
            f"{path} is the receipt of another mix: {difference}. A run that resumed now would see other rows. "
            "Undo the change, or name a new receipt."
        )


def _difference(earlier: Receipt, now: Receipt) -> str | None:
    if [store.checksum for store in earlier.stores] != [store.checksum for store in now.stores]:
        known = {store.checksum for store in earlier.stores}
        new = next((store.path for store in now.stores if store.checksum not in known), None)
        return f"{new} has changed, or was not in it" if new else "it had more stores, or in another order"
    if (earlier.plan_checksum, earlier.boundary_tokens, earlier.pad_to) != (
        now.plan_checksum,
        now.boundary_tokens,
        now.pad_to,
    ):
        return "it had other settings"
    if earlier.separate_documents not in (None, now.separate_documents):
        return f"it had separate_documents={earlier.separate_documents}"
    return None
