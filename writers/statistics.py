"""What became of every row, and how much each source gave."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

_PLAIN_COUNTS = ("special_token_strings", "samples_with_special_token_strings", "cut_samples")


@dataclass
class RowCounts:
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    bad: Counter[str] = field(default_factory=Counter)

    @property
    def read(self) -> int:
        return self.kept + self.dropped.total() + self.bad.total()

    def add(self, other: "RowCounts") -> None:
        self.kept += other.kept
        self.dropped.update(other.dropped)
        self.bad.update(other.bad)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "RowCounts":
        return cls(saved["kept"], Counter(saved["dropped"]), Counter(saved["bad"]))

    def to_json(self) -> dict[str, Any]:
        return {"read": self.read, "kept": self.kept, "dropped": _sorted(self.dropped), "bad": _sorted(self.bad)}


@dataclass
class SampleCounts:
    samples: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    text_bytes: int = 0
    unknown_tokens: int = 0

    def add(self, other: "SampleCounts") -> None:
        self.samples += other.samples
        self.tokens += other.tokens
        self.trained_tokens += other.trained_tokens
        self.text_bytes += other.text_bytes
        self.unknown_tokens += other.unknown_tokens


@dataclass
class Statistics:
    """Only counts that every run over the same input must agree on: no timings, nothing per worker."""

    rows_by_source: defaultdict[str, RowCounts] = field(default_factory=lambda: defaultdict(RowCounts))
    sources: defaultdict[str, SampleCounts] = field(default_factory=lambda: defaultdict(SampleCounts))
    samples_dropped_from_kept_rows: Counter[str] = field(default_factory=Counter)
    special_token_strings: int = 0
    samples_with_special_token_strings: int = 0
    cut_samples: int = 0

    @property
    def rows(self) -> RowCounts:
        total = RowCounts()
        for counts in self.rows_by_source.values():
            total.add(counts)
        return total

    def add(self, other: "Statistics") -> None:
        for name, rows in other.rows_by_source.items():
            self.rows_by_source[name].add(rows)
        for name, samples in other.sources.items():
            self.sources[name].add(samples)
        self.samples_dropped_from_kept_rows.update(other.samples_dropped_from_kept_rows)
        for name in _PLAIN_COUNTS:
            setattr(self, name, getattr(self, name) + getattr(other, name))

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Statistics":
        return cls(
            defaultdict(RowCounts, {name: RowCounts.from_json(rows) for name, rows in saved["rows_by_source"].items()}),
            defaultdict(SampleCounts, {name: SampleCounts(**counts) for name, counts in saved["sources"].items()}),
            Counter(saved["samples_dropped_from_kept_rows"]),
            *(saved.get(name, 0) for name in _PLAIN_COUNTS),
        )

    def to_json(self) -> dict[str, Any]:
        total = SampleCounts()
        for counts in self.sources.values():
            total.add(counts)
        return {
            "rows": self.rows.to_json(),
            **asdict(total),
            "sources": {name: asdict(counts) for name, counts in _sorted(self.sources).items()},
            "rows_by_source": {name: rows.to_json() for name, rows in _sorted(self.rows_by_source).items()},
            "samples_dropped_from_kept_rows": _sorted(self.samples_dropped_from_kept_rows),
            **{name: getattr(self, name) for name in _PLAIN_COUNTS},
        }


def _sorted(mapping: dict[str, Any]) -> dict[str, Any]:
    return dict(sorted(mapping.items()))
