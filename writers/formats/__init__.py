"""The export formats. Each module lists its own as `FORMATS`, and is imported only when one of them is used."""

from importlib import import_module

from tokenmill.core.errors import UsageError
from tokenmill.core.export_settings import FORMATS
from tokenmill.writers.formats.format import ExportFormat

_MODULES = {"parquet": "tables", "jsonl": "tables", "pickle": "lists", "scatter": "lists", "mindrecord": "mindrecord"}


def find_format(name: str) -> ExportFormat:
    if name not in FORMATS:
        raise UsageError(f"There is no format {name!r}. Choose one of: {', '.join(FORMATS)}.")
    module = import_module(f"{__name__}.{_MODULES.get(name, 'streams')}")
    return next(each for each in module.FORMATS if each.name == name)
