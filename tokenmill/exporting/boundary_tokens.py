"""Finds the ids of the start, end and padding tokens in a store's copy of its tokenizer."""

import operator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.core.errors import UsageError
from tokenmill.writers.plan.settings import Marks
from tokenmill.writers.store.identity import TokenizerRecord

if TYPE_CHECKING:
    from tokenmill.workers.tokenizers.references import Reference

# A role's stand-in, as BERT has them; and its usual spellings, for a bare tokenizer.json, which names no roles.
_STAND_INS = {"bos": "cls", "eos": "sep"}
_SPELLINGS = {
    "bos": ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "[CLS]"),
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"),
    "pad": ("<pad>", "[PAD]"),
    "unk": ("<unk>", "[UNK]"),
}


class Vocabulary:
    """Looks tokens up in a store's copy of its tokenizer, which is opened only when that is needed."""

    def __init__(self, record: TokenizerRecord, path: Path | None) -> None:
        self.name = record.name
        self.size = record.vocab_size
        self._roles = record.roles
        self._path = path
        self.spelled: dict[int, str] = {}  # the tokens that have been found

    def id_of(self, token: str) -> int | None:
        if (reference := self._reference) is None:
            return None
        found = reference.special_tokens[token] if token in reference.special_tokens else reference.token_to_id(token)
        if found is None and len(ids := reference.encode(token, True)) == 1 and reference.decode(ids) == token:
            found = ids[0]  # a byte-level vocabulary spells "\n" otherwise
        if found is not None:
            self.spelled[found] = token
        return found

    def id_of_role(self, *roles: str) -> int | None:
        """That of the first role that the tokenizer fills."""
        special = self._reference.special_tokens if self._reference and not self._roles else {}
        for role in roles:
            named = [self._roles[name] for name in (role, _STAND_INS.get(role)) if name in self._roles]
            for token in [*named, *filter(special.__contains__, _SPELLINGS[role])]:
                return self.id_of(token)
        return None

    @cached_property
    def _reference(self) -> "Reference | None":
        from tokenmill.workers.tokenizers.loading import load_reference

        return load_reference(self._path)[0] if self._path else None


def choose_marks(
    vocabulary: Vocabulary, bos: bool | int | str, eos: bool | int | str, pads: bool, eos_leads: bool
) -> Marks:
    """`bos` and `eos` are whether to add the tokenizer's own, or which token to add."""
    bos_id, eos_id = _mark(vocabulary, "bos", bos), _mark(vocabulary, "eos", eos)
    pad_ids = [vocabulary.id_of_role("pad"), eos_id, vocabulary.id_of_role("eos", "unk")] if pads else []
    pad_id = next((found for found in pad_ids if found is not None), 0)
    if eos_leads and eos_id is not None and bos_id in (None, eos_id):
        return Marks(bos=eos_id, pad=pad_id, eos_leads=True)
    return Marks(bos_id, eos_id, pad_id)


def _mark(vocabulary: Vocabulary, role: str, wanted: bool | int | str) -> int | None:
    if wanted is False:
        return None
    if wanted is True:
        if (found := vocabulary.id_of_role(role)) is None:
            raise UsageError(f"The tokenizer {vocabulary.name} names no {role.upper()}. Give one with --{role}-token.")
        return found
    found = vocabulary.id_of(wanted) if isinstance(wanted, str) else operator.index(wanted)
    if found is None or not 0 <= found < vocabulary.size:
        raise UsageError(f"--{role}-token {wanted!r} is not one token of {vocabulary.name}. Give the token's text.")
    return found
