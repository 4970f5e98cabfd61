"""The fast path is taken. How fast it is, the benchmark measures."""

from helpers import documents, random_texts

from tokenmill.workers.tokenizers.fast import Fastokens


def test_the_engine_is_called_once_for_a_batch(build, monkeypatch, tmp_path):
    def encode_batch(engine, texts, parse_special, real=Fastokens.encode_batch):
        with (tmp_path / "calls").open("a") as log:
            print(len(texts), file=log)
        return real(engine, texts, parse_special)

    monkeypatch.setattr(Fastokens, "encode_batch", encode_batch)
    build(documents(random_texts(300)))
    assert (tmp_path / "calls").read_text() == "300\n"
