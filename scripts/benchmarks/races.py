"""Runs tokenmill and a peer in turns, as whole processes, and checks that their tokens are equal."""

import json
import shutil
import statistics
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from make_corpora import llama_style_model
from measure import Command, build, seconds

import tokenmill

HERE = Path(__file__).parent
TOKENIZERS = {
    "GPT-2": "gpt2",
    "NeoX": "EleutherAI/pythia-70m",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "BERT": "google-bert/bert-base-uncased",
    "T5": "google-t5/t5-small",
}
# The makers' own files, in the packages that scripts/benchmark installs.
MAKERS_FILES = {
    "Llama 3": ("llama-models", "llama_models/llama3/tokenizer.model"),
    "Qwen": ("qwen-agent", "qwen_agent/utils/qwen.tiktoken"),
}
ITSELF = "tokenmill"  # with the `text` corpus and no flag
SAMPLED_SHARE = 0.01


class Race(NamedTuple):
    name: str
    peer: str
    target: float
    tokenizer: str = "GPT-2"
    input: str = "mixed.jsonl"
    flags: tuple[str, ...] = ()
    peer_input: str | None = None  # if the peer does not read the same rows as plain JSONL


def own_reader(name: str) -> tuple[str, str]:
    return "--corpus", f"{HERE / 'own_readers.py'}:{name}"


def _llama_3_template() -> Path:
    return Path(distribution("trl").locate_file("trl/chat_templates/llama3.jinja"))


RACES = [
    *(Race(f"{name}, mixed", "gigatoken", 1.1, name) for name in MAKERS_FILES),
    *(Race(f"{name}, big", "gigatoken", 1.1, name, "big.jsonl") for name in MAKERS_FILES),
    *(Race(name, "datatrove", 15, name) for name in MAKERS_FILES),
    Race("GPT-2, mixed", "gigatoken", 1.1),
    Race("GPT-2, big", "gigatoken", 1.1, input="big.jsonl"),
    Race("GPT-2, short", "gigatoken", 1.0, input="short.jsonl"),
    Race("GPT-2", "datatrove", 20),
    Race("GPT-2, FineWeb's Parquet", "datatrove", 20, input="mixed.fineweb", peer_input="mixed.fineweb"),
    *(Race(name, "datatrove", target, name) for name, target in [("NeoX", 15), ("SmolLM2", 8), ("BERT", 8), ("T5", 3)]),
    Race("Llama-style", "sentencepiece", 6, "Llama-style"),
    Race("SmolLM2, chat", "datasets", 5, "SmolLM2", "chat.jsonl", ("--corpus", "chat")),
    Race("Llama 3, chat", "datasets", 5, "Llama 3", "chat.jsonl", ("--corpus", "chat")),
    Race("SmolLM2, completion", "datasets", 10, "SmolLM2", "completion.jsonl", ("--corpus", "completion")),
    Race("--min-tokens 1, short", ITSELF, 0.9, input="short.jsonl", flags=("--min-tokens", "1")),
    Race("--where, short", ITSELF, 1, input="short.jsonl", flags=("--where", 'text != ""')),
    Race("--sample, short", ITSELF, 2, input="short.jsonl", flags=("--sample", f"text={SAMPLED_SHARE}")),
    Race("DocumentReader, short", ITSELF, 0.85, input="short.jsonl", flags=own_reader("Documents")),
    Race("process_line, short", ITSELF, 0.7, input="short.jsonl", flags=own_reader("Lines")),
    Race("process_line, mixed", ITSELF, 0.9, flags=own_reader("Lines")),
    Race("COLUMNS", ITSELF, 0.9, "GPT-2", "mixed.embedded.parquet", own_reader("Columns"), "mixed.embedded.parquet"),
    Race("zstd", ITSELF, 0.8, input="mixed.jsonl.zst"),
    Race("Parquet", ITSELF, 0.8, input="mixed.parquet"),
    Race("gzip", ITSELF, 0.7, input="mixed.jsonl.gz"),
]


class Outcome(NamedTuple):
    """Rates are in MB of plain JSONL a second."""

    race: Race
    our_rate: float
    peer_rate: float
    ratios: list[float]

    def cells(self) -> list[str]:
        ratio, target = statistics.median(self.ratios), self.race.target
        return [
            *(self.race.name, self.race.peer, f"{self.our_rate:.1f}", f"{self.peer_rate:.1f}"),
            f"{ratio:.2f}× ({min(self.ratios):.2f} to {max(self.ratios):.2f})",
            f"{target}×, {'met' if ratio >= target else 'MISSED'}",
        ]


