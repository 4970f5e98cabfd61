"""The public functions. Each imports the pipeline only if it needs it, so that an export starts sooner."""

import operator
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from tokenmill.building.merging import merge_stores, require_joinable
from tokenmill.core.console import say
from tokenmill.core.errors import UsageError
from tokenmill.core.samples import SampleDict
from tokenmill.core.settings import EngineName, JsonObject, Settings, SpecialTokens, StrPath, row_settings
from tokenmill.core.shards import check_side_by_side, parse_shard
from tokenmill.core.urls import local_path
from tokenmill.exporting.exporter import Exporter
from tokenmill.exporting.request import Request, Stores
from tokenmill.writers.export.formats import find_format
from tokenmill.writers.plan.settings import Overflow, Pack
from tokenmill.writers.store.folder import is_glm_store, is_store
from tokenmill.writers.store.integrity import require_sound
from tokenmill.writers.store.store import Store, StoreLike, open_all, paths_of

if TYPE_CHECKING:
    from tokenmill.corpora.base import DataReader
    from tokenmill.writers.mix import Mix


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
    lang_model, lang_chars, chat_template, chat_date, train_on, column, system, template_arg, reasoning, add_token,
    encoding, read_as, records_key, max_row_mb, max_bad_rows and skip_bad_files.
    With `shard`, as "3/8" or (3, 8), the result is that shard's part alone; `load` opens the whole.
    With `shards`, that many shards run side by side here and share the `workers`; the result is the whole.
    With `dry_run`, it writes nothing, and the result is a dict of estimates for the whole input.
    Every keyword means what the flag of its name does in `tokenmill build --help`.
    """
    from tokenmill.building.builder import build_store
    from tokenmill.building.preparing import prepare

    folder = None if output is None else local_path(output)
    if folder is None and not dry_run:
        raise UsageError("Name the store to write with -o.")
    if shards is not None and shard:
        raise UsageError("Choose one of --shard and --shards.")
    check_side_by_side(shards)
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
        **row_settings(options),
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
        tokenize=tokenize, special_tokens=special_tokens, engine=engine, workers=workers, **row_settings(options)
    )
    return stream_samples(rows, corpus, tokenizer, settings)


def export(
    stores: Stores,
    output: StrPath | None,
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
    max_repeats: int | None = None,
    after: StrPath | None = None,
    shards: int | None = None,
    shard: str | tuple[int, int] | None = None,
    workers: int | None = None,
    dry_run: bool = False,
    quiet: bool = False,
) -> JsonObject:
    """Write stores in a trainer's format, with a receipt, and return the accounts that `export --json` prints.

    `stores` is one, a list, or a mapping from each to its weight. `bos_token` and `eos_token` may be ids.
    `after` is the receipt of the phase before. With `dry_run`, it writes nothing, and `output` may be None.
    Every keyword means what the flag of its name does in `tokenmill export --help`.
    """
    exporter = Exporter(
        stores,
        output,
        find_format(format),
        bos=bos,
        eos=eos,
        bos_token=bos_token,
        eos_token=eos_token,
        seq_len=seq_len,
        pack=pack,
        overflow=overflow,
        shuffle=shuffle,
        seed=seed,
        split=split,
        source=source,
        tokens=tokens,
        max_repeats=max_repeats,
        after=after,
        shards=shards,
        shard=shard,
        workers=workers,
        quiet=quiet,
    )
    return exporter.dry_run() if dry_run else exporter.run()


def mix(
    stores: Stores,
    *,
    format: str | None = None,
    separate_documents: bool = True,
    plan_folder: StrPath | None = None,
    receipt: StrPath | None = None,
    quiet: bool = False,
    **options: Any,
) -> "Mix | Any":
    """Open the rows that `export` would write as a dataset, which reads them straight from the stores.

    `options` are export's bos, eos, bos_token, eos_token, seq_len, pack, overflow, shuffle, seed, split, source,
    tokens, max_repeats and after. With `split`, the result is a dict with a mix for each split.
    Best-fit rows are padded. With a `format`, the rows are exactly that format's: "parquet" has no padding.
    With `separate_documents`, positions restart at each document, and its first token has no label.
    The plan is kept in `plan_folder`, or else in the user's cache.
    `receipt` is a file to write. If it is there, the mix must be the one that it records.
    """
    from tokenmill.exporting.mixing import open_mix

    request = Request(stores, None if format is None else find_format(format), **options)
    folder, receipt_path = (None if path is None else local_path(path) for path in (plan_folder, receipt))
    splits = open_mix(request, separate_documents, folder, receipt_path, quiet)
    return splits.get(None, splits)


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
    from tokenmill.selecting.request import request_for
    from tokenmill.selecting.selector import Selector

    folder = None if output is None else local_path(output)
    if folder is None and not dry_run:
        raise UsageError("Name the store to write with -o.")
    request = request_for(dedup, drop_ids, drop_overlap, ngram, keep, tokenizer, corpus, workers, **options)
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
