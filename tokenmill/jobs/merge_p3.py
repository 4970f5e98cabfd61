"""Gathers P3's files, one a prompt, into one a task, in place of NeMo's `merge_train_tasks.py`."""

import json
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.core.columns import Column, reordered
from tokenmill.core.errors import UsageError
from tokenmill.core.phrases import printable
from tokenmill.core.samples import Samples
from tokenmill.corpora.base import Prompted
from tokenmill.corpora.named import P3, TASKS, task_of
from tokenmill.corpora.state import state_of
from tokenmill.jobs.corpus_texts import read_texts
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.writers.disk.files import replacing


class p3_rows(P3):
    def process_line(self, data: Row, tokenizer: object, tokenize: bool) -> Prompted:
        row = {**data, "task_name_with_prompt": state_of(self).context.file_name} if isinstance(data, dict) else data
        prompts, _, *task = super().process_line(row, tokenizer, tokenize)
        return ([""], [json.dumps(row, ensure_ascii=False) + "\n"], task[0]) if prompts else ([], [])


def merge_p3(source: Path, output: Path, **settings: Any) -> None:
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
