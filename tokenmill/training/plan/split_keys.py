"""The hash by which each sample falls into a split. It depends on that sample alone, so every store agrees on it."""

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tokenmill.core.columns import UTF8, Column, gathered
from tokenmill.core.errors import UsageError
from tokenmill.core.samples import PROMPT_HASHES, ROW_IDS
from tokenmill.training.plan.boundaries import in_steps, prompt_of
from tokenmill.writers.store.field import Field
from tokenmill.writers.store.numbered import NumberedSamples
from tokenmill.writers.store.parts import Part

_MAX_START_TOKENS = 1  # an untrained start token is no prompt


def split_keys(part: Part, by: str | None) -> NDArray[np.uint64]:
    keys = np.concatenate([origins["hash"].copy() for origins in part.read_origins()])
    if by == "id" or (by == "prompt" and part.head.statistics.trained_tokens < part.head.statistics.tokens):
        stored = NumberedSamples([part])
        for samples, fields in in_steps(part):
            column = stored.column(ROW_IDS if by == "id" else PROMPT_HASHES, samples, UTF8)
            has_one = column.lengths > 0
            if by == "prompt":
                keys[samples[has_one]] = np.frombuffer(column.data.tobytes(), "<u8")
                _hash_prompts(fields, samples[~has_one], keys)
            elif has_one.all():
                keys[samples] = _hashes(column)
            else:
                raise UsageError(f"Some samples of {part.path} have no id to --split-by. Build it again with --id-key.")
    return keys


def _hash_prompts(fields: dict[str, Field], samples: NDArray[np.int64], keys: NDArray[np.uint64]) -> None:
    """Go by the ids of prompts whose text the build did not know, as with a MaskReader or an adopted store."""
    field, lengths = prompt_of(fields, samples)
    samples, lengths = samples[lengths > _MAX_START_TOKENS], lengths[lengths > _MAX_START_TOKENS]
    ids = gathered(field.data, field.offsets[samples], lengths)
    keys[samples] = _hashes(ids._replace(data=ids.data.astype(np.int32)))


def _hashes(column: Column) -> NDArray[np.uint64]:
    return np.fromiter(map(xxh3_64_intdigest, column.items()), np.uint64)
