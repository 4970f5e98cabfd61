"""The export formats: a module for each, with a `FORMAT`. A module is imported only when it is used."""

from importlib import import_module

from tokenmill.core.errors import UsageError
from tokenmill.writers.export.formats.format import Format

NAMES = ("megatron", "nanotron", "flat", "llmc", "parquet", "jsonl", "mindrecord", "pickle", "scatter")


def find_format(name: str) -> Format:
    if name not in NAMES:
        raise UsageError(f"There is no format {name!r}. Choose one of: {', '.join(NAMES)}.")
    return import_module(f"{__name__}.{name}").FORMAT
