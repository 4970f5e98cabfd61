"""The jobs that turn a corpus into a trainer's files, by building a temporary store and exporting it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.building.sharding import build_step
from tokenmill.core.columns import Column, repeated, suffixed
from tokenmill.core.console import say
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.export_settings import ExportOptions
from tokenmill.core.options import JsonObject, StrPath
from tokenmill.core.samples import Samples
from tokenmill.core.settings import BuildOptions
from tokenmill.corpora.base import DataReader
from tokenmill.corpora.named import BertData
from tokenmill.jobs.corpus_texts import read_texts
from tokenmill.jobs.train_tokenizer import END_OF_TEXT, train_byte_level
from tokenmill.training.exporter import Export
from tokenmill.training.plan.catalog import common_tokenizer
from tokenmill.training.request import Vocabulary
from tokenmill.workers.inputs.chunks import chunks_of, decompressed, peek
from tokenmill.workers.inputs.formats.lines import ARTICLE_START
from tokenmill.writers.disk.files import replacing
from tokenmill.writers.disk.publishing import Publisher
from tokenmill.writers.formats import OutputFile, Rows, Target
from tokenmill.writers.store.store import Store, open_all

_ARTICLES = "wikicorpus_en_one_article_per_line.txt"
_TOKENIZER = "gpt2-bpe-tokenizer.json"
_TRAINED_TOKENS = 30_522


@contextmanager
def _temporary_store(
    output: Path, source: Path, tokenizer: StrPath, corpus: str | type[DataReader], **settings: Any
) -> Iterator[Store]:
    """Build a store that lasts for the `with` block. It lies beside the output, where there is space."""
    scratch = Publisher(output.parent, f"{output.name}.store")
    with scratch.claimed(f"Another job is writing {output}."), scratch.staging() as stage:
        yield build_step(BuildOptions(source, stage / "temporary.lazy", tokenizer, corpus, **settings)).report()


def text_to_mindrecord(
    input_file_path: Path,
    output_file: Path,
    model_file: Path,
    dataset_type: str,
    file_partition: int,
    seq_length: int,
    **settings: object,
) -> None:
    """Write AdvertiseGen as MindRecord blocks, in place of MindFormers' Skywork script."""
    if not model_file.is_file():
        raise UsageError(f"There is no file {model_file}. Give --model_file a SentencePiece model.")
    from tokenmill.writers.formats import mindrecord  # before the work, since the extra may be missing

    with _temporary_store(output_file, input_file_path, model_file, "advertisegen", **settings) as store:
        stores = open_all(store)
        vocabulary = Vocabulary(common_tokenizer(stores), store.tokenizer_path)
        pad = vocabulary.id_of_role("pad", "unk") or 0

        def padded(rows: Rows) -> Rows:
            return rows._replace(ids=suffixed(rows.ids, repeated(pad, np.ones_like(rows.ids.lengths))))

        def write(target: Target, outputs: Sequence[OutputFile]) -> None:
            blocks = [output._replace(batches=map(padded, output.batches)) for output in outputs]
            mindrecord.write(target, blocks, description=dataset_type)

        format = replace(mindrecord.FORMAT, write=write, keeps_masks=False)
        blocks: JsonObject = {"bos": True, "eos": False, "seq_len": seq_length, "pack": "concat"}
        options = ExportOptions(store, output_file, format.name, shards=file_partition, overwrite=True, **blocks)
        Export(options, format, with_receipt=False).report()
    say(f"Each record also ends in the pad id {pad}, and so has {seq_length + 1:,} tokens.")


class articles(BertData):
    """Each line of plain text, unchanged."""

    reserve_punct = True


def wiki_to_pickle(
    source: Path | None, output_file_path: Path, use_bpe: bool, min_length: int, seed: int, **settings: Any
) -> None:
    """Write Wikipedia as a pickled list of shuffled articles, in place of Graphcore's GPT-2 script."""
    folder, lines = output_file_path, output_file_path / _ARTICLES
    if lines.exists():
        say(f"{lines} exists, and is read in place of --input-file-path. Remove it to extract the articles again.")
    elif source is None:
        raise UsageError("Name the articles with --input-file-path.")
    else:
        _write_articles(source, lines, settings)
    tokenizer = _train(lines, folder / _TOKENIZER) if use_bpe else "gpt2"
    with _temporary_store(lines, lines, tokenizer, articles, min_tokens=max(min_length - 1, 0), **settings) as store:
        output = lines.with_suffix(".pkl")
        options = ExportOptions(store, output, "pickle", eos_token=END_OF_TEXT, shuffle=True, seed=seed, overwrite=True)
        Export(options, with_receipt=False).report()
        lengths = store.lengths + 1
    print(f"Length in tokens: mean {lengths.mean():.1f}, median {np.median(lengths):.1f}, longest {lengths.max()}")


def _write_articles(source: Path, lines: Path, settings: dict[str, Any]) -> None:
    corpus: str | type[BertData] = articles if source.is_file() and not _is_extracted(source) else "wikiextractor"
    lines.parent.mkdir(parents=True, exist_ok=True)
    with replacing(lines) as file:

        def write(texts: Column, _: Samples) -> None:
            file.write(suffixed(texts, repeated(ord("\n"), np.full_like(texts.lengths, 2))).data.data)

        own_files = [f"{lines.stem}.*", _TOKENIZER]  # the output may lie in the input
        run = read_texts([source], corpus, write, exclude=own_files, **settings)
        run.inputs.exclude.clear()  # the user has not given these, and so is not warned of them
        run.report()
        if not file.tell():
            raise TokenmillError(f"{source} has no article with any text. Check --input-file-path.")


def _is_extracted(path: Path) -> bool:
    with path.open("rb") as file:
        head, _ = peek(decompressed(chunks_of(file)), 100)
    return head.lstrip().startswith((ARTICLE_START, b'{"'))


def _train(lines: Path, path: Path) -> Path:
    say(f"Training {path} ...")
    with lines.open(encoding="utf-8", errors="replace") as file, replacing(path) as saved:
        texts = (line.removesuffix("\n") for line in file if not line.isspace())
        saved.write(train_byte_level(texts, _TRAINED_TOKENS + 1, [END_OF_TEXT], add_prefix_space=True).contents)
    return path
