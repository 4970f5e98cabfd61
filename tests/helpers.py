import importlib.util
import io
import itertools
import json
import os
import random
import re
import signal
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import tokenmill
from tokenmill.corpora import KeyReader, PromptReader

ROOT = Path(__file__).parent.parent
EOT = 50256  # GPT-2's end of text
BOS = 7  # a start token for exports
COMMAND = [sys.executable, "-m", "tokenmill"]
PARAMETERS = {"type": "object", "properties": {"grain": {"type": "string", "description": "Any."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "grind", "description": "Grinds.", "parameters": PARAMETERS}}]
WORDS = [*"the mill wheel turns grain into flour Mühle 磨坊 étoile 42 it's — “so” 🙂".split(), "\n"]  # noqa: SIM905
BYTE_LEVEL = ["gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT, T5, ROBERTA = "google-bert/bert-base-uncased", "google-t5/t5-small", "FacebookAI/roberta-base"
ENGLISH = "The wheel of the old mill turns slowly all day, and the stones behind it grind the wheat into fine flour."
GERMAN = "Das Rad der alten Mühle dreht sich den ganzen Tag, und die Steine dahinter mahlen den Weizen zu feinem Mehl."


class Prompts(PromptReader):
    def process_line(self, data, tokenizer, tokenize):
        return [data["prompt"]], [data["text"]]


class Runs(KeyReader):
    def process_line(self, data, tokenizer, tokenize):
        return [(data["text"], data["mask"])]


def blocks_in(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def outputs_in(folder):
    """The names in a folder, without the receipts."""
    return sorted(path.name for path in folder.iterdir() if ".tokenmill.json" not in path.name)


def litter_in(folder):
    """The hidden names below a folder, other than those of receipts."""
    return [path.name for path in folder.rglob(".*") if not path.name.endswith((".tokenmill.json", ".usage"))]


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def mostly_heavy(values):
    """Parameters of which `scripts/test` runs every third, and `scripts/test --all` the others too."""
    return [pytest.param(value, marks=pytest.mark.heavy if index % 3 else ()) for index, value in enumerate(values)]


def sample_file(name):
    path = ROOT.parent / "shared" / "samples" / name
    if not path.exists():
        pytest.skip("the sample files are not beside this checkout")
    return path


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(jsonl(rows))
    return path


def random_texts(count, seed=0, max_words=60):
    generator = random.Random(seed)
    return [f"{i} " + " ".join(generator.choices(WORDS, k=generator.randint(1, max_words))) for i in range(count)]


def documents(texts):
    return [{"text": text} for text in texts]


def tokens(store):
    return [sample["tokens"] for sample in store]


def contents(folder):
    """Everything in a store that must be repeatable."""
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    manifest = json.loads(files.pop("manifest.json"))
    del manifest["run"]
    return files, manifest


def rejects(store):
    return [json.loads(line) for line in (store.path / "rejects.jsonl").read_bytes().splitlines()]


def tar(members, **options):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w", **options) as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return sink.getvalue()


def assert_looks_unfinished(folder):
    assert not (folder / "manifest.json").exists()
    assert not list(folder.glob("*.len.pkl"))


def run(*arguments, status=0, stdin=b"", **options):
    process = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, timeout=120, **options)
    process.stdout, process.stderr = process.stdout.decode(), process.stderr.decode()
    assert process.returncode == status, process.stderr
    assert "tokenmill/" not in "".join(line for line in process.stderr.splitlines() if line.startswith("  File"))
    return process


@contextmanager
def started(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


@contextmanager
def mounted(folder, *arguments):
    folder.mkdir()
    if subprocess.run(["mount", *arguments, folder], capture_output=True).returncode:
        pytest.skip("this file system cannot be mounted here; that needs root")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def parquet_rows(path):
    import pyarrow.parquet as pq

    return pq.read_table(path).to_pylist()


def mindrecord_rows(path):
    from mindspore.mindrecord import FileReader

    reader = FileReader(str(path), num_consumer=1)
    rows = [{name: array.tolist() for name, array in row.items()} for row in reader.get_next()]
    reader.close()
    return rows


def trained_runs(sample):
    pairs = zip(sample["tokens"], sample["loss_masks"], strict=True)
    return [[token for token, _ in run] for trained, run in itertools.groupby(pairs, lambda pair: pair[1]) if trained]


def reference(live, messages, template=None, **settings):
    text = template and template.read_text()
    return live.apply_chat_template(messages, chat_template=text, return_dict=False, **settings)


def said(live, store):
    return [list(map(live.decode, trained_runs(sample))) for sample in store]


def stock_template(name):
    package = importlib.util.find_spec("trl")
    assert package, "scripts/test installs trl, for the templates inside it"
    return Path(package.origin).parent / "chat_templates" / f"{name}.jinja"


def question(content):
    return {"role": "user", "content": content}


def answer(content, **rest):
    return {"role": "assistant", "content": content, **rest}


def call(arguments=None):
    function = {"name": "grind", "arguments": arguments or {"grain": "rye"}}
    return answer("", tool_calls=[{"id": "abcdefghi", "type": "function", "function": function}])


def result(content="ground"):
    return {"role": "tool", "content": content, "tool_call_id": "abcdefghi", "name": "grind"}


# While there is a file `hold`, it stops at a row in each half of 7,000, and says in a file's name who it is.
SLOW_READER = """
import os, pathlib, time
from tokenmill.corpora import PromptReader

class Slow(PromptReader):
    def process_line(self, data, tokenizer, tokenize):
        if data["text"].split()[0] in ("a", "3000", "6900") and os.path.exists("hold"):
            task = "_".join(os.environ.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK"))
            pathlib.Path(f"held-{task}-{os.getpid()}").touch()
            while os.path.exists("hold"):
                time.sleep(0.05)
        return [[]], [self.process_sample(data["text"], tokenizer, tokenize)]
"""


def reference_ids(reference, texts, parse=False):
    return reference(texts, add_special_tokens=False, split_special_tokens=not parse).input_ids


TRAIN_FASTTEXT = """
import fasttext
model = fasttext.train_supervised("train.txt", dim=10, bucket=3000, epoch=20, lr=0.5, thread=1, verbose=0, **{settings})
if {quantizing}:
    model.quantize(**{quantizing})
model.save_model("model.bin")
"""


def train_fasttext(folder, lines, settings, quantizing=None):
    (folder / "train.txt").write_text("".join(lines), encoding="utf-8")
    # On one thread, fastText leaves most of its matrix as malloc gave it. This has glibc give zeros.
    variables = {**os.environ, "MALLOC_PERTURB_": "255", "LD_PRELOAD": ""}
    script = TRAIN_FASTTEXT.format(settings=settings, quantizing=quantizing)
    subprocess.run([sys.executable, "-c", script], cwd=folder, env=variables, check=True)
    return folder / "model.bin"


def pages(count, seed=0):
    """Texts in two languages. Each has sentences in order, which are good, and scrambled ones, which are not."""
    draw = random.Random(seed)

    def page(words, good):
        sentences = (
            words if draw.random() < good else draw.sample(words, len(words)) for _ in range(draw.randint(1, 4))
        )
        return "\n".join(f"{' '.join(each)} ({draw.randrange(10**6)})" for each in sentences)

    return [page(draw.choice([ENGLISH, ENGLISH, GERMAN]).split(), draw.random()) for _ in range(count)]


def predicted(model, text):
    """Each label's probability according to the fastText library, the likeliest first."""
    labels, scores = model.predict(text.replace("\n", " "), k=-1)
    return {label.removeprefix("__label__"): float(score) for label, score in zip(labels, scores, strict=True)}


def pile_row(text, source="Pile-CC"):
    return {"text": text, "meta": {"pile_set_name": source}}


def record(*turns, **rest):
    return {"system": "", "conversations": [{"from": who, "value": what} for who, what in turns], **rest}


def disturbed(work, rename, disturb):
    """Run `work` in a child that calls `disturb` just before that rename, and return its exit code."""
    if not (child := os.fork()):
        status, numbers = 1, itertools.count()
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            sys.addaudithook(lambda event, _: event == "os.rename" and next(numbers) == rename and disturb())
            work()
            status = 0
        except KeyboardInterrupt:
            status = 2
        except tokenmill.TokenmillError:
            status = 3
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
