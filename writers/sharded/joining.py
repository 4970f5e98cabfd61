"""The manifest of several parts as one store: for shards, the one that a single run would have written."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenmill.writers.manifest import read_manifest
from tokenmill.writers.part import Part
from tokenmill.writers.statistics import RowCounts, Statistics


class Placement(NamedTuple):
    """Which of all the inputs is a part's first, and how many of that one's rows earlier shards had."""

    first_input: int
    rows_before: int


def joined_head(parts: Sequence[Part]) -> dict[str, Any]:
    """It has no checksums: those are of files, and each part has its own."""
    heads = [part.head for part in parts if part.has_rows] or [parts[0].head]
    statistics = Statistics()
    for head in heads:
        statistics.add(Statistics.from_json(head["statistics"]))
    joined = {key: value for key, value in heads[0].items() if key not in ("checksums", "share", "accepts_other_code")}
    if joined["tokenizer"]:
        joined["tokenizer"] = {**joined["tokenizer"], "vocab_size": max(h["tokenizer"]["vocab_size"] for h in heads)}
    return {
        **joined,
        "fields": next((head["fields"] for head in heads if head["fields"]), {}),
        "source_names": list(dict.fromkeys(name for head in heads for name in head["source_names"])),
        "largest_id": max(head["largest_id"] for head in heads),
        "skipped": {path: why for head in heads for path, why in head["skipped"].items()},
        "statistics": statistics.to_json(),
    }


def joined_manifest(parts: Sequence[Part]) -> tuple[dict[str, Any], list[Placement]]:
    inputs: list[dict[str, Any]] = []
    placements, forced_resumes, samples = [], [], 0
    for part in parts:
        own = read_manifest(part.path)["inputs"]
        placement = Placement(len(inputs), 0)
        if own and "share" in part.head and part.head["share"]["start"][1]:
            placement = Placement(len(inputs) - 1, inputs[-1]["lines"])
            own[0] = _sum_of_accounts(inputs.pop(), own[0])
        for forced in part.head["forced_resumes"]:
            moves = {
                "sample": samples,
                "input": placement.first_input,
                "row": 0 if forced["input"] else placement.rows_before,
            }
            forced_resumes.append({**forced, **{key: forced[key] + move for key, move in moves.items()}})
        inputs += own
        placements.append(placement)
        samples += len(part)
    return {**joined_head(parts), "forced_resumes": forced_resumes, "inputs": inputs}, placements


def _sum_of_accounts(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    rows = RowCounts.from_json(first["rows"])
    rows.add(RowCounts.from_json(second["rows"]))
    sums = {key: first[key] + second[key] for key in ("lines", "pieces", "samples")}
    damage = first.get("damage", []) + second.get("damage", [])
    return {**first, **sums, "rows": rows.to_json(), **({"damage": damage} if damage else {})}
