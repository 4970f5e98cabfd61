"""Works out a build's identity from its reader, tokenizer and inputs."""

import os
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace

from msgspec import structs
from xxhash import xxh3_128_hexdigest

from tokenmill.building.reader_code import hash_reader_code
from tokenmill.core.errors import TokenmillError
from tokenmill.core.phrases import printable
from tokenmill.core.settings import StrPath
from tokenmill.corpora.rules import ReaderRule
from tokenmill.workers.filters.language import language_model_file
from tokenmill.workers.inputs.discovery import InputFile, Inputs
from tokenmill.workers.tokenizers.loading import encode_with, vocabulary_size
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.store.identity import BuildIdentity, InputRecord, TokenizerRecord
from tokenmill.writers.store.manifest import Manifest

_PROBE = "The mill's wheel turned 1,024 times."


def identify(rule: ReaderRule, inputs: Inputs) -> BuildIdentity:
    settings = rule.settings
    return BuildIdentity(
        tokenizer=None if rule.tokenizer is None else _record_of(rule.tokenizer),
        settings=replace(
            settings,
            sample=dict(sorted(settings.sample.items())),
            lang_model=settings.lang_model and os.fspath(settings.lang_model),
            train_on="last" if settings.train_on == "last" else None,
            special_tokens="parse" if getattr(rule.reader.tokenizer, "parse_special_tokens", False) else "text",
        ),
        reader_code=hash_reader_code(type(rule.reader)),
        lang_model_hash=_hash_of_model(settings.lang_model) if settings.lang_model else None,
        forced_resumes=[],
        skipped=inputs.skipped,
        shard_range=inputs.shard_range,
        accepts_other_code=bool(inputs.shard_range and settings.force_resume),
        inputs=[file.record() for file in inputs.files],
    )


def _hash_of_model(name: StrPath) -> str | None:
    file = language_model_file(name)
    return InputFile(str(file), "", file.stat().st_size).hash_of_ends() if file.is_file() else os.fspath(name)


def _record_of(tokenizer: object) -> TokenizerRecord:
    if isinstance(tokenizer, Tokenizer):
        reference = tokenizer.reference
        file = next(iter(reference.files), None)
        return TokenizerRecord(tokenizer.name, len(tokenizer), reference.fingerprint, file, tokenizer.roles)
    record = TokenizerRecord(type(tokenizer).__name__, vocabulary_size(tokenizer), None)
    with suppress(Exception):  # a user's own object can be known only by its answers
        record.fingerprint = xxh3_128_hexdigest(repr([record.name, encode_with(tokenizer, _PROBE)]).encode())
    return record


def with_new_inputs(manifest: Manifest, wanted: BuildIdentity) -> BuildIdentity:
    """Return the identity of an append: the store's own inputs, and then those that it does not hold yet."""

    def key(file: InputRecord) -> tuple[str, int | None, str | None]:
        return os.path.basename(file.name), file.size, file.hash  # a folder's file may now be named alone

    old_inputs = manifest.identity.inputs
    held = Counter(key(file) for file in old_inputs if file.hash)
    with_rows = [
        file for file, counts in zip(old_inputs, manifest.files, strict=True) if file.hash and counts.rows.read
    ]
    held_paths = {os.path.abspath(file.path) for file in with_rows}
    namesakes = defaultdict(list)
    for file in with_rows:
        namesakes[os.path.basename(file.name)].append(file)
    fresh = []
    # Those at a known path claim their match first, or a copy elsewhere would take it.
    for file in sorted(wanted.inputs, key=lambda file: os.path.abspath(file.path) not in held_paths):
        if held[key(file)]:
            held[key(file)] -= 1
        elif file.hash and (
            os.path.abspath(file.path) in held_paths
            or any(_has_grown(old, file) for old in namesakes[os.path.basename(file.name)] if held[key(old)])
        ):
            raise TokenmillError(
                f"{printable(file.path)} has changed since the store took it in, and appending it would repeat "
                "rows. Put new rows in a new file and --exclude this one, or build again with --overwrite."
            )
        else:
            fresh.append(file)
    return structs.replace(wanted, inputs=old_inputs + fresh, skipped=manifest.identity.skipped | wanted.skipped)


def _has_grown(old: InputRecord, new: InputRecord) -> bool:
    """Tell whether `new` begins with all of `old`, wherever it lies now."""
    return (old.size or 0) < (new.size or 0) and InputFile(new.path, new.name, old.size).hash_of_ends() == old.hash
