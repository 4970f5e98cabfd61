"""A store's samples as rows. Their stored hashes show whether the ids have given the text back."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tokenmill.core.columns import Column, prefixed, texts_in
from tokenmill.core.phrases import printable
from tokenmill.core.samples import ROW_IDS, Samples
from tokenmill.workers.inputs.formats.row_format import Row, RowFormat, Unreadable
from tokenmill.workers.kernel import Scan, hashes_of
from tokenmill.workers.kernel.wording import Decoder
from tokenmill.workers.tokenizers.loading import load_tokenizer
from tokenmill.workers.tokenizers.spellings import spellings_of
from tokenmill.writers.store.parts import StoreParts

STORE_CORPUS = "store"
UNVERIFIED = "no stored hash confirms the decoded text, as after mapped punctuation"
# Has what tokenizers are known to change: case, both forms of an accent, wide letters, spaces and rare characters.
_PROBE = "Mill \xe9 e\u0301 \uff21\ufb01\xbd  it 's , .\t\r\n\n \xa0\u3000\u200b\x00\x1b \u78e8\U0001f642\U00020000 "


class StoredRow(dict[str, Any]):
    """A sample's keys. A stored column may hide any of them, so its two texts are attributes too."""

    prompt: str
    text: str


class Decoded(NamedTuple):
    """Some samples, whose fields are UTF-8. Those in `exceptions` have another prompt and text, or none."""

    samples: Samples
    exceptions: dict[int, list[str] | Unreadable]
    is_unverified: NDArray[np.bool_]  # its hash is of another text

    @classmethod
    def exact(cls, samples: Samples) -> "Decoded":
        return cls(samples, {}, np.zeros(len(samples), bool))

    def between(self, start: int, stop: int) -> "Decoded":
        exceptions = {index - start: each for index, each in self.exceptions.items() if start <= index < stop}
        return Decoded(self.samples.between(start, stop), exceptions, self.is_unverified[start:stop])

    def values(self, key: str) -> list[Any]:
        samples = self.samples
        own = {
            "source": lambda: [samples.source_names[number] for number in samples.origins["source"].tolist()],
            "length": samples.lengths.tolist,
            "id": lambda: [each or None for each in texts_in(samples.extras[ROW_IDS])],
        }
        if key in samples.columns:
            return samples.columns[key].objects().tolist()
        return own[key]() if key in own else [None] * len(samples)


class StoredRows(RowFormat):
    def is_untyped(self, key: str) -> bool:
        return True  # a string may have been a cell of CSV

    def split(self, data: Any, max_row_bytes: int) -> list[Row]:
        values = {key: data.values(key) for key in ["source", "length", "id", *data.samples.columns]}
        rows: list[Row] = []
        for index, spelled in enumerate(zip(*(each.items() for each in data.samples.fields.values()), strict=True)):
            texts = data.exceptions.get(index) or [str(each, "utf-8") for each in spelled]
            if not isinstance(texts, Unreadable):
                row = StoredRow({"prompt": texts[0], "text": texts[1]} | {key: values[key][index] for key in values})
                row.prompt, row.text = texts
            rows.append(texts if isinstance(texts, Unreadable) else row)
        return rows

    def scan(self, data: Any, text_key: str, other_keys: Sequence[str]) -> Scan | None:
        if not {"prompt", "text"}.isdisjoint(other_keys):
            return None
        prompts, texts = data.samples.fields.values()
        is_usual = prompts.lengths == 0
        is_usual[list(data.exceptions)] = False
        return Scan(texts.heads(texts.lengths * is_usual), {key: data.values(key) for key in other_keys}, [])


STORED_ROWS = StoredRows()


class Detokenizer:
    """Gives a store's samples their text back, on the kernel or else through the reference."""

    def __init__(self, store: StoreParts) -> None:
        record, self._has_cut_samples = store.head.identity.tokenizer, bool(store.head.statistics.cut_samples)
        assert record and store.tokenizer_path
        self._name, self._tokenizer = record.name, load_tokenizer(store.tokenizer_path, engine="reference")
        self._decoder = Decoder(spellings_of(self._tokenizer, record.vocab_size))
        # Other corpora may map punctuation after the hash is taken, or hash the ids.
        corpus, remarks = store.head.identity.settings.corpus, store.head.statistics.remarks
        is_unchanged = corpus == "text" or (corpus == STORE_CORPUS and UNVERIFIED not in remarks)
        self._needs_hashes = self._has_cut_samples or is_unchanged

    def decode(self, samples: Samples) -> Decoded:
        """Replace the samples' ids by text."""
        ids, hashes = samples.fields, samples.origins["hash"]
        samples.fields = {name: self._decoder.decode(column) for name, column in ids.items()}
        if (differs := _hashes(samples) != hashes).any() and self._adds_space:
            for name, each in samples.fields.items():
                samples.fields[name] = each.tails(differs & (each.heads(1).sums() == ord(" ")))
            differs = _hashes(samples) != hashes
        if not differs.any():
            return Decoded.exact(samples)
        has_special = sum(Column(self._is_special(each.data), each.lengths).sums() for each in ids.values())
        is_spelled = differs & (has_special == 0) & (self._is_lossless and not self._needs_hashes)
        own_ids, spelled = ([list(each.items()) for each in fields.values()] for fields in (ids, samples.fields))
        exceptions: dict[int, list[str] | Unreadable] = {}
        for index in np.flatnonzero(differs).tolist():
            if not (is_spelled[index] and all(_is_utf8(items[index]) for items in spelled)):
                texts = []
                with suppress(LookupError):  # a reader may give ids past the vocabulary
                    texts = [self._tokenizer.DecodeIds(items[index]) for items in own_ids]
                is_right = xxh3_64_intdigest((whole := "".join(texts)).encode()) == hashes[index]
                exceptions[index] = texts if is_right else self._refusal(whole, bool(np.take(has_special, index)))
        differs[list(exceptions)] = False
        return Decoded(samples, exceptions, differs)

    @cached_property
    def _adds_space(self) -> bool:
        """Whether the tokenizer puts a space before a text, as Llama's does."""
        return self._round_trip("a") == b" a"

    @cached_property
    def _is_lossless(self) -> bool:
        return all(self._round_trip(text) == b" " * self._adds_space + text.encode() for text in (_PROBE, " a"))

    def _round_trip(self, text: str) -> bytes:
        with suppress(Exception):  # which is what a vocabulary of words raises if it has no unknown token
            return self._decoder.decode(self._tokenizer.encode_batch([text])).data.tobytes()
        return b""

    def _is_special(self, ids: np.ndarray) -> NDArray[np.bool_]:
        special = np.fromiter(self._tokenizer.reference.special_tokens.values(), np.int32)
        return np.isin(ids, special) | (ids >= len(self._tokenizer)) | (ids == self._tokenizer.unknown_id)

    def _refusal(self, text: str, has_special: bool) -> Unreadable:
        why = f"{printable(self._name)} changes text, such as its case, its accents or its spaces"
        if has_special:
            why = "an unknown token or a special one stands among them"
        elif self._has_cut_samples and self._is_lossless:
            why = "--max-tokens may have cut it"
        problem = f"the store's ids do not give back the text that it hashed, and {why}. Build from the raw files."
        return Unreadable("text_lost", problem, text.encode())


def _hashes(samples: Samples) -> NDArray[np.uint64]:
    return hashes_of(prefixed(samples.fields["text"], samples.fields["prompt"]))


def _is_utf8(data: memoryview) -> bool:
    with suppress(UnicodeDecodeError):
        return str(data, "utf-8") is not None
    return False
