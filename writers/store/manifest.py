"""`manifest.json`, which describes a store. It is written last, and only its presence makes the store finished."""

import json
import re
import shlex
import sys
import time
from pathlib import Path
from typing import Any

from isal.isal_zlib import crc32
from msgspec import Struct, convert, field, to_builtins
from msgspec.structs import replace
from xxhash import xxh3_64

from tokenmill.core.counts import FileCounts, Statistics
from tokenmill.core.errors import TokenmillError
from tokenmill.core.options import JsonObject
from tokenmill.core.urls import without_secrets
from tokenmill.version import __version__
from tokenmill.writers.disk.files import MALFORMED, json_lines, replacing
from tokenmill.writers.disk.growing import Checksum
from tokenmill.writers.store.folder import has_manifest, is_glm_store, is_unfinished
from tokenmill.writers.store.identity import BuildIdentity, InputRecord
from tokenmill.writers.store.names import MANIFEST

FORMAT_VERSION = 1
# Rises when a release gives other rows for some input. A build that was begun with another cannot go on.
# From 2 to 3, only rows with masks changed.
REVISION = 3

_SEAL = re.compile(rb'(\n  "manifest_crc32": ")[0-9a-f]{8}')


class Layout(Struct):
    """What a store's files hold: each field's type, the sources that origins refer to, and each file's checksum."""

    fields: dict[str, str] = {}
    source_names: list[str] = []
    largest_id: int = -1
    checksums: dict[str, Checksum] = {}
    columns: dict[str, str] = {}  # the kind of each stored column that has had a value


class RunRecord(Struct):
    """How the last run went. This is all that may differ between two builds of one identity."""

    tokenmill: str = ""
    command: list[str] = []
    engine: str | None = None
    workers: int | None = None
    seconds: float | None = None
    bytes_per_s: int | None = None
    busy: dict[str, float] | None = None
    merged_from: str | None = None  # the fingerprint of the merge or the selection that wrote the store
    revision: int = 1
    manifest_crc32: str = "00000000"

    def __post_init__(self) -> None:
        # A script's own arguments may hold anything, and earlier releases recorded them, with each URL whole.
        is_ours = bool(self.command) and f"/{self.command[0]}".endswith(("/tokenmill", "/tokenmill/__main__.py"))
        self.command = list(map(without_secrets, self.command)) if is_ours else []

    @classmethod
    def of_this_run(cls, started: float, **more: Any) -> "RunRecord":
        return cls(__version__, sys.argv, seconds=round(time.monotonic() - started, 2), **more)


class Manifest(Struct):
    """The description of a finished store. `files` has the counts of each of the identity's inputs."""

    layout: Layout
    identity: BuildIdentity
    statistics: Statistics
    files: list[FileCounts] = []
    run: RunRecord = field(default_factory=RunRecord)

    @classmethod
    def from_json(cls, saved: JsonObject) -> "Manifest":
        identity = BuildIdentity.from_json(saved)
        for record, stamp in zip(identity.inputs, saved.get("run", {}).get("stamps", "").split(","), strict=False):
            record.stamp = stamp
        return cls(
            convert(saved, Layout),
            identity,
            convert(saved.get("statistics"), Statistics),
            convert(saved.get("inputs", []), list[FileCounts]),
            convert(saved.get("run", {}), RunRecord),
        )

    def head_json(self) -> JsonObject:
        """Return all but the inputs."""
        return {
            "format": "tokenmill",
            "format_version": FORMAT_VERSION,
            **to_builtins(self.layout),
            **self.identity.head_json(),
            "statistics": self.statistics.to_json(),
            "run": to_builtins(self.run),
        }

    def to_json(self) -> JsonObject:
        inputs = zip(to_builtins(self.unstamped_inputs), to_builtins(self.files), strict=True)
        return {**self.head_json(), "inputs": [record | counts for record, counts in inputs]}

    @property
    def unstamped_inputs(self) -> list[InputRecord]:
        return [replace(record, stamp="") for record in self.identity.inputs]

    @property
    def counts_by_file(self) -> list[tuple[str, FileCounts]]:
        return [(record.path, counts) for record, counts in zip(self.identity.inputs, self.files, strict=True)]


def write_manifest(folder: Path, manifest: Manifest) -> None:
    head = manifest.head_json()
    head["run"]["stamps"] = ",".join(record.stamp for record in manifest.identity.inputs)
    # One input a line is as easy to read, and many times faster to write for a million of them.
    pairs = zip(json_lines(manifest.unstamped_inputs), json_lines(manifest.files), strict=True)
    inputs = b",\n  ".join([b"%s,%s" % (record[:-1], counts[1:]) for record, counts in pairs])
    with replacing(folder / MANIFEST) as file:
        file.write(sealed(b'%s,\n "inputs": [\n  %s\n ]\n}\n' % (json.dumps(head, indent=1)[:-2].encode(), inputs)))


def sealed(manifest: bytes) -> bytes:
    """Fill in the manifest's own checksum, which is taken while that checksum's digits are zeros."""
    blank = _SEAL.sub(rb"\g<1>00000000", manifest, count=1)
    return _SEAL.sub(rb"\g<1>%08x" % crc32(blank), blank, count=1)


def is_sealed(manifest: bytes) -> bool:
    return b'"manifest_crc32": "' in manifest and sealed(manifest) == manifest


def fingerprint_of(manifest: bytes) -> str:
    """Hash a manifest without its `run`. It has the checksums of all the store's other files."""
    start = manifest.find(b'\n "run": {')
    digest = xxh3_64(memoryview(manifest)[:start])
    digest.update(memoryview(manifest)[manifest.find(b"\n }", start) :])
    return digest.hexdigest()


def manifest_text(folder: Path) -> bytes:
    if is_unfinished(folder):
        raise TokenmillError(
            f"{folder} is not finished: its build is still running, or it stopped. "
            "`tokenmill status` tells which, and why. The same command resumes."
        )
    if is_glm_store(folder):
        raise TokenmillError(
            f"{folder} has no {MANIFEST}, since GLM or a LazyWriter wrote it. To give it one, adopt it: "
            f"`tokenmill merge {shlex.quote(str(folder))} -o STORE -t TOKENIZER`."
        )
    if not has_manifest(folder):
        problem = f"has no {MANIFEST} from tokenmill" if folder.exists() else "does not exist"
        raise TokenmillError(f"{folder} {problem}. Name the folder that `tokenmill build -o` wrote.")
    return (folder / MANIFEST).read_bytes()


def read_manifest(folder: Path, with_inputs: bool = True, text: bytes = b"") -> Manifest:
    """Parse a store's manifest, or its `text`. The inputs, which come last and may be a million, can be left out."""
    text = text or manifest_text(folder)
    end = -1 if with_inputs else text.find(b',\n "inputs": [\n')
    try:
        saved = json.loads(text if end < 0 else text[:end] + b"}")
        if not isinstance(saved.get("format_version"), int):
            raise ValueError("it has no format version")
        if saved["format_version"] > FORMAT_VERSION:
            raise TokenmillError(
                f"{folder} has format version {saved['format_version']}, and this tokenmill reads up to "
                f"{FORMAT_VERSION}. Upgrade tokenmill."
            )
        return Manifest.from_json(saved)
    except MALFORMED as error:
        raise TokenmillError(f"{folder / MANIFEST} is damaged: {error}. Copy or build the store again.") from None
