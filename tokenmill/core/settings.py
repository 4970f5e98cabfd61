"""The options of `build`, `stream`, `merge` and `select`. Each is a flag, a keyword, and a key of a recipe."""

import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass, fields
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

from tokenmill.core.conditions import Condition, spelled_alike
from tokenmill.core.errors import UsageError
from tokenmill.core.options import Options, StrPath, argument, as_tuple, flag_of, option, parse_weights, run_option
from tokenmill.core.urls import local_path

EngineName = Literal["auto", "reference"]
SpecialTokens = Literal["text", "parse"]
TextFormat = Literal["lines", "paragraphs", "files"]  # whose rows are bare texts
TEXT_FORMATS = get_args(TextFormat)

MAX_SHARDS = 100_000
MAX_SHARDS_SIDE_BY_SIDE = 256  # each takes three processes and a few file descriptors
MAX_NGRAM = 1000
MAX_STORED_COLUMNS, _MAX_KEY_BYTES = 200, 70  # each takes open files, whose names have the key
LANGUAGE = "lang"  # the classifier that --lang stands for


def workers_option() -> Any:
    text = "How many processes work. 0 keeps all in this one, for a debugger.  [default: as cores and memory allow]"
    return run_option(None, "N", text, least=0)


def switch(help: str, **more: Any) -> Any:
    """Declare a flag that says how one run goes."""
    return run_option(False, None, help, is_in_recipe=False, **more)


def quiet_option() -> Any:
    return switch("Show no progress and no summary.", short="-q")


def where_option(what: str = "samples, by a stored column, source or length") -> Any:
    return option((), "'KEY OP VALUE'", f"Keep only such {what}. OP is one of == != < <= > >= in.")


def _output_option(default: object = None) -> Any:
    return run_option(default, "STORE", "The folder to write, usually NAME.lazy.", kind=str, short="-o", is_path=True)


def _tokenizer_option(help: str = "A Hub name, a folder, or a tokenizer's file.") -> Any:
    return run_option(None, "NAME", help, kind=str, short="-t", is_path=True)


def _corpus_option() -> Any:
    return option("text", "NAME", "A built-in name, FILE.py:Class or module:Class.", kind=str, is_path=True)


