"""The public functions. Each imports the pipeline only if it needs it, so that an export starts sooner."""

import operator
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from tokenmill.building.merging import merge_stores, require_joinable
from tokenmill.core.console import say
from tokenmill.core.errors import UsageError
from tokenmill.core.samples import SampleDict
from tokenmill.core.settings import ROW_SETTINGS, EngineName, JsonObject, Settings, SpecialTokens, StrPath, flag_of
from tokenmill.core.urls import local_path
from tokenmill.exporting.boundary_tokens import Vocabulary, choose_boundary_tokens
from tokenmill.exporting.exporter import run_export
from tokenmill.writers.export.formats import find_format
from tokenmill.writers.plan.catalog import common_tokenizer
from tokenmill.writers.plan.settings import ExportSettings, Overflow, Pack, check_weights, token_count
from tokenmill.writers.store.folder import is_glm_store, is_store
from tokenmill.writers.store.integrity import require_sound
from tokenmill.writers.store.store import Store, StoreLike, open_all, paths_of

if TYPE_CHECKING:
    from tokenmill.corpora.base import DataReader

MAX_SHARDS_SIDE_BY_SIDE = 256  # each takes three processes and a few file descriptors


def build(
    inputs: StrPath | Iterable[object] | None,
    output: StrPath | None = None,
    tokenizer: object = None,
    corpus: "str | type[DataReader]" = "text",
    *,
    files_from: StrPath | None = None,
    exclude: Sequence[str] = (),
    tokenize: bool = True,
    dtype: Literal["int32", "uint16"] = "int32",
    special_tokens: SpecialTokens = "text",
    engine: EngineName = "auto",
    workers: int | None = None,
    shard: str | tuple[int, int] | None = None,
    shards: int | None = None,
    append: bool = False,
    overwrite: bool = False,
    force_resume: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
    **options: object,
) -> Store | Any:
    """Tokenize a corpus into the store `output`, and open it. After any failure, the same call resumes.

    `inputs` are files, folders, globs, URLs or "-" for stdin. With none, the corpus's `PATH` is read. They may also be
    the rows themselves, as a DataFrame, a `datasets.Dataset` or any iterable of dicts. Such a build cannot resume.
    `tokenizer` is anything that `load_tokenizer` takes, or an object with `EncodeAsIds`.
    `options` are text_key, source_key, source_name, id_key, where, sample, min_tokens, max_tokens, seed, lang,
    lang_model, lang_chars, chat_template, chat_date, train_on, encoding, read_as, records_key, max_row_mb,
    max_bad_rows and skip_bad_files.
    With `shard`, as "3/8" or (3, 8), the result is that shard's part alone; `load` opens the whole.
    With `shards`, that many shards run side by side here and share the `workers`; the result is the whole.
    With `dry_run`, it writes nothing, and the result is a dict of estimates for the whole input.
    Every keyword means what the flag of its name does in `tokenmill build --help`.
    """
    from tokenmill.building.builder import build_store
    from tokenmill.building.preparing import prepare
    from tokenmill.workers.inputs.shard_ranges import parse_shard

    folder = None if output is None else local_path(output)
    if folder is None and not dry_run:
        raise UsageError("Name the store to write with -o.")
    if shards is not None and (shard or not 1 <= operator.index(shards) <= MAX_SHARDS_SIDE_BY_SIDE):
        raise UsageError(
            "Choose one of --shard and --shards."
            if shard
            else f"--shards is from 1 to {MAX_SHARDS_SIDE_BY_SIDE}. For more, use `tokenmill submit` or --shard."
        )
    if append and (shard or shards):
        raise UsageError("A shard cannot --append. Build the new files as a store of their own, and merge the two.")
    index_and_count = None if shard is None else parse_shard(shard)
    settings = Settings(
        files_from=os.fspath(files_from) if files_from else None,
        exclude=exclude,
        tokenize=tokenize,
        dtype=dtype,
        special_tokens=special_tokens,
        engine=engine,
        workers=workers,
        append=append,
        overwrite=overwrite,
        force_resume=force_resume,
        quiet=quiet,
        **_row_settings(options),
    )
    if dry_run or folder is None:
        from tokenmill.inspection.dry_run import dry_run as estimate

        if shard or append or (folder and is_store(folder)):
            say("Note: a dry run tries the whole input, whatever --shard, --append or the store at -o would leave out.")
        return estimate(inputs, folder, tokenizer, corpus, settings)
    if shards:
        from tokenmill.building.side_by_side import build_side_by_side

        build_side_by_side(folder, *prepare(inputs, corpus, tokenizer, settings, folder), operator.index(shards))
        return Store(folder)
    return Store(build_store(folder, *prepare(inputs, corpus, tokenizer, settings, folder), index_and_count))


