"""Removes the conversations that would train on nothing, in place of NeMo's `data_clean.py`."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from tokenmill.building.preparing import prepare_job
from tokenmill.core.console import say
from tokenmill.core.errors import BadRow, UsageError
from tokenmill.core.phrases import counted, printable, reasons
from tokenmill.core.settings import Settings
from tokenmill.corpora.base import PromptReader
from tokenmill.corpora.chat.conversation import ROLES
from tokenmill.corpora.chat.nemo import MARKERS
from tokenmill.corpora.chat.readers import Alpaca, Chat, ConversationReader, NemoChat
from tokenmill.jobs.texts import read_texts
from tokenmill.workers.consumer import Consumer
from tokenmill.workers.results import Result
from tokenmill.workers.tokenizers.loading import load_tokenizer
from tokenmill.workers.tokenizers.references import TokenizersReference, serialize
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.disk.files import replacing


def clean_chat(
    dataset_file: Path,
    output_file: Path,
    library: str,
    model_name: str,
    seq_len: int,
    model_file: Path | None = None,
    chat_template: Path | None = None,
    workers: int | None = None,
) -> None:
    if library == "sentencepiece" and model_file is None:
        raise UsageError("--library sentencepiece needs --model_file.")
    tokenizer = load_tokenizer(model_file) if library == "sentencepiece" and model_file else _with_markers(model_name)
    has_template = bool(chat_template or tokenizer.chat_template)

    @cache
    def masker(shape: Any) -> ConversationReader:
        """Made when a row needs it: a file of NeMo's records needs no chat template."""
        settings = Settings(special_tokens="parse", chat_template=chat_template if issubclass(shape, Chat) else None)
        reader = prepare_job(shape, tokenizer, settings).reader
        assert isinstance(reader, ConversationReader)
        return reader

    class conversations(PromptReader):
        def process_line(self, data: Any, tokenizer: Any, tokenize: bool) -> Any:
            reader = masker(_shape_of(data, has_template))
            _, masks, _ = reader._split(reader.process_line(data, reader.tokenizer, True))
            if not masks:
                raise BadRow("nothing_to_train_on", "none of its turns is trained on.")
            if (untrained := masks[0][0]) > seq_len:
                raise BadRow("trained_too_late", f"its first {untrained:,} tokens are all untrained.")
            return [""], [json.dumps(data, ensure_ascii=False, default=str) + "\n"]

    output_file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(output_file) as file:
        run = read_texts(
            [dataset_file],
            conversations,
            lambda lines, _: file.write(lines.data.data),
            [output_file],
            book=_book_and_explain,
            max_bad_rows="all",
            workers=workers,
        )
    rows = run.ledger.statistics.rows
    removed = f"{rows.bad_count:,} removed" + (f" ({reasons(rows.bad)})" if rows.bad else "")
    say(f"Wrote {output_file}: {counted(rows.read, 'record')} read = {rows.kept:,} kept + {removed}.")


def _with_markers(name: str) -> Tokenizer:
    tokenizer = load_tokenizer(name, engine="reference")
    if not isinstance(tokenizer.reference, TokenizersReference):
        return tokenizer
    backend = tokenizer.reference.new_backend()
    backend.add_special_tokens(list(MARKERS))
    return Tokenizer(
        name, TokenizersReference(serialize(backend)), tokenizer.roles, True, False, tokenizer.chat_template
    )


def _shape_of(row: Any, has_template: bool) -> Any:
    """ShareGPT has `conversations` too. NeMo's has a `mask`, or a `system` and speakers such as `User`."""
    if not isinstance(row, dict):
        return Chat if isinstance(row, list) else NemoChat
    if any(row.get(key) is not None for key in ("messages", "conversation")):
        return Chat
    if not (turns := row.get("conversations")):
        return Alpaca if "instruction" in row else NemoChat
    speakers = {str(turn.get("from")) for turn in turns if isinstance(turn, dict)} if isinstance(turns, list) else set()
    is_nemo = "mask" in row or not (speakers <= {*ROLES, "None"} or (has_template and "system" not in row))
    return NemoChat if is_nemo or not (speakers or has_template) else Chat


def _book_and_explain(consumer: Consumer, result: Result) -> None:
    consumer.check(result)
    consumer.book(result)
    for piece in result.pieces:
        path = printable(consumer.paths[piece.place.file])
        for reject in piece.rejects:
            say(f"Removed {path}, row {reject.row} ({reject.reason}): {printable(reject.problem, 300)}")
