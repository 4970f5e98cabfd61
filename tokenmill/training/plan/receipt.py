"""A receipt: the record of an export or a mix, from which its plan can be made again."""

import json
import os
from pathlib import Path

from msgspec import Struct, convert, to_builtins

from tokenmill.core.errors import TokenmillError
from tokenmill.core.export_settings import ExportSettings
from tokenmill.training.plan.boundaries import BoundaryTokens
from tokenmill.training.plan.planner import Account
from tokenmill.writers.disk.files import MALFORMED, replacing
from tokenmill.writers.disk.growing import Checksum
from tokenmill.writers.store.identity import TokenizerRecord

SUFFIX = ".tokenmill.json"
FORMAT_VERSION = 1

_FORMAT = "tokenmill receipt"
_MAX_BYTES = 1 << 29


class StoreRecord(Struct):
    """A store of a mix. `relative_path` leads there from the receipt, so that the two can be moved together."""

    path: str
    checksum: str
    samples: int
    weight: float | None = None
    relative_path: str | None = None
    shares_inputs_with: str | None = None  # a store of an earlier phase, if this one was in none


class Phase(Struct, kw_only=True):
    """All that decides the rows of one export or mix, given the phases before it."""

    stores: list[StoreRecord]
    settings: ExportSettings
    boundary_tokens: BoundaryTokens
    pad_to: int | None
    keeps_masks: bool
    plan_checksum: str


class Receipt(Phase, kw_only=True):
    """A phase, and what came of it. Two runs with one `signature` have the same rows in the same format."""

    tokenmill: str
    signature: str
    output_format: str | None
    dtype: str | None
    tokenizer: TokenizerRecord
    splits: list[Account]
    after: list[Phase] = []
    separate_documents: bool | None = None  # of a mix
    outputs: dict[str, Checksum] = {}  # by their paths from the receipt's folder

    @property
    def phases(self) -> list[Phase]:
        """The earlier phases, and then this one."""
        return [*self.after, Phase(**{name: getattr(self, name) for name in Phase.__struct_fields__})]


def receipt_path(output: Path) -> Path:
    return output.with_name(output.name + SUFFIX)


def relative_path(store: Path, folder: Path) -> str:
    return os.path.relpath(store.resolve(), folder.resolve())


def write_receipt(path: Path, receipt: Receipt, folder: Path | None = None) -> None:
    """Write a receipt, which may be on its way to another `folder`. It has no date, so its bytes are repeatable."""
    saved = to_builtins(receipt)
    for store in (store for phase in [saved, *saved["after"]] for store in phase["stores"]):
        store["relative_path"] = relative_path(Path(store["path"]), folder or path.parent)
    head = {"format": _FORMAT, "format_version": FORMAT_VERSION, "tokenmill": saved.pop("tokenmill")}
    with replacing(path, by_many=True) as file:
        file.write(json.dumps(head | saved, indent=1).encode() + b"\n")


def read_receipt(path: Path) -> Receipt:
    if not path.is_file() or path.stat().st_size > _MAX_BYTES:
        raise _not_a_receipt(path)
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != _FORMAT:
            raise _not_a_receipt(path)
        if saved["format_version"] > FORMAT_VERSION:
            raise TokenmillError(f"{path} was written by tokenmill {saved['tokenmill']}. Upgrade tokenmill.")
        return convert(saved, Receipt)
    except MALFORMED:
        raise _not_a_receipt(path) from None


def find_receipt(path: Path) -> Receipt | None:
    """Return the receipt at the path, if there is one that can be read."""
    try:
        return read_receipt(path)
    except TokenmillError:
        return None


def _not_a_receipt(path: Path) -> TokenmillError:
    problem = "is not a receipt, or is damaged" if path.exists() else "does not exist"
    beside = Path(f"{path}{SUFFIX}")
    cure = f"Name {beside}." if beside.is_file() else f"An export writes its receipt as OUTPUT{SUFFIX}."
    return TokenmillError(f"{path} {problem}. {cure}")
