"""The public functions. Each keyword means what the flag of its name does in `tokenmill COMMAND --help`.

Each function imports only what it needs, so that a command starts sooner.
"""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from tokenmill.core.console import reporting
from tokenmill.core.export_settings import ExportOptions, MixOptions
from tokenmill.core.options import JsonObject, StrPath, taking
from tokenmill.core.settings import BuildOptions, MergeOptions, SearchOptions, SelectOptions, Settings, StreamOptions
from tokenmill.core.urls import local_path

if TYPE_CHECKING:
    from tokenmill.core.samples import SampleDict
    from tokenmill.corpora.base import DataReader
    from tokenmill.training.dataset import Mix
    from tokenmill.writers.store.store import Store


@taking(BuildOptions)
def build(options: BuildOptions) -> "Store | Any":
    """Tokenize a corpus into the store `output`, and open it. After any failure, the same call resumes.

    `inputs` are files, folders, globs, URLs or "-" for stdin. With none, the corpus's `PATH` is read. They may also be
    the rows themselves, as a DataFrame, a `datasets.Dataset` or any iterable of dicts. Such a build cannot resume.
    `tokenizer` is anything that `load_tokenizer` takes, or an object with `EncodeAsIds`.
    With `shard`, as "3/8" or (3, 8), the result is that shard's part alone; `load` opens the whole.
    With `dry_run`, it writes nothing, and the result is a dict of estimates for the whole input.
    """
    with reporting(options.quiet):
        if options.dry_run:
            from tokenmill.inspection.dry_run import dry_run

            return dry_run(options)
        from tokenmill.building.sharding import build_step

        return build_step(options).report()


@taking(StreamOptions)
def stream(options: StreamOptions) -> "Generator[SampleDict, None, None]":
    """Yield the samples that `build` would store, in order, and write nothing.

    `rows` is a path, a list of paths, an open file, a DataFrame, or any other iterable of what `process_line` takes.
    That may be endless: it is read a few batches ahead of the samples taken. Closing the generator ends its processes.
    """
    from tokenmill.building.preparing import stream_samples

    return stream_samples(options.rows, options.corpus, options.tokenizer, Settings.of(options))


@taking(ExportOptions)
def export(options: ExportOptions) -> JsonObject:
    """Write stores in a trainer's format, with a receipt, and return the accounts that `export --json` prints.

    `stores` is one, a list, or a mapping from each to its weight. `bos_token` and `eos_token` may be ids.
    With `dry_run`, it writes nothing, and `output` may be None.
    """
    from tokenmill.training.exporter import Export

    with reporting(options.quiet):
        return Export(options).report()


@taking(MixOptions)
def mix(options: MixOptions) -> "Mix | Any":
    """Open the rows that `export` would write as a dataset, which reads them straight from the stores.

    With `split`, the result is a dict with a mix for each split.
    Best-fit rows are padded. With a `format`, the rows are exactly that format's: "parquet" has no padding.
    With `separate_documents`, positions restart at each document, and its first token has no label.
    The plan is kept in `plan_folder`, or else in the user's cache.
    `receipt` is a file to write. If it is there, the mix must be the one that it records.
    """
    from tokenmill.training.mixing import open_mix

    with reporting(options.quiet):
        splits = open_mix(options)
    return splits.get(None, splits)


@taking(MergeOptions)
def merge(options: MergeOptions) -> "Store":
    """Copy the stores, in order, into the folder `output`, and open it. After any failure, the same call resumes.

    A store that GLM or a `LazyWriter` wrote is adopted. It does not say which `tokenizer` made it, so name that.
    """
    from tokenmill.building.merging import Merge

    with reporting(options.quiet):
        return Merge(options).report()


@taking(SelectOptions)
def select(options: SelectOptions) -> "Store | Any":
    """Write the stores' samples, in order and without those to be removed, as the store `output`, and open it.

    `drop_ids` are files with an id on each line. `keep` has a boolean for each sample of all the stores.
    `against` are stores whose samples count as earlier ones, and are not copied.
    `drop_overlap` is whatever `build` takes as its inputs, and `corpus` and the options about rows say how to read it.
    With `dry_run`, it writes nothing, and the result is a dict of counts.
    With `shard`, as "3/8" or (3, 8), the result is None until every shard has run every pass.
    """
    from tokenmill.curation.selector import Selection

    with reporting(options.quiet):
        return Selection(options).count() if options.dry_run else Selection(options).report()


@taking(SearchOptions)
def search(options: SearchOptions) -> Generator[JsonObject, None, None]:
    """Yield each sample that has the words of `text` in a row, as the dict that `search --json` prints.

    `stores` is one, a list, or the path of a receipt. Closing the generator ends its processes.
    """
    from tokenmill.inspection import searching

    return searching.search(options)


def verify(
    path: StrPath, *, deep: bool = False, corpus: "str | type[DataReader] | None" = None, tokenizer: object = None
) -> int:
    """Check a store's checksums, lengths, masks and ids, and raise `TokenmillError` naming what is wrong.

    `deep` also runs some pieces of the input again on the reference tokenizer, and compares. A `corpus` or a
    `tokenizer` of your own must then be given again. The result is the number of samples compared.
    """
    from tokenmill.writers.store.integrity import require_sound

    folder = local_path(path)
    require_sound(folder)
    if not deep:
        return 0
    from tokenmill.inspection.verification import compare_with_input

    return compare_with_input(folder, corpus, tokenizer)
