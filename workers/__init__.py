"""Processes and tokenizer engines: the pipeline that runs a reader over its input."""

from tokenmill.workers.tokenizers.loading import load_tokenizer

__all__ = ["load_tokenizer"]
