"""Every road takes the fast path. How fast that is, the benchmark measures."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import documents, random_texts, write_jsonl

from tokenmill.corpora import DocumentReader, PromptReader
from tokenmill.workers.inputs.pieces import Piece
from tokenmill.workers.tokenizers.references import TokenizersReference
from tokenmill.workers.tokenizers.tokenizer import Tokenizer

ROWS = documents(random_texts(300))


class Documents(DocumentReader):
    def document(self, row):
        return row["text"], "mine"


class Prompted(PromptReader):
    def process_line(self, data, tokenizer, tokenize):
        return [self.process_sample("Say: ", tokenizer, tokenize)], [self.process_sample(data["text"], tokenizer, True)]


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """Gives the number of texts in each call that any process has made to the tokenizer."""

    def logging(real, count):
        def encode(tokenizer, given, *rest):
            with (tmp_path / "calls").open("a") as log:
                print(count(given), file=log)
            return real(tokenizer, given, *rest)

        return encode

    monkeypatch.setattr(Tokenizer, "encode", logging(Tokenizer.encode, lambda _: 1))
    monkeypatch.setattr(Tokenizer, "encode_batch", logging(Tokenizer.encode_batch, lambda texts: len(texts.lengths)))
    return lambda: list(map(int, (tmp_path / "calls").read_text().split()))


@pytest.mark.parametrize(
    ("settings", "texts"),
    [({}, 300), ({"min_tokens": 9, "max_tokens": 30}, 300), ({"corpus": Documents}, 300), ({"corpus": Prompted}, 301)],
    ids=["built in", "filters", "DocumentReader", "process_line"],
)
def test_a_batch_is_encoded_in_one_call(settings, texts, build, calls):
    build(ROWS, **settings)
    assert calls() == [texts]


@pytest.mark.parametrize(("corpus", "source", "prompts"), [("text", "text", 0), (Prompted, "Prompted", 1)])
def test_what_is_sampled_out_is_never_encoded(corpus, source, prompts, build, calls):
    store = build(ROWS, corpus=corpus, sample={source: 0.1})
    assert calls() == [len(store) + prompts] and len(store) < 60


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_usual_row_is_never_parsed_in_python(suffix, build, monkeypatch, tmp_path):
    rows = [{**row, "id": number, "meta": {"site": f"s{number % 3}"}} for number, row in enumerate(ROWS)]
    write_jsonl(tmp_path / "in.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")
    monkeypatch.setattr(Piece, "split", lambda *_: 1 / 0)
    store = build(tmp_path / f"in.{suffix}", where=["id >= 100"], id_key="id", source_key="meta.site")
    assert len(store) == 200


def test_a_known_tokenizer_starts_without_its_reference(build, monkeypatch):
    monkeypatch.setattr(TokenizersReference, "new_backend", None)
    assert len(build(ROWS, tokenizer="gpt2")) == len(ROWS)
