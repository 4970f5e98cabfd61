"""What the manifest says of a build."""

import os
import sys
from typing import Any

import tokenmill
from tokenmill.corpora.formats.discovery import Inputs
from tokenmill.corpora.processing.run import Run
from tokenmill.corpora.reader import DataReader
from tokenmill.corpora.registry import corpus_name
from tokenmill.workers.tokenizers.tokenizer import Tokenizer


def describe_build(reader: DataReader, inputs: Inputs, run: Run, largest_id: int, seconds: float) -> dict[str, Any]:
    """Only what is under `run` may differ between two builds of the same input with the same settings."""
    tokenizer = reader.tokenizer if reader.tokenize else None
    ours = isinstance(tokenizer, Tokenizer)
    options = reader.options
    return {
        "tokenizer": None if tokenizer is None else _describe_tokenizer(tokenizer, largest_id),
        "settings": {
            "corpus": corpus_name(type(reader)),
            **vars(options),
            "sample": dict(sorted(options.sample.items())),
            "lang_model": options.lang_model and os.fspath(options.lang_model),
            "special_tokens": "parse" if getattr(tokenizer, "parse_special_tokens", False) else "text",
        },
        "statistics": run.ledger.statistics.to_json(),
        "run": {
            "tokenmill": tokenmill.__version__,
            "command": sys.argv,
            "engine": reader.tokenizer.engine.name if ours else None,
            "workers": run.workers,
            "seconds": round(seconds, 2),
        },
        "skipped": inputs.skipped,
        "inputs": [
            {**file._asdict(), "lines": account.lines, "samples": account.samples, "rows": account.rows.to_json()}
            for file, account in zip(inputs.files, run.ledger.files, strict=True)
        ],
    }


def _describe_tokenizer(tokenizer: Any, largest_id: int) -> dict[str, Any]:
    # GLM's command tokens lie past the vocabulary, and a model needs embeddings for those that were stored.
    vocab_size = max(getattr(tokenizer, "num_tokens", 0), largest_id + 1)
    if not isinstance(tokenizer, Tokenizer):
        return {
            "name": type(tokenizer).__name__,
            "vocab_size": vocab_size,
            "fingerprint": None,
            "file": None,
            "roles": {},
        }
    return {
        "name": tokenizer.name,
        "vocab_size": vocab_size,
        "fingerprint": tokenizer.reference.fingerprint,
        "file": next(iter(tokenizer.reference.files), None),
        "roles": tokenizer.roles,
    }