def stream(
    rows: StrPath | Iterable[object],
    tokenizer: object = None,
    corpus: "str | type[DataReader]" = "text",
    *,
    tokenize: bool = True,
    special_tokens: SpecialTokens = "text",
    engine: EngineName = "auto",
    workers: int | None = None,
    **options: object,
) -> Generator[SampleDict, None, None]:
    """Yield the samples that `build` would store, in order, and write nothing.

    `rows` is a path, a list of paths, an open file, a DataFrame, or any other iterable of what `process_line` takes.
    That may be endless: it is read a few batches ahead of the samples taken. Closing the generator ends its processes.
    """
    from tokenmill.building.streaming import stream_samples

    settings = Settings(
        tokenize=tokenize, special_tokens=special_tokens, engine=engine, workers=workers, **_row_settings(options)
    )
    return stream_samples(rows, corpus, tokenizer, settings)


def export(
    stores: StoreLike | Iterable[StoreLike] | Mapping[Any, float],
    output: StrPath,
    format: str,
    *,
    bos: bool = False,
    eos: bool | None = None,
    bos_token: str | int | None = None,
    eos_token: str | int | None = None,
    seq_len: int | None = None,
    pack: Pack | None = None,
    overflow: Overflow = "split",
    shuffle: bool = False,
    seed: int = 0,
    split: Mapping[str, float] | None = None,
    source: Mapping[str, float] | None = None,
    tokens: int | str | None = None,
    shards: int | None = None,
    quiet: bool = False,
) -> JsonObject:
    """Write stores in a trainer's format, and return the accounts that `tokenmill export --json` prints.

    `stores` is one, a list, or a mapping from each to its weight. `bos_token` and `eos_token` may be ids.
    Every keyword means what the flag of its name does in `tokenmill export --help`.
    """
    path = local_path(output)
    if bos not in (None, False, True) or eos not in (None, False, True):
        raise UsageError("bos and eos are True or False. To name a token, use bos_token or eos_token.")
    seq_len, shards = (None if count is None else operator.index(count) for count in (seq_len, shards))
    settings = ExportSettings(
        seq_len, pack, overflow, shuffle, operator.index(seed), split or {}, source or {}, token_count(tokens), shards
    )
    weights = None
    if isinstance(stores, Mapping):
        if source:
            raise UsageError("Give weights to the stores or to their sources, not to both.")
        check_weights(stores, "The mix")
        weights = list(stores.values())
    if eos_token is not None and eos is False:
        raise UsageError("Choose one of --eos-token and --no-eos.")
    eos = eos_token is not None or eos
    chosen = find_format(format)
    chosen.check(settings, eos)
    if os.fspath(output).endswith("/") and not chosen.is_folder(shards is not None):
        raise UsageError(f"-o {output} is a folder, and {format} writes files. Name them, as in {output}train.")

    opened = open_all(stores)
    vocabulary = Vocabulary(common_tokenizer(opened), opened[0].tokenizer_path)
    boundaries = choose_boundary_tokens(
        vocabulary,
        bos=bos_token if bos_token is not None else bool(bos),
        eos=eos_token if eos_token is not None else bool(eos),
        pads=chosen.pads and pack == "best-fit",
        eos_leads=chosen.eos_leads,
    )
    return run_export(opened, weights, path, chosen, settings, boundaries, vocabulary, quiet)


