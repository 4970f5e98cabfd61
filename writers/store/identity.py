"""A build's identity, which is all that decides a store's bytes, and how two identities differ."""

from collections import Counter
from collections.abc import Collection, Iterator
from enum import Flag, auto
from typing import NamedTuple

from msgspec import UNSET, Struct, UnsetType, convert, to_builtins
from msgspec.structs import replace

from tokenmill.core.options import JsonObject, flag_of
from tokenmill.core.phrases import printable
from tokenmill.core.settings import Settings
from tokenmill.core.urls import without_secrets

CUT_VERSION = 2  # 1 sized a table's slice by the buffers that it shares with others, and 2 by its own rows

# The corpus of a store that joins different builds. Nothing can be appended to it, and no build repeated from it.
SEVERAL_CORPORA = "several corpora"
ADOPTED = "adopted from GLM"  # of which the same holds

_MAX_NAMED_FILES = 5
_RECORDED = list(Settings().record())


class CutRule(Struct, frozen=True):
    """How the input is cut into numbered pieces. A saved piece number has a meaning only together with its rule."""

    version: int = 1
    piece_bytes: int = 1 << 20
    columns: tuple[str, ...] = ()  # those whose size cuts a table for a user's reader; none stands for all


class Cut(NamedTuple):
    """The place before one piece of one input. Within a file, `hash` shows that both sides saw the same file."""

    file: int = 0
    piece: int = 0
    hash: str | None = None


class ShardRange(Struct, kw_only=True):
    """The range of the input that one shard reads."""

    shard: int = 0
    shards: int = 1
    start: Cut = Cut()
    stop: Cut = Cut()
    input_bytes: int = 0
    digest: str  # of the names and sizes of all the inputs
    cut_rule: CutRule = CutRule()


class TokenizerRecord(Struct):
    """What a store records of its tokenizer. `file` names the store's copy, and `roles` the special tokens."""

    name: str
    vocab_size: int
    fingerprint: str | None
    file: str | None = None
    roles: dict[str, str] = {}
    eos_ends_turns: bool | UnsetType = UNSET  # in its chat template
    role_ids: dict[str, int] | UnsetType = UNSET  # for a user's own object, of which the store has no copy


class InputRecord(Struct, gc=False, omit_defaults=True):
    """What a store records of an input file. `hash` is of its two ends, and a stream has neither that nor a size."""

    path: str
    name: str
    size: int | None
    hash: str | None
    stamp: str = ""  # it differs between copies, so a manifest has it under `run`
    store: str = ""  # that was read in the file's place. The size and the hash are then of its samples there

    @property
    def place(self) -> str:
        """The path that was read."""
        return self.store or self.path

    def __post_init__(self) -> None:
        if "://" in self.path:  # the first release recorded a URL whole
            self.path = without_secrets(self.path)


class ForcedResume(Struct):
    """The place from which a changed reader ran, after `--force-resume`."""

    sample: int
    input: int
    row: int
    reader_code_before: str | None


class BuildIdentity(Struct, omit_defaults=True, kw_only=True, rename={"shard_range": "share"}):
    """The tokenizer, settings, reader and inputs of a build."""

    tokenizer: TokenizerRecord | None
    settings: Settings
    reader_code: str | None  # a hash of a user's reader
    lang_model_hash: str | None  # of all the classifiers' models
    forced_resumes: list[ForcedResume]
    skipped: dict[str, str]  # the files that were passed over, with the reason
    exclude: list[str] = []
    selections: list[JsonObject] = []  # for each that the samples have been through: its stores, options and counts
    shard_range: ShardRange | None = None
    accepts_other_code: bool = False  # in the store's other parts
    inputs: list[InputRecord] = []

    @classmethod
    def from_json(cls, saved: JsonObject) -> "BuildIdentity":
        # The settings' types are not checked, since they are recorded as a caller gave them: 1e6 for a count, say.
        recorded = {name: value for name, value in saved["settings"].items() if name in _RECORDED}
        return replace(convert({**saved, "settings": {}}, cls), settings=Settings(**recorded))

    def to_json(self) -> JsonObject:
        return {**to_builtins(replace(self, settings=None)), "settings": self.settings.record()}

    def head_json(self) -> JsonObject:
        """Return all but the inputs."""
        return replace(self, inputs=[]).to_json()


