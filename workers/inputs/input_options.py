"""How input files are to be read."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tokenmill.workers.inputs.skipping import SkipRule
from tokenmill.writers.store.identity import CutRule


class InputOptions(NamedTuple):
    """How input files are to be read: what a rule can take as a row, and how the files are cut."""

    json: bool  # lines are parsed as JSON
    text: bool  # a .txt file holds a row on each line
    arrays: bool  # a row may be a JSON array
    columns: Sequence[str]  # of a table, only these are read; none stands for all
    encoding: str | None
    max_row_bytes: int
    cut_rule: CutRule
    is_built_in: bool  # the corpus is one of ours, whose columns follow from the settings
    has_own_columns: bool = False  # a user has named them, for tables alone
    skip_bad_files: bool = False
    hashes_files: bool = False  # for a store, which records their checksums
    read_as: str | None = None
    records_key: str | None = None
    asked_keys: Sequence[str] = ()  # that flags name: of the source, the id and the conditions
    expected_keys: Sequence[str] = ()  # of the `columns`, those that no whole file may lack
    skip_rule: SkipRule = SkipRule()  # for the members of an archive
    folder_keys: Collection[str] = ()  # the columns that the path of the file at hand gives

    @property
    def read_keys(self) -> list[str]:
        """The keys of a row's top level that the corpus or a flag leads to."""
        return [name for key in [*self.columns, *self.asked_keys] for name in (key, key.partition(".")[0])]
