"""AdvertiseGen as MindRecord blocks, in place of MindFormers' Skywork script."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tokenmill.core.columns import repeated, suffixed
from tokenmill.core.console import say
from tokenmill.core.errors import UsageError
from tokenmill.core.export_settings import ExportOptions
from tokenmill.core.options import JsonObject
from tokenmill.jobs.corpus_texts import temporary_store
from tokenmill.training.exporter import Export
from tokenmill.training.plan.catalog import common_tokenizer
from tokenmill.training.request import Vocabulary
from tokenmill.writers.formats.format import OutputFile, Rows, Target
from tokenmill.writers.store.store import open_all


def text_to_mindrecord(
    input_file_path: Path,
    output_file: Path,
    model_file: Path,
    dataset_type: str,
    file_partition: int,
    seq_length: int,
    **settings: object,
) -> None:
    if not model_file.is_file():
        raise UsageError(f"There is no file {model_file}. Give --model_file a SentencePiece model.")
    from tokenmill.writers.formats import mindrecord  # before the work, since the extra may be missing

    with temporary_store(output_file, input_file_path, model_file, "advertisegen", **settings) as store:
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
