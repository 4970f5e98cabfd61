"""Tables for the kernel that depend on Python's version of Unicode, and are made once."""

from collections.abc import Callable
from typing import NamedTuple
from unicodedata import unidata_version

from tokenmill.core.options import JsonObject
from tokenmill.workers.kernel.tables import Tables
from tokenmill.workers.tokenizers.cache_entry import CacheEntry


class Prepared(NamedTuple):
    """The kernel's tables and settings, and `notes` for the Python around it."""

    tables: Tables
    settings: dict[str, float]
    notes: JsonObject


def prepared_once(made_from: list[str], library: str, prepare: Callable[[], Prepared]) -> Prepared:
    """Return what `prepare` gave for these strings, and this version of the reference's library."""

    def flattened() -> JsonObject:
        tables, settings, notes = prepare()
        return {**tables, "settings": settings, "notes": notes}

    values = CacheEntry([unidata_version, *made_from], [library]).get(flattened)
    return Prepared(settings=values.pop("settings"), notes=values.pop("notes"), tables=values)