class Track:
    def __init__(self, folder: Path, peers_python: Path, sentencepiece_model: Path | None) -> None:
        self._folder = folder
        self._peers_python = peers_python
        self._sentencepiece_model = sentencepiece_model
        self._store, self._peer_output = folder / "ours.lazy", folder / "peer"

    def run(self, race: Race, rounds: int) -> Outcome:
        seconds(self._ours(race))  # downloads and caches the tokenizer, as the peer's is
        times = [(seconds(self._ours(race)), seconds(self._theirs(race))) for _ in range(rounds)]
        self._check_tokens(race)
        megabytes = self._plain_input(race).stat().st_size / 1e6
        rates = (megabytes / statistics.median(side) for side in zip(*times, strict=True))
        return Outcome(race, *rates, [theirs / ours for ours, theirs in times])

    def _plain_input(self, race: Race) -> Path:
        return self._folder / f"{race.input.partition('.')[0]}.jsonl"

    def _tokenizer(self, race: Race) -> str | Path:
        if race.tokenizer in MAKERS_FILES:
            package, file = MAKERS_FILES[race.tokenizer]
            return Path(distribution(package).locate_file(file))
        return TOKENIZERS.get(race.tokenizer) or self._sentencepiece_model or llama_style_model(self._folder)

    def _ours(self, race: Race) -> Command:
        borrows = race.peer == "datasets" and race.tokenizer in MAKERS_FILES
        flags = [*race.flags, *(["--chat-template", _llama_3_template()] if borrows else [])]
        return build(self._folder / race.input, self._store, "-t", self._tokenizer(race), *flags)

    def _theirs(self, race: Race) -> Command:
        source = self._folder / race.peer_input if race.peer_input else self._plain_input(race)
        if race.peer == ITSELF:
            return build(source, self._peer_output)
        shutil.rmtree(self._peer_output, ignore_errors=True)
        return [self._peers_python, HERE / "peers.py", race.peer, source, self._peers_file(race), self._peer_output]

    def _peers_file(self, race: Race) -> str | Path:
        name = self._tokenizer(race)
        if race.tokenizer not in MAKERS_FILES:
            return name if isinstance(name, Path) else hf_hub_download(name, "tokenizer.json")
        # Neither peer reads Meta's file. They get the definition that tokenmill runs, with its short list of merges.
        file = self._folder / race.tokenizer.replace(" ", "-") / "tokenizer.json"
        file.parent.mkdir(exist_ok=True)
        tokenizer = tokenmill.load_tokenizer(name, engine="reference")
        definition = json.loads(tokenizer.reference.definition) | {"post_processor": None}  # which adds a start token
        file.write_text(json.dumps(definition, ensure_ascii=False, separators=(",", ":")), encoding="utf-8")
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _llama_3_template().read_text()}
        config |= {f"{role}_token": token for role, token in tokenizer.roles.items()}
        file.with_name("tokenizer_config.json").write_text(json.dumps(config))
        return file

    def _check_tokens(self, race: Race) -> None:
        ours = tokenmill.load(self._store)
        tokens, ends = self._peer_tokens(race)
        # datatrove adds what the tokenizer's file asks for around a document.
        before, after = {"BERT": (1, 1), "T5": (0, 1)}.get(race.tokenizer, (0, 0))
        starts = np.append(0, ends[:-1])
        if "--sample" in race.flags:
            rows = [ours.origin(index).row - 1 for index in range(len(ours))]
            if not 0.9 < len(rows) / len(ends) / SAMPLED_SHARE < 1.1:
                raise SystemExit(f"{self._store} has {len(rows):,} of {len(ends):,} rows.")
            starts, ends = starts[rows], ends[rows]
        spans = zip(range(len(ours)), starts + before, ends - after, strict=True)
        others = [i for i, start, end in spans if not np.array_equal(ours.tokens(i), tokens[start:end])]
        if race.peer == "datasets" and len(others) == ours.statistics["samples_with_special_token_strings"]:
            return  # a marker typed in a message stays text; see docs/chat.md
        if others and (race.peer != "datatrove" or race.tokenizer in MAKERS_FILES):
            raise SystemExit(f"Sample {others[0]} of {self._store} differs from {race.peer}'s in {self._peer_output}.")
        if others:
            self._check_with_transformers(race, others)

    def _peer_tokens(self, race: Race) -> tuple[np.ndarray, np.ndarray]:
        folder, peer = self._peer_output, race.peer
        if peer == "datatrove":
            files = sorted(folder.glob("*.ds"))
            lengths = np.concatenate([np.diff(np.fromfile(f"{file}.index", np.int64), prepend=0) for file in files])
            dtype = np.uint32 if race.tokenizer in MAKERS_FILES else np.uint16  # by the size of the vocabulary
            return np.concatenate([np.fromfile(file, dtype) for file in files]), lengths.cumsum()
        lengths = np.fromfile(folder / "lengths", np.int32 if peer == ITSELF else np.int64)
        return np.asarray(np.memmap(folder / "text", np.int32, "r")), lengths.cumsum()

    def _check_with_transformers(self, race: Race, samples: list[int]) -> None:
        """datatrove parses special tokens' strings, and breaks T5's ties otherwise. The reference decides."""
        from transformers import AutoTokenizer

        reference, ours = AutoTokenizer.from_pretrained(self._tokenizer(race)), tokenmill.load(self._store)
        rows = self._plain_input(race).read_bytes().splitlines()
        for index in samples:
            text = json.loads(rows[index])["text"]
            if race.tokenizer == "T5" and any(token in text for token in reference.all_special_tokens):
                continue  # the one departure; see docs/tokenizers.md
            expected = reference(text, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids
            if ours.tokens(index).tolist() != expected:
                raise SystemExit(f"Sample {index} of {self._store} differs from the reference.")
