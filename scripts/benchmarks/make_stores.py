"""Writes stores of more samples than there is text for."""

import shutil
from pathlib import Path

import numpy as np

from tokenmill import load_tokenizer
from tokenmill.building.identifying import record_of
from tokenmill.core.cells import Cells
from tokenmill.core.columns import Column
from tokenmill.core.counts import FileCounts, RowCounts, SampleCounts, Statistics
from tokenmill.core.samples import ORIGIN, Samples
from tokenmill.core.settings import Settings
from tokenmill.writers.store.identity import BuildIdentity, InputRecord
from tokenmill.writers.store.manifest import Layout, Manifest
from tokenmill.writers.store.writer import StoreWriter

BATCH_SAMPLES, SAMPLE_TOKENS = 10**5, 8
_SIXTEEN_WORDS = " the mill wheel turns all day and stones grind wheat into fine flour for our bread"  # a token each
_LANGUAGES = [f"language-{number}" for number in range(176)]
_ODD = 0x9E3779B1  # so that neighbours differ in all their words


def write_store(path: Path, count: int, with_columns: bool = False) -> None:
    """Write tiny samples, of which the last tenth are copies of earlier ones from all over the store."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    writer, draw, totals = StoreWriter(path, Layout()), np.random.default_rng(0), Statistics()
    tokenizer = load_tokenizer("gpt2")
    writer.add_tokenizer(tokenizer.reference.files, tokenizer.roles)
    words = np.array(tokenizer.encode(_SIXTEEN_WORDS), np.int32)
    lengths = np.full(BATCH_SAMPLES, SAMPLE_TOKENS)
    for start in range(0, count, BATCH_SAMPLES):
        origins, numbers = np.zeros(BATCH_SAMPLES, ORIGIN), np.arange(start, start + BATCH_SAMPLES)
        origins["row"] = numbers + 1
        numbers = np.where(numbers < count * 9 // 10, numbers, draw.integers(count * 9 // 10, size=BATCH_SAMPLES))
        ids = words[numbers[:, None] * _ODD >> 4 * np.arange(SAMPLE_TOKENS) & 15].ravel()
        fields = {"prompt": Column(ids[:0], np.zeros_like(lengths)), "text": Column(ids, lengths)}
        samples = Samples(fields, lengths.astype(np.int32), origins, ["text"], int(words.max()))
        if with_columns:
            languages = Cells.of_names(draw.integers(len(_LANGUAGES), size=BATCH_SAMPLES) + 1, _LANGUAGES)
            samples.columns = {"lang": languages, "score": Cells.of_numbers(draw.random(BATCH_SAMPLES))}
        writer.append(samples)
    totals.count_rows("text", RowCounts(count, count))
    totals.count_samples("text", SampleCounts(count, count * SAMPLE_TOKENS, count * SAMPLE_TOKENS))
    identity = BuildIdentity(
        tokenizer=record_of(tokenizer),
        settings=Settings(),
        reader_code=None,
        lang_model_hash=None,
        forced_resumes=[],
        skipped={},
        inputs=[InputRecord("rows", "rows", None, None)],
    )
    writer.finish(Manifest(writer.flush(), identity, totals, [FileCounts(count, 1, count, RowCounts(count, count))]))
    writer.close()
