"""Finds the ids of the start, end and padding tokens in a store's copy of its tokenizer."""

import operator
import shlex
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.core.errors import UsageError
from tokenmill.core.phrases import printable
from tokenmill.training.plan.boundaries import BoundaryTokens
from tokenmill.workers.tokenizers.commands import USUAL_TOKENS, token_of_role
from tokenmill.writers.store.identity import TokenizerRecord

if TYPE_CHECKING:
    from tokenmill.workers.tokenizers.references import Reference


class Vocabulary:
    """Looks tokens up in a store's copy of its tokenizer, which is opened only when that is needed."""

    def __init__(self, record: TokenizerRecord, tokenizer: "Path | Reference | None") -> None:
        self.name = record.name
        self.size = record.vocab_size
        self._roles, self._eos_ends_turns = record.roles, record.eos_ends_turns
        self._role_ids = record.role_ids or {}
        self._tokenizer = tokenizer
        self.has_tokens = tokenizer is not None

    def id_of(self, token: str) -> int | None:
        reference = self._reference
        if reference is None:
            return None
        found = reference.special_tokens[token] if token in reference.special_tokens else reference.token_to_id(token)
        if found is None and len(ids := reference.encode(token, True)) == 1 and reference.decode(ids) == token:
            found = ids[0]  # a byte-level vocabulary has another name for "\n"
        return found

    def text_of(self, token_id: int) -> str | None:
        reference = self._reference
        if not (reference and token_id < reference.vocab_size):
            return None
        is_special = token_id in reference.special_tokens.values()
        return (not is_special and reference.decode([token_id])) or reference.id_to_token(token_id)

    def id_of_role(self, *roles: str) -> int | None:
        """Return the id of the first of these roles that the tokenizer has a token for."""
        special = self._reference.special_tokens if self._reference and not self._roles else {}
        for role in roles:
            if role in self._role_ids:
                return self._role_ids[role]
            if token := token_of_role(role, self._roles, special):
                return self.id_of(token)
        return None

    def require_end_of_text(self) -> None:
        """Refuse an instruct model's end token, which would teach it that a document is a turn."""
        own = self._roles.get("eos")
        if own and own not in USUAL_TOKENS["eos"] and self._reference:
            usual = token_of_role("eos", {}, self._reference.special_tokens)
            if usual or self._eos_ends_turns:
                raise UsageError(
                    f"The end token of {self.name}, {printable(own)}, ends a turn and not a document. Name the one "
                    f"that does, as with --eos-token {shlex.quote(usual or own)}."
                )

    @cached_property
    def _reference(self) -> "Reference | None":
        from tokenmill.workers.tokenizers.loading import load_reference

        return load_reference(self._tokenizer)[0] if isinstance(self._tokenizer, Path) else self._tokenizer


def choose_boundary_tokens(
    vocabulary: Vocabulary, bos: bool | int | str, eos: bool | int | str, pads: bool, eos_leads: bool
) -> BoundaryTokens:
    """Return the ids to add. `bos` and `eos` each say whether to add the tokenizer's own token, or name one."""
    bos_id, eos_id = _boundary_id(vocabulary, "bos", bos), _boundary_id(vocabulary, "eos", eos)
    pad_ids = [vocabulary.id_of_role("pad"), eos_id, vocabulary.id_of_role("eos", "unk")] if pads else []
    pad_id = next((found for found in pad_ids if found is not None), 0)
    if eos_leads and eos_id is not None and bos_id in (None, eos_id):
        return BoundaryTokens(bos=eos_id, pad=pad_id, eos_leads=True)
    return BoundaryTokens(bos_id, eos_id, pad_id)


def _boundary_id(vocabulary: Vocabulary, role: str, wanted: bool | int | str) -> int | None:
    if wanted is False:
        return None
    if wanted is True:
        found = vocabulary.id_of_role(role)
        if found is None:
            raise UsageError(
                f"The tokenizer {vocabulary.name} names no {role.upper()}. Give its text or its id with --{role}-token"
                f"{', or add --no-eos' * (role == 'eos')}."
            )
        return found
    found = vocabulary.id_of(wanted) if isinstance(wanted, str) else operator.index(wanted)
    if found is None or not 0 <= found < vocabulary.size:
        either = "the token's text, or its id" if vocabulary.has_tokens else "an id, since the store has no copy of it"
        raise UsageError(
            f"--{role}-token {wanted!r} is not one token of {vocabulary.name}, whose ids are 0 to "
            f"{vocabulary.size - 1}. Give {either}."
        )
    return found
