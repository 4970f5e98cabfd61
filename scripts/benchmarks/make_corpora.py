"""Builds Pile-shaped corpora of real text from Debian's documentation packages. It installs none of them.

mixed.jsonl   documents of a few KB: mostly English, some German, French and Chinese
short.jsonl   the same text cut into paragraphs, where the cost of a row shows
big.jsonl     mixed.jsonl eight times over, reshuffled; the repeats flatter any tokenizer with a cache
new.jsonl     mixed.jsonl four times over, with so many letters replaced that it never repeats
"""

import gzip
import json
import random
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from tokenmill.core.columns import Column, column_of_texts, texts_in
from tokenmill.workers.inputs.chunks import zstd

DOCUMENT_CHARS = 4000
BIG_COPIES, NEW_COPIES = 8, 4
EMBEDDING_SIZE = 768

# Package, files in it, and a source. The names are the Pile's, so that its rules fire; they describe nothing.
PACKAGES = [
    ("dict-gcide", "usr/share/dictd/*.dict.dz", "Pile-CC"),
    ("dict-wn", "usr/share/dictd/*.dict.dz", "OpenWebText2"),
    ("dict-foldoc", "usr/share/dictd/*.dict.dz", "Wikipedia (en)"),
    ("linux-doc-6.1", "usr/share/doc/*/html/_sources/**/*.txt", "Books3"),
    ("python3.11-doc", "usr/share/doc/*/html/_sources/**/*.txt", "ArXiv"),
    ("perl-doc", "usr/share/perl/*/pod/*.pod", "Github"),
    ("manpages-de", "usr/share/man/de/*/*.gz", "Pile-CC"),
    ("manpages-fr", "usr/share/man/fr/*/*.gz", "EuroParl"),
    ("manpages-zh", "usr/share/man/zh_CN/*/*.gz", "Pile-CC"),
    ("fortunes-zh", "usr/share/games/fortunes/chinese", "Pile-CC"),
]


