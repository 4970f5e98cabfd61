"""Works out a build's identity from its reader, tokenizer and inputs."""

import os
from contextlib import suppress
from dataclasses import replace

from msgspec import structs
from xxhash import xxh3_128_hexdigest

from tokenmill.building.reader_code import hash_reader_code
from tokenmill.core.options import StrPath
from tokenmill.corpora.rules import ReaderRule
from tokenmill.workers.filters.language import language_model_file
from tokenmill.workers.inputs.input_file import InputFile, Inputs
from tokenmill.workers.tokenizers.loading import command_ids, encode_with, vocabulary_size
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.store.identity import BuildIdentity, TokenizerRecord

_PROBE = "The mill's wheel turned 1,024 times."


def identify(rule: ReaderRule) -> BuildIdentity:
    """Return a build's identity without its inputs."""
    settings = rule.settings
    return BuildIdentity(
        tokenizer=None if rule.tokenizer is None else record_of(rule.tokenizer),
        settings=replace(
            settings,
            special_tokens="parse" if getattr(rule.reader.tokenizer, "parse_special_tokens", False) else "text",
        ),
        reader_code=hash_reader_code(type(rule.reader)),
        lang_model_hash=_hash_of_model(settings.lang_model) if settings.lang_model else None,
        forced_resumes=[],
        skipped={},
        exclude=list(rule.input_options.skip_rule.exclude),
    )


def with_inputs(identity: BuildIdentity, inputs: Inputs) -> BuildIdentity:
    return structs.replace(
        identity,
        skipped=inputs.skipped,
        shard_range=inputs.shard_range,
        accepts_other_code=bool(inputs.shard_range and identity.settings.force_resume),
        inputs=[file.record() for file in inputs.files],
    )


def _hash_of_model(name: StrPath) -> str | None:
    file = language_model_file(name)
    return InputFile(str(file), "", file.stat().st_size).hash_of_ends() if file.is_file() else os.fspath(name)


def record_of(tokenizer: object) -> TokenizerRecord:
    if isinstance(tokenizer, Tokenizer):
        reference = tokenizer.reference
        file = next(iter(reference.files), None)
        record = TokenizerRecord(tokenizer.name, len(tokenizer), reference.fingerprint, file, tokenizer.roles)
        if any(name in str(tokenizer.chat_template) for name in ("eos_token", tokenizer.roles.get("eos", "eos_token"))):
            record.eos_ends_turns = True
        return record
    record = TokenizerRecord(type(tokenizer).__name__, vocabulary_size(tokenizer), None)
    if role_ids := command_ids(tokenizer):
        record.role_ids, record.vocab_size = role_ids, max(record.vocab_size, max(role_ids.values()) + 1)
    with suppress(Exception):  # a user's own object can be known only by its answers
        record.fingerprint = xxh3_128_hexdigest(repr([record.name, encode_with(tokenizer, _PROBE)]).encode())
    return record
