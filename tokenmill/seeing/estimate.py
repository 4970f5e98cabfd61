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
        statistics, rows = result.statistics, result.statistics.rows
        totals = statistics.samples, statistics.tokens, statistics.trained_tokens, stored_bytes(result.samples)
        counts: Counter[Any] = Counter(dict(zip(_TOTALS, totals, strict=True)))
        counts.update(read=rows.read, kept=rows.kept)
        counts.update({("dropped", reason): count for reason, count in rows.dropped.items()})
        counts.update({("bad", reason): count for reason, count in rows.bad.items()})
        self._batches.append((sum(piece.place.input_bytes for piece in result.pieces), counts))
        self.rows_read += rows.read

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