def make_corpora(folder: Path) -> None:
    if (folder / "big.jsonl").exists():
        return
    print(f"Building the corpora in {folder} ...", flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    rows = [(text, source) for package, pattern, source in PACKAGES for text in package_documents(package, pattern)]
    paragraphs = [(paragraph, source) for text, source in rows for paragraph in text.split("\n\n") if paragraph.strip()]
    write(folder / "mixed.jsonl", rows)
    write(folder / "short.jsonl", paragraphs)
    write(folder / "big.jsonl", rows, BIG_COPIES)


def with_new_words(original: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the bytes over and over, each time with one letter in 25 replaced: a fifth of the words are new."""
    draw = np.random.default_rng(0)
    letters = np.flatnonzero((original >= ord("a")) & (original <= ord("z"))).astype(np.int32)
    while True:
        text, chosen = original.copy(), np.sort(draw.integers(len(letters), size=len(letters) // 25))
        text[letters[chosen]] = draw.integers(ord("a"), ord("z") + 1, len(chosen), np.uint8)
        yield text


def make_new_text(folder: Path) -> None:
    if not (folder / "new.jsonl").exists():
        data, lengths = column_of_texts(_texts_of_mixed(folder))
        copies = (texts_in(Column(copy, lengths)) for copy in islice(with_new_words(data), NEW_COPIES))
        write(folder / "new.jsonl", [(text, "Pile-CC") for copy in copies for text in copy])


def _texts_of_mixed(folder: Path) -> list[str]:
    return [json.loads(row)["text"] for row in (folder / "mixed.jsonl").read_bytes().splitlines()]


def make_encodings(folder: Path) -> None:
    """`mixed` compressed and as Parquet, each with its tool's default settings; and with other columns."""
    if not (folder / "mixed.parquet").exists():
        data = (folder / "mixed.jsonl").read_bytes()
        (folder / "mixed.jsonl.gz").write_bytes(gzip.compress(data, compresslevel=6))
        (folder / "mixed.jsonl.zst").write_bytes(zstd.compress(data))
        pq.write_table(pa.Table.from_pylist(list(map(json.loads, data.splitlines()))), folder / "mixed.parquet", 1000)
    if not (folder / "mixed.embedded.parquet").exists():
        table = pq.read_table(folder / "mixed.parquet")
        values = np.random.default_rng(0).random(len(table) * EMBEDDING_SIZE, np.float32)
        table = table.append_column("embedding", pa.FixedSizeListArray.from_arrays(values, EMBEDDING_SIZE))
        pq.write_table(table, folder / "mixed.embedded.parquet", 1000)
    if not (folder / "mixed.fineweb" / "1.parquet").exists():
        table = _with_fineweb_columns(pq.read_table(folder / "mixed.parquet")["text"])
        (folder / "mixed.fineweb").mkdir(exist_ok=True)
        for number, half in enumerate([table[: len(table) // 2], table[len(table) // 2 :]]):
            pq.write_table(half, folder / "mixed.fineweb" / f"{number}.parquet", 1000)


def _with_fineweb_columns(texts: pa.ChunkedArray) -> pa.Table:
    """FineWeb's nine columns, with made-up values of about the real sizes."""
    draw, rows = random.Random(0), range(len(texts))
    crawl = "CC-MAIN-2024-10"
    return pa.table(
        {
            "text": texts,
            "id": [f"<urn:uuid:{uuid.UUID(bytes=draw.randbytes(16))}>" for _ in rows],
            "dump": [crawl] * len(rows),
            "url": [f"https://{draw.randbytes(6).hex()}.example/{draw.randbytes(24).hex()}" for _ in rows],
            "date": [f"2024-02-{draw.randint(10, 29)}T{draw.randint(10, 23)}:{draw.randint(10, 59)}:00Z" for _ in rows],
            "file_path": [f"s3://crawl-data/{crawl}/segments/warc/{row // 100:090}.warc.gz" for row in rows],
            "language": ["en"] * len(rows),
            "language_score": [draw.uniform(0.65, 1) for _ in rows],
            "token_count": [draw.randint(50, 3000) for _ in rows],
        }
    )


def llama_style_model(folder: Path) -> Path:
    """A SentencePiece model with Llama 2's settings, trained on a tenth of `mixed`."""
    if not (folder / "llama.model").exists():
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(line for text in _texts_of_mixed(folder)[::10] for line in text.split("\n")),
            model_prefix=folder / "llama",
            model_type="bpe",
            vocab_size=32_000,
            character_coverage=0.99995,
            byte_fallback=True,
            split_digits=True,
            allow_whitespace_only_pieces=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    return folder / "llama.model"


def gemma_style_model(folder: Path) -> Path:
    """A tokenizer.json of Gemma 3's form and size, trained on half of `mixed`."""
    if not (path := folder / "gemma.json").exists():
        space, special = "\u2581", ["<pad>", "<eos>", "<bos>", "<unk>"]
        learner = Tokenizer(models.BPE())
        learner.normalizer = normalizers.Replace(" ", space)
        words = rf"{space}?\p{{L}}+|\p{{N}}|{space}?[^{space}\s\p{{L}}\p{{N}}]+|{space}{{1,31}}(?![^{space}])|\s"
        learner.pre_tokenizer = pre_tokenizers.Split(Regex(words), "isolated")
        reserved = [*special, *(f"<0x{byte:02X}>" for byte in range(256))]
        trainer = trainers.BpeTrainer(vocab_size=1 << 18, special_tokens=reserved, show_progress=False)
        learner.train_from_iterator(_texts_of_mixed(folder)[::2], trainer)
        learned = json.loads(learner.to_str())["model"]
        vocabulary = learned["vocab"] | {f">{space}</": len(learned["vocab"])}  # its one token that crosses a space
        merges = [*map(tuple, learned["merges"]), (">", f"{space}</")]
        model = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
        model.normalizer, model.pre_tokenizer = learner.normalizer, pre_tokenizers.Split(" ", "merged_with_previous")
        model.add_special_tokens(special)
        runs = [character * size for character in "\n\t" for size in range(1, 32)]
        model.add_tokens([AddedToken(token, normalized=False) for token in [*runs, "<b>", "</b>", "<td>", "</td>"]])
        model.save(str(path), pretty=False)
    return path


def package_documents(package: str, pattern: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as work:
        if subprocess.run(["apt-get", "download", "-qq", package], cwd=work, capture_output=True).returncode:
            raise SystemExit(f"Cannot download {package}. The corpora need Debian 12, after `apt-get update`.")
        subprocess.run(["dpkg", "-x", next(Path(work).glob("*.deb")), work], check=True)
        for path in sorted(Path(work).glob(pattern)):
            if path.is_file() and not path.is_symlink():
                data = gzip.decompress(path.read_bytes()) if path.suffix in (".gz", ".dz") else path.read_bytes()
                yield from filter(str.strip, documents(data.decode(errors="ignore")))


def documents(text: str) -> Iterator[str]:
    """Cut at the first paragraph break after every DOCUMENT_CHARS characters."""
    start = 0
    while start < len(text):
        paragraph_break = text.find("\n\n", start + DOCUMENT_CHARS, start + 8 * DOCUMENT_CHARS)
        end = paragraph_break + 2 if paragraph_break > 0 else start + DOCUMENT_CHARS
        yield text[start:end]
        start = end


def write(path: Path, rows: list[tuple[str, str]], copies: int = 1) -> None:
    lines = [
        json.dumps({"text": text, "meta": {"pile_set_name": source}}, ensure_ascii=False) + "\n"
        for text, source in rows
    ]
    partial = path.with_suffix(".partial")
    with partial.open("w", encoding="utf-8") as file:
        for copy in range(copies):
            random.Random(copy).shuffle(lines)
            file.writelines(lines)
    partial.replace(path)


def make_completions(folder: Path, count: int = 200_000) -> None:
    """A paragraph of `short` as the prompt, and the next two as its completion."""
    if (folder / "completion.jsonl").exists():
        return
    with (folder / "short.jsonl").open("rb") as file:
        paragraphs = (json.loads(line)["text"] for line in file)
        rows = [
            {"prompt": next(paragraphs), "completion": f"\n{next(paragraphs)}\n{next(paragraphs)}"}
            for _ in range(count)
        ]
    lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    (folder / "completion.jsonl").write_text("".join(lines), encoding="utf-8")


def make_conversations(folder: Path, count: int = 100_000) -> None:
    """One to three exchanges each, and now and then a system turn. Every turn is a paragraph of `short`."""
    if (folder / "chat.jsonl").exists():
        return
    draw, lines = random.Random(0), []
    with (folder / "short.jsonl").open("rb") as file:
        paragraphs = (json.loads(line)["text"] for line in file)
        for _ in range(count):
            roles = ["system"] * (draw.random() < 0.3) + ["user", "assistant"] * draw.randint(1, 3)
            messages = [{"role": role, "content": next(paragraphs)} for role in roles]
            lines.append(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")
    (folder / "chat.jsonl").write_text("".join(lines), encoding="utf-8")
