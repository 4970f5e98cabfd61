"""The settings of a build, as one value that goes from the flags to the workers and into the manifest."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import date
from typing import Any, Literal

from tokenmill.core.conditions import Condition
from tokenmill.core.errors import UsageError

StrPath = str | os.PathLike[str]
JsonObject = dict[str, Any]
EngineName = Literal["auto", "reference"]
SpecialTokens = Literal["text", "parse"]
TEXT_FORMATS = ("lines", "paragraphs", "files")  # whose rows are bare texts
READ_AS = ("jsonl", "json", "csv", "tsv", *TEXT_FORMATS)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What a build is asked to do. Each field is a flag of `tokenmill build` and a keyword of `tokenmill.build`.

    A new field needs a default that does what earlier releases did, because their stores are read with it.
    """

    # These shape the output, and a store records them.
    corpus: str = "text"
    text_key: str | None = None
    source_key: str | None = None
    source_name: str | None = None
    id_key: str | None = None
    where: Sequence[str] = ()  # each in one spelling, once it is checked
    sample: Mapping[str, float] = field(default_factory=dict)
    min_tokens: int = 0
    max_tokens: int | None = None
    seed: int = 0
    lang: str | None = None
    lang_model: str | None = None
    lang_chars: int | None = None
    chat_template: Any = None  # a path or a template's text, until the corpus resolves it to texts by name
    chat_date: str | None = None
    train_on: str | None = None
    column: Mapping[str, str] = field(default_factory=dict)
    system: str | None = None
    template_arg: Mapping[str, Any] = field(default_factory=dict)
    reasoning: str | None = None
    add_token: Sequence[str] = ()
    encoding: str | None = None
    read_as: str | None = None
    records_key: str | None = None
    max_row_mb: float = 64
    special_tokens: SpecialTokens = "text"
    dtype: str = "int32"

    # These are not recorded, and may change from one run of a build to the next.
    max_bad_rows: int | str = 0
    skip_bad_files: bool = False
    files_from: str | None = None
    exclude: Sequence[str] = ()
    tokenize: bool = True  # recorded as the dtype "utf-8"
    engine: EngineName = "auto"
    workers: int | None = None
    append: bool = False
    overwrite: bool = False
    force_resume: bool = False
    quiet: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.sample, Mapping):
            raise UsageError(f"sample maps sources to rates, as in {{'ArXiv': 0.5}}, and cannot be {self.sample!r}.")
        for source, rate in self.sample.items():
            if not 0 <= rate <= 1:
                raise UsageError(f"--sample {source}={rate}: a rate is the share of rows to keep, from 0 to 1.")
        if self.min_tokens < 0:
            raise UsageError("--min-tokens cannot be negative.")
        if self.max_tokens is not None and self.max_tokens < max(self.min_tokens, 1):
            raise UsageError("--max-tokens must be at least 1, and at least --min-tokens.")
        self._check_fine_tuning()
        try:
            date.fromisoformat(self.chat_date or "2000-01-01")
        except (TypeError, ValueError):
            raise UsageError(f"--chat-date is a day such as 2025-07-26, not {self.chat_date!r}.") from None
        if self.lang_chars is not None and self.lang_chars < 1:
            raise UsageError("--lang-chars must be at least 1.")
        if not 0 < self.max_row_mb < 2048:
            raise UsageError("--max-row-mb must be over 0 and under 2048.")
        if not re.fullmatch(r"\d+|\d*\.?\d+%|all", str(self.max_bad_rows)):
            raise UsageError(f"--max-bad-rows is a number, a share such as 0.1%, or all; not {self.max_bad_rows!r}.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"There is no encoding {self.encoding!r}. Try a name such as utf-16 or gb18030.") from None
        self._check_format()
        self._check_source_name()
        conditions = [self.where] if isinstance(self.where, str) else self.where or ()
        object.__setattr__(self, "where", tuple(str(Condition.parse(each)) for each in conditions))
        if self.workers is not None and self.workers < 1:
            raise UsageError("--workers must be at least 1.")
        if self.append and self.overwrite:
            raise UsageError("Choose one of --append and --overwrite.")

    def _check_fine_tuning(self) -> None:
        if self.train_on not in (None, "assistant", "last", "each"):
            raise UsageError(f"train_on is 'assistant', 'last' or 'each', not {self.train_on!r}.")
        if self.reasoning not in (None, "inline"):
            raise UsageError(f"reasoning is 'inline' or None, not {self.reasoning!r}.")
        for name in ("column", "template_arg"):
            object.__setattr__(self, name, _by_name(getattr(self, name), name))
        tokens = [self.add_token] if isinstance(self.add_token, str) else self.add_token or ()
        object.__setattr__(self, "add_token", tuple(dict.fromkeys(tokens)))
        if not all(each and isinstance(each, str) for each in [*self.add_token, *self.column.values()]):
            raise UsageError("A token of --add-token and a key of --column are strings, and cannot be empty.")

    def _check_format(self) -> None:
        if self.read_as not in (None, *READ_AS):
            raise UsageError(f"read_as is one of {', '.join(READ_AS)}; not {self.read_as!r}.")
        if self.records_key and self.read_as not in (None, "json", "jsonl"):
            raise UsageError(f"--records-key names a list in JSON, so it cannot go with --read-as {self.read_as}.")
        if self.read_as in TEXT_FORMATS and self.text_key:
            raise UsageError(f"With --read-as {self.read_as}, a row is a text and has no keys. Leave out --text-key.")

    def _check_source_name(self) -> None:
        if self.source_name is None:
            return
        if self.source_key:
            raise UsageError("Choose one of --source-name and --source-key.")
        if not self.source_name or re.search(r"[{}]", re.sub(r"{(folder|file)}", "", self.source_name)):
            raise UsageError(
                f"--source-name is a name, which may hold {{folder}} and {{file}}; not {self.source_name!r}."
            )

    @property
    def conditions(self) -> list[Condition]:
        return list(map(Condition.parse, self.where))

    @property
    def max_row_bytes(self) -> int:
        return int(self.max_row_mb * 2**20)

    @property
    def max_bad_percent(self) -> float:
        """The percentage of rows that may be bad, which can be judged only at the end of a run."""
        limit = str(self.max_bad_rows)
        return float(limit[:-1]) if limit.endswith("%") else 100

    @property
    def max_bad_count(self) -> float:
        """The number of bad rows after which a run stops at once."""
        limit = str(self.max_bad_rows)
        if limit.isdigit():
            return int(limit)
        return math.inf if self.max_bad_percent else 0


def _by_name(given: Any, setting: str) -> JsonObject:
    """Return a mapping, or the flag's `NAME=VALUE` strings, as a store will record it. A template's value is JSON."""
    if not isinstance(given, Mapping):
        pairs = [str(each).partition("=") for each in ([given] if isinstance(given, str) else given or ())]
        if not all(name and equals for name, equals, _ in pairs) or len({pair[0] for pair in pairs}) < len(pairs):
            raise UsageError(f"{flag_of(setting)} takes NAME={'KEY' if setting == 'column' else 'VALUE'}, once a name.")
        given = {name: value if setting == "column" else _json_or_word(value) for name, _, value in pairs}
    return json.loads(json.dumps(dict(sorted(given.items())), default=str))


def _json_or_word(value: str) -> object:
    try:
        return json.loads({"True": "true", "False": "false"}.get(value, value))
    except ValueError:
        return value


SETTING_NAMES = [setting.name for setting in fields(Settings)]
RECORDED_SETTINGS = SETTING_NAMES[: SETTING_NAMES.index("max_bad_rows")]
# The settings about rows, which `stream` and a reader's constructor take as keywords too.
ROW_SETTINGS = {*RECORDED_SETTINGS, "max_bad_rows", "skip_bad_files"} - {"corpus", "special_tokens", "dtype"}


def flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def row_settings(options: Mapping[str, object]) -> dict[str, Any]:
    """Return a function's further keywords, and require that they are settings about rows."""
    unknown = options.keys() - ROW_SETTINGS
    if unknown:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return dict(options)