@dataclass(frozen=True, kw_only=True)
class RowOptions(Options):
    """What becomes of rows. A new option's default must do what earlier releases did: their stores are read with it."""

    encoding: str | None = option(None, "NAME", "Text files' encoding, such as gb18030.  [default: utf-8]")
    read_as: Literal["jsonl", "json", "csv", "tsv", TextFormat] | None = option(
        None, None, "The format of text files. With files, each is one document.  [default: by contents and name]"
    )
    records_key: str | None = option(None, "a.b", "Where a JSON file has its list of rows.")
    text_key: str | None = option(None, "a.b", "Where the text corpus finds a row's text.  [default: text]")
    source_key: str | None = option(None, "a.b", "Where a row of text or chat names its source, or NAME.label.")
    source_name: str | None = option(None, "NAME", "The source of every row. It may hold {folder} and {file}.")
    id_key: str | None = option(None, "a.b", "Where a row has its id, which is stored with its samples.")
    where: Sequence[str] = where_option("rows")
    classify: Mapping[str, Any] = option(
        None,
        "NAME=MODEL",
        "A fastText model, which gives each sample NAME.label, NAME.score, and NAME.LABEL for each label.",
        kind=Mapping[str, str],
        is_path=True,
    )
    sample: Mapping[str, float] = option(
        None, "SOURCE=RATE", "Keep this fraction of a source, in place of the corpus's own rate.", parse=parse_weights
    )
    min_tokens: int = option(0, "N", "Drop shorter samples.", least=0)
    max_tokens: int | None = option(None, "N", "Cut longer samples.", least=1)
    seed: int = option(0, "N", "Seeds down-sampling and a reader's own draws.")
    lang: str | None = option(None, "LABEL,...", "Keep only these languages, such as en,fr. Needs --lang-model.")
    lang_min_score: float | None = option(None, "P", "The least probability of that label.  [default: 0.5]", least=0)
    lang_model: str | None = option(None, "PATH", "A fastText model: a file, or hf://OWNER/REPO/FILE.", is_path=True)
    lang_chars: int | None = option(None, "N", "Judge only the first N characters.", least=1)
    # A path or a template's text, until the corpus resolves it to texts by name.
    chat_template: Any = option(None, "FILE", "A Jinja template in place of the tokenizer's.", kind=str, is_path=True)
    chat_date: str | None = option(None, "YYYY-MM-DD", "For a template that writes the date.  [default: today]")
    train_on: Literal["assistant", "last", "each"] | None = option(
        None, None, "Train on all answers, on the last, or on each in a sample of its own.  [default: as fits]"
    )
    column: Mapping[str, str] = option(None, "NAME=KEY", "Read KEY where the corpus would read NAME.")
    system: str | None = option(None, "TEXT", "The system turn of conversations that have none.")
    template_arg: Mapping[str, Any] = option(
        None, "NAME=VALUE", "A variable of the chat template, as JSON or a word. A row's chat_template_kwargs wins."
    )
    reasoning: Literal["inline", "drop"] | None = option(
        None, None, "Put reasoning in the answer if the template omits it, or train without any."
    )
    ignore_key: Sequence[str] = option((), "KEY", "Accept that this key is not read, or that a whole file lacks it.")
    add_token: Sequence[str] = option((), "TEXT", "Add a special token to the tokenizer.")
    max_row_mb: float = option(64, "N", "A larger row is bad.")
    max_bad_rows: int | str = run_option(0, "N|P%|all", "Go on past this many bad rows, which a store lists.")
    skip_bad_files: bool = run_option(False, None, "Keep what can be read of a damaged file, and go on.")
    workers: int | None = workers_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_filters()
        self._check_reading()
        self._check_fine_tuning()
        if self.source_name is not None and self.source_key:
            raise UsageError("Choose one of --source-name and --source-key.")
        if self.source_name == "" or re.search(r"[{}]", re.sub(r"{(folder|file)}", "", self.source_name or "")):
            raise UsageError(
                f"--source-name is a name, which may hold {{folder}} and {{file}}; not {self.source_name!r}."
            )

    def _check_filters(self) -> None:
        if not isinstance(self.sample or {}, Mapping):
            raise UsageError(f"sample maps sources to rates, as in {{'ArXiv': 0.5}}, and cannot be {self.sample!r}.")
        self._set("sample", dict(sorted((self.sample or {}).items())))
        for source, rate in self.sample.items():
            if not 0 <= rate <= 1:
                raise UsageError(f"--sample {source}={rate}: a rate is the share of rows to keep, from 0 to 1.")
        if self.max_tokens is not None and self.max_tokens < self.min_tokens:
            raise UsageError("--max-tokens must be at least --min-tokens.")
        self._set("where", spelled_alike(self.where))
        self._set("classify", _by_name(self.classify, "classify", "MODEL"))
        for name, model in self.classify.items():
            if not (re.fullmatch(r"[\w-]+", name) and model and isinstance(model, str)):
                raise UsageError(f"--classify takes a name without dots and a model's path, not {name}={model}.")
        if LANGUAGE in self.classify and (self.lang or self.lang_model):
            raise UsageError(f"--lang is the classifier {LANGUAGE} already. Give --classify another name.")
        if (self.lang_min_score or 0) > 1:
            raise UsageError("--lang-min-score is a probability, from 0 to 1.")
        labels = [label.strip() for each in as_tuple(self.lang or None) for label in each.split(",")]
        self._set("lang", ",".join(sorted(set(labels))) or None)
        self._set("lang_model", self.lang_model and os.fspath(self.lang_model))

    def _check_reading(self) -> None:
        if not 0 < self.max_row_mb < 2048:
            raise UsageError("--max-row-mb must be over 0 and under 2048.")
        if not re.fullmatch(r"\d+|\d*\.?\d+%|all", str(self.max_bad_rows)):
            raise UsageError(f"--max-bad-rows is a number, a share such as 0.1%, or all; not {self.max_bad_rows!r}.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"There is no encoding {self.encoding!r}. Try a name such as utf-16 or gb18030.") from None
        if self.records_key and self.read_as not in (None, "json", "jsonl"):
            raise UsageError(f"--records-key names a list in JSON, so it cannot go with --read-as {self.read_as}.")
        if self.read_as in TEXT_FORMATS and self.text_key:
            raise UsageError(f"With --read-as {self.read_as}, a row is a text and has no keys. Leave out --text-key.")

    def _check_fine_tuning(self) -> None:
        self._set("column", _by_name(self.column, "column", "KEY"))
        self._set("template_arg", _by_name(self.template_arg, "template_arg", "VALUE"))
        self._set("ignore_key", tuple(sorted(set(as_tuple(self.ignore_key)))))
        self._set("add_token", tuple(dict.fromkeys(as_tuple(self.add_token))))
        if not all(each and isinstance(each, str) for each in [*self.add_token, *self.column.values()]):
            raise UsageError("A token of --add-token and a key of --column are strings, and cannot be empty.")
        try:
            date.fromisoformat(self.chat_date or "2000-01-01")
        except (TypeError, ValueError):
            raise UsageError(f"--chat-date is a day such as 2025-07-26, not {self.chat_date!r}.") from None

    @property
    def models(self) -> dict[str, str]:
        """The model of each classifier."""
        return {**({LANGUAGE: self.lang_model} if self.lang_model else {}), **self.classify}

    def classifier_of(self, key: str | None) -> str | None:
        """Return the classifier that gives a key, unless that is the row's own."""
        name, dot, _ = (key or "").partition(".")
        return name if dot and name in self.models else None

    def conditions_on(self, classifier: str | None) -> list[Condition]:
        return [each for each in map(Condition.parse, self.where) if self.classifier_of(each.key) == classifier]

    @property
    def row_conditions(self) -> list[Condition]:
        return self.conditions_on(None)

    @property
    def row_source_key(self) -> str | None:
        return None if self.classifier_of(self.source_key) else self.source_key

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


def _by_name(given: Any, setting: str, what: str) -> dict[str, Any]:
    """Return a mapping, or the flag's `NAME=VALUE` strings, as a store will record it. A template's value is JSON."""
    if not isinstance(given, Mapping):
        pairs = [str(each).partition("=") for each in ([given] if isinstance(given, str) else given or ())]
        if not all(name and equals for name, equals, _ in pairs) or len({pair[0] for pair in pairs}) < len(pairs):
            raise UsageError(f"{flag_of(setting)} takes NAME={what}, once a name.")
        given = {name: _json_or_word(value) if what == "VALUE" else value for name, _, value in pairs}
    return json.loads(json.dumps(dict(sorted(given.items())), default=str))


def _json_or_word(value: str) -> object:
    try:
        return json.loads({"True": "true", "False": "false"}.get(value, value))
    except ValueError:
        return value


@dataclass(frozen=True, kw_only=True)
class _TokenOptions(RowOptions):
    """What `build` and `stream` share."""

    tokenize: bool = run_option(True, None, "Store the text itself.")  # recorded as the dtype "utf-8"
    special_tokens: SpecialTokens = option(
        "text", None, "Whether <|endoftext|> in a text stays text or becomes its id."
    )
    engine: EngineName = run_option("auto", None, "reference encodes with the tokenizer's own library alone.")


@dataclass(frozen=True, kw_only=True)
class _StoreOptions(_TokenOptions):
    """What a build has both as options and in its `Settings`."""

    store_column: Sequence[str] = option((), "KEY", "Keep this number, boolean or string with each sample.")
    files_from: Any = run_option(None, "LIST", "Read more inputs, one a line.", kind=str, is_path=True)
    exclude: Sequence[str] = run_option((), "GLOB", "Leave out matching files, folders and members.")
    force_resume: bool = run_option(False, None, "Resume although the reader's code has changed.")
    append: bool = switch("Add to a finished store the files that it does not hold yet.")
    overwrite: bool = switch("Start again. A finished store stays until the new one is whole.")
    dry_run: bool = switch("Try some of the input, estimate the whole, and write nothing.")
    quiet: bool = quiet_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("exclude", as_tuple(self.exclude))
        keys = as_tuple(self.store_column)
        if len(keys) > MAX_STORED_COLUMNS or not all(
            isinstance(key, str) and key.isprintable() and 0 < len(key.encode()) <= _MAX_KEY_BYTES for key in keys
        ):
            raise UsageError(f"--store-column takes up to {MAX_STORED_COLUMNS} keys of 1 to {_MAX_KEY_BYTES} bytes.")
        self._set("store_column", tuple(sorted(set(keys))))
        if self.append and self.overwrite:
            raise UsageError("Choose one of --append and --overwrite.")


@dataclass(frozen=True, kw_only=True)
class Settings(_StoreOptions):
    """The options of a run, as one value that goes to the workers and into the manifest."""

    corpus: str = _corpus_option()
    dtype: str = option("int32", None, "")

    @classmethod
    def of(cls, other: object, **changes: Any) -> "Settings":
        """A step's `corpus` may be a class, so its name is filled in when the reader is made."""
        return super().of(other, **{"corpus": "text", **changes})

    @property
    def row_keys(self) -> list[str]:
        """The row's own keys that are compared or stored."""
        return [*(each.key for each in self.row_conditions), *self.row_columns]

    @cached_property
    def row_columns(self) -> list[str]:
        return [key for key in self.store_column if not self.classifier_of(key)]


@dataclass(frozen=True)
class BuildOptions(_StoreOptions):
    inputs: StrPath | Iterable[object] | None = argument("INPUT...", kind=Sequence[str], is_path=True)
    output: StrPath | None = _output_option()
    tokenizer: object = _tokenizer_option()
    corpus: str | type[Any] = _corpus_option()
    _: KW_ONLY
    dtype: Literal["int32", "uint16"] = option("int32", None, "The type of the stored ids. GLM reads only int32.")
    shard: str | tuple[int, int] | None = run_option(
        None, "I/N", "Build only shard I of N, with I from 0, as a part of STORE.", kind=str, is_in_recipe=False
    )
    shards: int | None = run_option(None, "N", "Build N shards side by side here, sharing the workers.")

    def __post_init__(self) -> None:
        self._set("dtype", getattr(self.dtype, "__name__", str(self.dtype)))  # it may be NumPy's
        super().__post_init__()
        self._set_whole("shards")
        if self.shards is not None and not 1 <= self.shards <= MAX_SHARDS_SIDE_BY_SIDE:
            raise UsageError(f"--shards is from 1 to {MAX_SHARDS_SIDE_BY_SIDE}. For more, use `tokenmill submit`.")
        if self.shards and self.shard:
            raise UsageError("Choose one of --shard and --shards.")
        if self.append and (self.shard or self.shards):
            raise UsageError("A shard cannot --append. Build the new files as a store of their own, and merge the two.")
        parse_shard(self.shard)


@dataclass(frozen=True)
class StreamOptions(_TokenOptions):
    rows: StrPath | Iterable[object] = argument("INPUT")
    tokenizer: object = _tokenizer_option()
    corpus: str | type[Any] = _corpus_option()


@dataclass(frozen=True)
class MergeOptions(Options):
    stores: Any = argument("STORE...", kind=Sequence[str])
    output: StrPath = _output_option(MISSING)
    _: KW_ONLY
    tokenizer: object = _tokenizer_option("For a store that GLM wrote, the tokenizer that made its ids.")
    overwrite: bool = switch("Replace the store that is at -o.")
    quiet: bool = quiet_option()


@dataclass(frozen=True, kw_only=True)
class Removals(Options):
    """What `select` can remove. Each is a criterion or a likeness in `curation/passes.py`."""

    where: Sequence[str] = where_option()
    dedup: bool = option(False, None, "Keep the first of the samples whose ids and mask are equal.")
    near_dedup: float | None = option(
        None, "0.8", "Remove a sample whose 5-grams of words have this Jaccard similarity to an earlier one's."
    )
    against: Any = option(
        (),
        "STORE",
        "Remove what this store has: exactly or, with --near-dedup, nearly.",
        kind=Sequence[str],
        is_path=True,
    )
    drop_ids: StrPath | Iterable[StrPath] = option(
        (), "FILE", "Remove the rows with these ids, one a line, and their copies.", kind=Sequence[str], is_path=True
    )
    drop_overlap: StrPath | Iterable[object] | None = option(
        None, "INPUT", "Remove what quotes an item of this test set.", kind=Sequence[str], is_path=True
    )
    keep: object = option(None, "FILE.npy", "A boolean for each sample: whether it may stay.", kind=str, is_path=True)


@dataclass(frozen=True, kw_only=True)
class _OverlapOptions(RowOptions):
    """How `select` reads and matches the held-out texts."""

    text_key: Any = option(None, "a.b", "Where a test set's row has a text.  [default: all]", kind=Sequence[str])
    ngram: int = option(13, "N", "For --drop-overlap, how many words in a row must be shared.")
    corpus: str | type[Any] = _corpus_option()


@dataclass(frozen=True)
class SelectOptions(Removals, _OverlapOptions):
    """The options about rows, but for `where`, say how the inputs of `drop_overlap` are read."""

    stores: Any = argument("STORE...", kind=Sequence[str], is_in_recipe=False)
    output: StrPath | None = _output_option()
    _: KW_ONLY
    tokenizer: object = _tokenizer_option("To compare words, if the store has no copy of its own.")
    shard: str | tuple[int, int] | None = run_option(
        None, "I/N", "Run only shard I of N, with I from 0, as far as the others allow.", kind=str, is_in_recipe=False
    )
    only_pass: Literal["check", "judge", "pair", "copy"] | None = run_option(
        None,
        None,
        "Stop after this pass of the shard. All shards must have finished the one before.",
        is_in_recipe=False,
    )
    overwrite: bool = switch("Replace the store that is at -o.")
    dry_run: bool = switch("Count what would be removed, and write nothing.")
    quiet: bool = quiet_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("drop_ids", as_tuple(self.drop_ids))
        for path in as_tuple(self.drop_ids):
            if not (isinstance(path, str | os.PathLike) and local_path(path).exists()):
                raise UsageError(f"There is no file {path}. --drop-ids takes a file with an id on each line.")
        self._set_whole("ngram")
        if not (removals := self.given(Removals)):
            flags = ", ".join(flag_of(each.name) for each in fields(Removals))
            raise UsageError(f"Say what to remove, with some of {flags}. To copy, use merge.")
        if "drop_overlap" not in removals and (spare := self.given(_OverlapOptions).keys() - {"workers", "where"}):
            raise UsageError(f"{flag_of(min(spare))} is about the texts of --drop-overlap, and none is named.")
        if self.tokenizer is not None and not removals.keys() & {"drop_overlap", "near_dedup"}:
            raise UsageError("-t is for comparing words, as --drop-overlap and --near-dedup do. Leave it out.")
        if not 1 <= self.ngram <= MAX_NGRAM:
            raise UsageError(f"--ngram is from 1 to {MAX_NGRAM:,}.")
        if self.near_dedup is not None and (isinstance(self.near_dedup, bool) or not 0 < self.near_dedup <= 1):
            raise UsageError(f"--near-dedup is a similarity over 0 and up to 1, such as 0.8; not {self.near_dedup}.")
        if parse_shard(self.shard) and self.dry_run:
            raise UsageError("A dry run counts all the samples. Leave out --shard.")
        if self.only_pass and not self.shard:
            raise UsageError("--only-pass is for one --shard.")


@dataclass(frozen=True)
class SearchOptions(Options):
    text: str = argument("TEXT")
    stores: Any = argument("STORE...|RECEIPT", kind=Sequence[str])
    _: KW_ONLY
    tokenizer: object = _tokenizer_option("If the store has no copy of its own.")
    workers: int | None = workers_option()


def output_of(options: BuildOptions | MergeOptions | SelectOptions) -> Path:
    if options.output is None:
        raise UsageError("Name the store to write with -o.")
    return local_path(options.output)


def parse_shard(shard: str | Iterable[int] | None) -> tuple[int, int] | None:
    if shard is None:
        return None
    text = shard if isinstance(shard, str) else "/".join(map(str, shard))
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not (match and int(match[1]) < int(match[2]) <= MAX_SHARDS):
        raise UsageError(f"--shard is I/N, with I from 0 to N - 1 and N at most {MAX_SHARDS:,}; not {text!r}.")
    return int(match[1]), int(match[2])
