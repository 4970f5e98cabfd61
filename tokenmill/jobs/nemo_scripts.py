"""The jobs that replace NeMo's scripts, which read JSONL and write it again."""

import json
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.core.columns import Column, reordered
from tokenmill.core.console import say
from tokenmill.core.errors import BadRow, UsageError
from tokenmill.core.phrases import counted, printable, reasons
from tokenmill.core.samples import Samples
from tokenmill.core.settings import Settings
from tokenmill.corpora.base import DocumentReader, Prompted
from tokenmill.corpora.chat.masking import ChatTemplates, Masker, Record
from tokenmill.corpora.chat.messages import ROLES
from tokenmill.corpora.chat.nemo import MARKERS, NemoRecord
from tokenmill.corpora.chat.shapes import from_alpaca, from_chat
from tokenmill.corpora.named import P3, TASKS, task_of
from tokenmill.corpora.state import state_of
from tokenmill.jobs.corpus_texts import read_texts
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.workers.results import Result
from tokenmill.workers.rule import Context
from tokenmill.workers.run import Run
from tokenmill.workers.tokenizers.enlarging import with_added_tokens
from tokenmill.workers.tokenizers.loading import load_tokenizer
from tokenmill.workers.tokenizers.references import TokenizersReference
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
    """Remove the conversations that would train on nothing, in place of `data_clean.py`."""
    name = model_file if library == "sentencepiece" else model_name
    if name is None:
        raise UsageError("--library sentencepiece needs --model_file.")
    tokenizer = load_tokenizer(name)
    if library != "sentencepiece" and isinstance(tokenizer.reference, TokenizersReference):
        tokenizer = with_added_tokens(tokenizer, MARKERS)
    has_template = bool(chat_template or tokenizer.chat_template)
    settings = Settings(chat_template=chat_template, train_on="assistant", reasoning="drop")
    tokenizer = tokenizer.variant(parse_special_tokens=True, reference_only=False)

    @cache
    def masker(needs_template: bool) -> Masker:
        """Return a masker, made when a row first needs it: a file of NeMo's records needs no chat template."""
        return Masker(tokenizer, settings, ChatTemplates(tokenizer, settings) if needs_template else None)

    class conversations(DocumentReader):
        def document(self, row: Row) -> str:
            parse = _parser_for(row, has_template)
            pairs = masker(parse != NemoRecord.of).mask(parse(row), Context())
            if not pairs:
                raise BadRow("nothing_to_train_on", "none of its turns is trained on.")
            ((_, (untrained, *_)),) = pairs
            if untrained > seq_len:
                raise BadRow("trained_too_late", f"its first {untrained:,} tokens are all untrained.")
            return json.dumps(row, ensure_ascii=False, default=str) + "\n"

    output_file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(output_file) as file:
        run = read_texts(
            [dataset_file],
            conversations,
            lambda lines, _: file.write(lines.data.data),
            [output_file],
            explain=_explain_removals,
            max_bad_rows="all",
            workers=workers,
        )
    rows = run.ledger.statistics.rows
    removed = f"{rows.bad_count:,} removed" + (f" ({reasons(rows.bad)})" if rows.bad else "")
    say(f"Wrote {output_file}: {counted(rows.read, 'record')} read = {rows.kept:,} kept + {removed}.")


def _parser_for(row: Row, has_template: bool) -> Callable[[Row], Record]:
    """Choose a row's parser. ShareGPT and NeMo both have `conversations`; NeMo has a `mask`, or other speakers."""
    if not isinstance(row, dict):
        return from_chat if isinstance(row, list) else NemoRecord.of
    if any(row.get(key) is not None for key in ("messages", "conversation")):
        return from_chat
    turns = row.get("conversations")
    if not turns:
        return from_alpaca if "instruction" in row else NemoRecord.of
    speakers = {str(turn.get("from")) for turn in turns if isinstance(turn, dict)} if isinstance(turns, list) else set()
    is_nemo = "mask" in row or not (speakers <= {*ROLES, "None"} or (has_template and "system" not in row))
    return NemoRecord.of if is_nemo or not (speakers or has_template) else from_chat


def _explain_removals(run: Run, result: Result) -> None:
    for piece in result.pieces:
        path = printable(run.paths[piece.place.file])
        for reject in piece.rejects:
            say(f"Removed {path}, row {reject.row} ({reject.reason}): {printable(reject.problem, 300)}")


class p3_rows(P3):
    def process_line(self, data: Row, tokenizer: object, tokenize: bool) -> Prompted:
        row = {**data, "task_name_with_prompt": state_of(self).context.file_name} if isinstance(data, dict) else data
        prompts, _, *task = super().process_line(row, tokenizer, tokenize)
        return ([""], [json.dumps(row, ensure_ascii=False) + "\n"], task[0]) if prompts else ([], [])


def merge_p3(source: Path, output: Path, **settings: Any) -> None:
    """Gather P3's files, one a prompt, into one a task, in place of `merge_train_tasks.py`."""
    if not source.is_dir():
        raise UsageError(f"{source} is not a folder. Name the one that holds P3's .jsonl files.")
    if output.resolve() == source.resolve():
        raise UsageError("The merged files would be taken for input the next time. Give them a folder of their own.")
    files = [file for file in sorted(source.glob("*.jsonl")) if file.is_file() and "_score_eval" not in file.name]
    templates = Counter(task_of(file.name) for file in files)
    known = [file for file in files if task_of(file.name)]
    if not known:
        raise UsageError(f"No .jsonl file directly in {source} has a name that starts with a P3 task, such as imdb.")
    output.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        merged = {task: stack.enter_context(replacing(output / f"{task}.jsonl")) for task in TASKS}

        def write(lines: Column, samples: Samples) -> None:
            for number, task in enumerate(samples.source_names):
                merged[task].write(reordered(lines, np.flatnonzero(samples.origins["source"] == number)).data.data)

        run = read_texts(known, p3_rows, write, **settings)
    run.report(f"Wrote {len(TASKS)} files in {output}.")
    print("Templates by task:", *(f"  {task} {templates[task]}" for task in TASKS if templates[task]), sep="\n")
    print("Tasks with no file:", ", ".join(task for task in TASKS if not templates[task]) or "none")
    print("Files with no task:", printable(", ".join(file.name for file in files if not task_of(file.name))) or "none")
