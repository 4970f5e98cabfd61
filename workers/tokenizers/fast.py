"""The fast engine for byte-level BPE. It is only ever run behind the guard."""

import os
from collections.abc import Sequence

import numpy as np
from fastokens import Tokenizer

from tokenmill.workers.tokenizers.engine import Engine
from tokenmill.writers.field import Column


class Fastokens(Engine):
    name = "fastokens"

    def __init__(self, definition: str) -> None:
        os.environ["FASTOKENS_BPE_THREADS"] = "1"  # read once, at the first call
        self._encode_flat = Tokenizer.from_json_str(definition).encode_batch_flat

    def encode(self, text: str, parse_special: bool) -> bytes:
        return self._encode_flat([text], False, not parse_special)[0]

    def encode_batch(self, texts: Sequence[str], parse_special: bool) -> Column:
        ids, offsets = self._encode_flat(texts, False, not parse_special)
        return Column(np.frombuffer(ids, np.int32), np.diff(np.frombuffer(offsets, np.uint64)).astype(np.int64))