def merge(
    stores: StoreLike | Iterable[StoreLike],
    output: StrPath,
    *,
    tokenizer: object = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Store:
    """Copy the stores, in order, into the folder `output`, and open it. After any failure, the same call resumes.

    A store that GLM or a `LazyWriter` wrote is adopted. It does not say which `tokenizer` made it, so name that.
    """
    folder, paths = local_path(output), paths_of(stores)
    if any(map(is_glm_store, paths)):
        from tokenmill.building.adopting import merge_adopting

        merge_adopting(paths, folder, tokenizer, overwrite, quiet)
    elif tokenizer is not None:
        raise UsageError("-t is for a store that GLM or a LazyWriter wrote, and these have their own. Leave it out.")
    else:
        merge_stores(open_all(paths), folder, overwrite, quiet)
    return Store(folder)


def select(
    stores: StoreLike | Iterable[StoreLike],
    output: StrPath | None = None,
    *,
    dedup: bool = False,
    drop_ids: StrPath | Iterable[StrPath] = (),
    drop_overlap: StrPath | Iterable[object] | None = None,
    ngram: int = 13,
    keep: object = None,
    tokenizer: object = None,
    corpus: "str | type[DataReader]" = "text",
    workers: int | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
    **options: object,
) -> Store | Any:
    """Write the stores' samples, in order and without those to be removed, as the store `output`, and open it.

    `drop_ids` are files with an id on each line. `keep` has a boolean for each sample of all the stores.
    `drop_overlap` is whatever `build` takes as its inputs, and `corpus` and `options` say how to read that.
    With `dry_run`, it writes nothing, and the result is a dict of counts.
    Every keyword means what the flag of its name does in `tokenmill select --help`.
    """
    from tokenmill.selecting.request import Request
    from tokenmill.selecting.selector import Selector

    folder = None if output is None else local_path(output)
    if folder is None and not dry_run:
        raise UsageError("Name the store to write with -o.")
    drop_overlap = None if isinstance(drop_overlap, list | tuple) and not drop_overlap else drop_overlap
    if drop_overlap is None and (options or tokenizer is not None or corpus != "text" or ngram != 13):
        given = flag_of(next(iter(_row_settings(options)), "ngram, --tokenizer or --corpus"))
        raise UsageError(f"{given} is about the texts of --drop-overlap, and none is named.")
    request = Request(
        dedup=dedup,
        drop_ids=[drop_ids] if isinstance(drop_ids, str | os.PathLike) else list(drop_ids),
        drop_overlap=drop_overlap,
        ngram=operator.index(ngram),
        keep=keep,
        tokenizer=tokenizer,
        corpus=corpus,
        reading=Settings(tokenize=False, workers=workers, quiet=True, **_row_settings(options)),
    )
    opened = open_all(stores)
    require_joinable(opened, folder)
    selector = Selector(opened, request, workers, quiet)
    if dry_run or folder is None:
        return selector.count(folder)
    selector.write(folder, overwrite)
    return Store(folder)


def verify(
    path: StrPath, *, deep: bool = False, corpus: "str | type[DataReader] | None" = None, tokenizer: object = None
) -> int:
    """Check a store's checksums, lengths, masks and ids, and raise `TokenmillError` naming what is wrong.

    `deep` also runs some pieces of the input again on the reference tokenizer, and compares. A `corpus` or a
    `tokenizer` of your own must then be given again. The result is the number of samples compared.
    """
    folder = local_path(path)
    require_sound(folder)
    if not deep:
        return 0
    from tokenmill.inspection.verification import compare_with_input

    return compare_with_input(folder, corpus, tokenizer)


def _row_settings(options: dict[str, object]) -> dict[str, Any]:
    unknown = options.keys() - ROW_SETTINGS
    if unknown:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return options
