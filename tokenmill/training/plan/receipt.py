"""A receipt: the record of an export or a mix. It is small, since its plans can be made again from its stores."""

import json
import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, convert, to_builtins

from tokenmill.core.errors import TokenmillError
from tokenmill.training.plan.planner import Account, RowRule
from tokenmill.writers.disk.files import MALFORMED, replacing
from tokenmill.writers.disk.growing import Checksum
from tokenmill.writers.store.identity import TokenizerRecord

SUFFIX = ".tokenmill.json"
FORMAT_VERSION = 2

_FORMAT = "tokenmill receipt"
_MAX_BYTES = 1 << 29


class StoreRecord(Struct):
    """A store of a mix. `relative_path` leads there from the receipt, so that the two can be moved together."""

    path: str
    checksum: str
    samples: int
    weight: float | None = None
    relative_path: str | None = None


class UsageRecord(Struct):
    """The sections of a usage file, in their order, as numbers of items."""

    keys: int  # that are held out
    evaluated: dict[str, int]  # the identities of each smaller split
    row_ends: int  # among this phase's segments; none if each is a row
    earlier_segments: int
    segments: int
    checksum: Checksum


class Phase(RowRule, kw_only=True):
    """All that decides the rows of one export or mix, given the phases before it."""

    stores: list[StoreRecord]
    plan_checksum: str
    after_row: int | None = None  # of the phase before
    version: int = 1  # of the format that first recorded it

    def differs_from(self, earlier: "Phase") -> str | None:
        """Say why an earlier phase has other rows, if it has."""
        known = [store.checksum for store in earlier.stores]
        if known != [store.checksum for store in self.stores]:
            new = next((store.path for store in self.stores if store.checksum not in known), None)
            return f"{new} has changed, or was not in it" if new else "it had more stores, or in another order"
        one, other = ((each.plan_checksum, each.boundary_tokens, each.pad_to) for each in (earlier, self))
        return None if one == other else "it had other settings or defaults"


class Receipt(Phase, kw_only=True):
    """A phase, and what came of it. Two runs with one `signature` have the same rows in the same format."""

    tokenmill: str
    signature: str
    output_format: str | None
    dtype: str | None
    tokenizer: TokenizerRecord
    splits: list[Account]
    nulls: dict[str, int] = {}  # how many samples have no value for each key of `--where`
    after: list[Phase] = []
    separate_documents: bool | None = None  # of a mix
    usage: UsageRecord | None = None
    outputs: dict[str, Checksum] = {}  # by their paths from the receipt's folder

    @property
    def phases(self) -> list[Phase]:
        """The earlier phases, and then this one."""
        return [*self.after, Phase(**{name: getattr(self, name) for name in Phase.__struct_fields__})]


def receipt_path(output: Path, hidden: bool = False) -> Path:
    return output.with_name("." * hidden + output.name + SUFFIX)


def located(path: Path) -> Path:
    """Return where the receipt of this name lies, which may be hidden."""
    hidden = path.parent / f".{path.name}"
    return hidden if path.name.endswith(SUFFIX) and hidden.exists() and not path.exists() else path


def usage_path(receipt: Path) -> Path:
    return receipt.with_name(f".{receipt.name.removeprefix('.')}.usage")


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
    path = located(path)
    with suppress(*MALFORMED):
        saved = json.loads(path.read_bytes()) if path.is_file() and path.stat().st_size <= _MAX_BYTES else {}
        if saved["format"] == _FORMAT:
            if saved["format_version"] > FORMAT_VERSION:
                raise TokenmillError(f"{path} was written by tokenmill {saved['tokenmill']}. Upgrade tokenmill.")
            return convert(saved, Receipt)
    problem = "is not a receipt, or is damaged" if path.exists() else "does not exist"
    beside = Path(f"{path}{SUFFIX}")
    cure = f"Name {beside}." if located(beside).is_file() else f"An export writes its receipt as OUTPUT{SUFFIX}."
    raise TokenmillError(f"{path} {problem}. {cure}")


def find_receipt(path: Path) -> Receipt | None:
    """Return the receipt at the path, if there is one that can be read."""
    with suppress(TokenmillError):
        return read_receipt(path)
    return None
