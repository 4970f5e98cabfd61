"""The export formats: a module for each, with a `FORMAT`. A module is imported only when it is used."""

from importlib import import_module

from tokenmill.core.errors import UsageError
from tokenmill.core.export_settings import FORMATS
from tokenmill.writers.formats.format import ExportFormat


def find_format(name: str) -> ExportFormat:
    if name not in FORMATS:
        raise UsageError(f"There is no format {name!r}. Choose one of: {', '.join(FORMATS)}.")
    return import_module(f"{__name__}.{name}").FORMAT