class Aspect(Flag):
    """What two builds may differ in. A resume, an append, a merge and the parts of a store each mind some of these."""

    TOKENIZER = auto()
    MODELS = auto()
    SETTINGS = auto()
    ROW_LIMIT = auto()
    CODE = auto()
    SHARD_RANGE = auto()
    INPUTS = auto()
    ALL = TOKENIZER | MODELS | SETTINGS | ROW_LIMIT | CODE | SHARD_RANGE | INPUTS


def differences(before: BuildIdentity, now: BuildIdentity, aspects: Aspect) -> list[str]:
    """Describe each way in which two builds differ in the given aspects."""
    found = []
    old, new = (each.tokenizer or TokenizerRecord("none", 0, "none") for each in (before, now))
    if Aspect.TOKENIZER in aspects and old.fingerprint != new.fingerprint:
        found.append(f"the tokenizer was {printable(old.name)}, and {printable(new.name)} gives other ids")
    if Aspect.MODELS in aspects and before.lang_model_hash != now.lang_model_hash:
        found.append("a model of --lang-model or --classify has changed")
    for name in _RECORDED:
        was, value = getattr(before.settings, name), getattr(now.settings, name)
        is_minded = (Aspect.ROW_LIMIT if name == "max_row_mb" else Aspect.SETTINGS) in aspects
        if is_minded and was != value and name not in ("lang_model", "classify"):  # a model may move; its hash counts
            change = f"{flag_of(name)} was {was!r}, and is now {value!r}"
            found.append("the chat template has changed" if name == "chat_template" else change)
    if Aspect.CODE in aspects and before.reader_code != now.reader_code:
        found.append("the reader's code has changed (--force-resume accepts that in a store that is still being built)")
    if Aspect.SHARD_RANGE in aspects:
        found += _range_differences(before.shard_range, now.shard_range)
    if Aspect.INPUTS in aspects:
        found += _input_differences(before.inputs, now.inputs)
    return found


def _range_differences(before: ShardRange | None, now: ShardRange | None) -> Iterator[str]:
    """Describe how two shard ranges fail to fit. One shard's must be equal, and neighbours' must meet."""
    if before is None or now is None:
        if before is not now:
            yield "only one of the two builds is a shard"
        return
    is_next = now.shard == before.shard + 1
    fits = before.stop == now.start if is_next else (before.start, before.stop) == (now.start, now.stop)
    if is_next and before.cut_rule != now.cut_rule and now.start.piece:
        yield "the input was cut into pieces by another rule, as by another release or for other COLUMNS"
    elif before.digest != now.digest or not fits:
        yield "the inputs have changed, so the shards would now cover other rows"


def name_inputs(names: Collection[str], change: str) -> Iterator[str]:
    yield from (f"the input {printable(name)} {change}" for name in sorted(names)[:_MAX_NAMED_FILES])
    if len(names) > _MAX_NAMED_FILES:
        yield f"the same holds for {len(names) - _MAX_NAMED_FILES:,} more inputs"


def _input_differences(before: list[InputRecord], now: list[InputRecord]) -> Iterator[str]:
    if any(file.hash is None for file in [*before, *now]):
        yield "stdin, a pipe, rows from Python and a URL of unknown size cannot resume, since they cannot be compared"
        return
    old, new = ([(file.name, file.size, file.hash) for file in files] for files in (before, now))
    shown = {(file.name, file.size, file.hash): file.store or file.name for file in [*before, *now]}
    gone, come = ({shown[key] for key in Counter(one) - Counter(other)} for one, other in [(old, new), (new, old)])
    for change, names in [("has changed", gone & come), ("is missing", gone - come), ("is new", come - gone)]:
        yield from name_inputs(names, change)
    if old != new and not (gone or come):
        yield "the inputs are in another order"
