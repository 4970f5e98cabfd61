"""Scales the counts of some batches up to the whole input."""

from collections import Counter
from typing import Any

from tokenmill.building.room import stored_bytes
from tokenmill.workers.results import Result

_TOTALS = ("samples", "tokens", "trained_tokens", "disk_bytes")


class Tally:
    """Batches are drawn by bytes of input, so the whole is the mean of their counts for each byte, times its size."""

    def __init__(self) -> None:
        self._batches: list[tuple[int, Counter[Any]]] = []
        self.rows_read = 0

    def add(self, result: Result) -> None:
        statistics = {**result.statistics.to_json(), "disk_bytes": stored_bytes(result.samples)}
        rows = statistics["rows"]
        counts: Counter[Any] = Counter({name: statistics[name] for name in _TOTALS})
        counts.update(read=rows["read"], kept=rows["kept"])
        counts.update({(fate, reason): count for fate in ("dropped", "bad") for reason, count in rows[fate].items()})
        self._batches.append((sum(piece.place.input_bytes for piece in result.pieces), counts))
        self.rows_read += rows["read"]

    def estimate(self, total_bytes: int | None, elapsed_s: float) -> dict[str, Any]:
        """With no `total_bytes`, the counts stay those of what was read."""
        batches = [(size, counts) for size, counts in self._batches if size or not total_bytes]
        weights = [total_bytes / len(batches) / size if total_bytes else 1 for size, _ in batches]
        sums: Counter[Any] = Counter()
        for weight, (_, counts) in zip(weights, batches, strict=True):
            sums.update({key: weight * count for key, count in counts.items()})
        reasons = sorted(key for key in sums if isinstance(key, tuple))
        fates = {
            fate: {why: round(sums[own, why]) for own, why in reasons if own == fate} for fate in ("dropped", "bad")
        }
        return {
            "rows": {"read": round(sums["read"]), "kept": round(sums["kept"]), **fates},
            **{name: round(sums[name]) for name in _TOTALS},
            "seconds": round(elapsed_s * sum(weights) / max(len(weights), 1), 1),
        }
