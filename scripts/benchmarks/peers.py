"""Runs one peer on the benchmark's job, with every core: peers.py PEER INPUT TOKENIZER OUT_DIR"""

import json
import sys
from itertools import chain
from pathlib import Path
from typing import Any


def datatrove(source: Path, tokenizer: Path, out: Path) -> None:
    """What people use today. It gives each file to one task, and the tokenizer's threads fill any idle core."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader, ParquetReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    if source.is_dir():
        read, tasks = ParquetReader(str(source), read_metadata=False), len(list(source.iterdir()))
    else:
        read, tasks = JsonlReader(str(source.parent), glob_pattern=source.name, recursive=False), 1
    write = DocumentTokenizer(str(out), tokenizer_name_or_path=str(tokenizer), eos_token=None, shuffle_documents=False)
    LocalPipelineExecutor([read, write], tasks=tasks, logging_dir=str(out / "logs"), skip_completed=False).run()


def datatrove_classifiers(source: Path, tokenizer: Path, out: Path) -> None:
    """Two fastText filters and the tokenizer. `source` has a file for each process, and the models lie beside it."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.filters import FastTextClassifierFilter
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    filters = [
        FastTextClassifierFilter(str(source.with_name(model)), keep_labels=least, newline_replacement=" ")
        for model, least in [("lid.176.ftz", ("en", 0.65)), ("quality.bin", ("hq", 0.5))]
    ]
    write = DocumentTokenizer(str(out), tokenizer_name_or_path=str(tokenizer), eos_token=None, shuffle_documents=False)
    LocalPipelineExecutor(
        [JsonlReader(str(source)), *filters, write], 2, 2, str(out / "logs"), start_method="fork"
    ).run()


def datatrove_dedup(source: Path, tokenizer: Path, out: Path) -> None:
    """Its three steps of exact deduplication, from text to uncompressed text. They tokenize nothing."""
    from datatrove.data import Document
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import exact_dedup
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    def text_of(document: Document) -> bytes:
        return document.text.encode()

    config, hashes, repeats = exact_dedup.ExactDedupConfig(text_of), str(out / "hashes"), str(out / "repeats")
    read = JsonlReader(str(source.parent), glob_pattern=source.name, recursive=False)
    steps = [
        [read, exact_dedup.ExactDedupSignature(hashes, config)],
        [exact_dedup.ExactFindDedups(hashes, repeats, config)],
        [read, exact_dedup.ExactDedupFilter(repeats, config), JsonlWriter(str(out), compression=None)],
    ]
    for number, pipeline in enumerate(steps):
        LocalPipelineExecutor(pipeline, logging_dir=str(out / f"logs-{number}"), skip_completed=False).run()


def datatrove_minhash(source: Path, tokenizer: Path, out: Path) -> None:
    """Its four stages of MinHash with their defaults, on two processes. `source` is a folder with a file for each."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    signatures, pairs, removed = (str(out / name) for name in ("signatures", "pairs", "removed"))
    read, write = JsonlReader(str(source)), JsonlWriter(str(out), compression=None)
    stages = [
        ([read, minhash.MinhashDedupSignature(signatures)], 2),
        ([minhash.MinhashDedupBuckets(signatures, pairs)], minhash.MinhashConfig().num_buckets),
        ([minhash.MinhashDedupCluster(pairs, removed)], 1),
        ([read, minhash.MinhashDedupFilter(removed), write], 2),
    ]
    for number, (pipeline, tasks) in enumerate(stages):
        logs = str(out / f"logs-{number}")
        LocalPipelineExecutor(pipeline, tasks, min(tasks, 2), logs, start_method="fork").run()


def gigatoken(source: Path, tokenizer: Path, out: Path) -> None:
    """The bare engine: the whole file in memory, no corpus's rules, no accounting and no fsync."""
    import awkward
    import gigatoken

    ids = gigatoken.Tokenizer(str(tokenizer)).encode_files(gigatoken.JsonlFileSource([str(source)], field="text"))
    awkward.to_numpy(awkward.flatten(ids)).tofile(out / "text")
    awkward.to_numpy(awkward.num(ids)).tofile(out / "lengths")


def sentencepiece(source: Path, tokenizer: Path, out: Path) -> None:
    """The library's own batch call, on two threads."""
    import numpy as np
    from sentencepiece import SentencePieceProcessor

    processor = SentencePieceProcessor(str(tokenizer))
    with source.open("rb") as rows, (out / "text").open("wb") as text, (out / "lengths").open("wb") as lengths:
        while lines := rows.readlines(8 << 20):
            ids = processor.encode([json.loads(line)["text"] for line in lines], num_threads=2)
            np.fromiter(chain.from_iterable(ids), np.int32).tofile(text)
            np.fromiter(map(len, ids), np.int64).tofile(lengths)


def datasets(source: Path, tokenizer: Path, out: Path) -> None:
    """How fine-tuning data is usually prepared. `tokenizer` is a file in the model's folder.

    A conversation gets no mask. A completion gets one by tokenizing its prompt too, as in trl.
    """
    import numpy as np
    from datasets import load_dataset
    from transformers import PreTrainedTokenizerFast  # AutoTokenizer would not keep to the model's file

    live = PreTrainedTokenizerFast.from_pretrained(tokenizer.parent)
    rows = load_dataset("json", data_files=str(source), split="train", cache_dir=str(out / "cache"))

    def prepare(row: dict[str, Any]) -> dict[str, list[int]]:
        if "messages" in row:
            return {"input_ids": live.apply_chat_template(row["messages"], return_dict=False)}
        prompt, whole = (live(row["prompt"] + end).input_ids for end in ("", row["completion"] + live.eos_token))
        return {"input_ids": whole, "completion_mask": [0] * len(prompt) + [1] * (len(whole) - len(prompt))}

    rows = rows.map(prepare, num_proc=2, remove_columns=rows.column_names)
    ids = rows.data.column("input_ids").combine_chunks()
    ids.flatten().to_numpy().astype(np.int32).tofile(out / "text")
    ids.value_lengths().to_numpy().astype(np.int64).tofile(out / "lengths")


if __name__ == "__main__":
    peer, *paths = sys.argv[1:]
    source, tokenizer, out = (Path(path).absolute() for path in paths)
    out.mkdir(parents=True)
    peers = datasets, datatrove, datatrove_classifiers, datatrove_dedup, datatrove_minhash, gigatoken, sentencepiece
    {run.__name__: run for run in peers}[peer](source, tokenizer, out)
