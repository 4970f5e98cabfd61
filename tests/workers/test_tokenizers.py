import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
from helpers import BERT, BYTE_LEVEL, ROBERTA, T5, documents, mostly_heavy, reference_ids, tokens
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

import tokenmill
from tokenmill.core.resources import default_worker_count
from tokenmill.workers import kernel
from tokenmill.workers.kernel import Encoder
from tokenmill.workers.tokenizers import guard
from tokenmill.workers.tokenizers.guard import Fastokens
from tokenmill.workers.tokenizers.references import pattern_of


@pytest.mark.heavy
@pytest.mark.parametrize("name", [BYTE_LEVEL[2], T5])
def test_a_stores_copy_is_the_tokenizer_that_built_it(name, auto_tokenizer, build):
    copy = tokenmill.load_tokenizer(build([{"text": "a"}], tokenizer=name).tokenizer_path)
    assert copy.encode("-------") == reference_ids(auto_tokenizer(name), "-------")
    assert copy.get_command("eos").Id == auto_tokenizer(name).eos_token_id


@pytest.mark.heavy
def test_a_byte_that_the_vocabulary_lacks(auto_tokenizer, build):
    texts, name = ["before", "he\x04llo", "after"], BYTE_LEVEL[2]
    assert tokens(build(documents(texts), tokenizer=name)) == reference_ids(auto_tokenizer(name), texts)


@pytest.mark.heavy
def test_unigram_ties_break_as_in_the_models_file():
    texts = [f"a {mark * length} b" for mark in "-.=*_" for length in range(1, 60)]
    tokenmill.load_tokenizer(T5)
    cached, own = tokenmill.load_tokenizer(T5), Tokenizer.from_file(hf_hub_download(T5, "tokenizer.json"))
    assert cached.reference.name == "tokenizers"
    assert [cached.encode(text) for text in texts] == [own.encode(text).ids[:-1] for text in texts]


@pytest.mark.parametrize("name", mostly_heavy([*BYTE_LEVEL, BERT, T5]))
def test_a_special_string_stays_text_and_is_counted(name, auto_tokenizer, build):
    reference = auto_tokenizer(name)
    marker = reference.eos_token or reference.sep_token
    rows = [{"text": f"one {marker} two{marker}"}, {"text": "three"}]
    store = build(rows, tokenizer=name)
    assert reference.convert_tokens_to_ids(marker) not in store[0]["tokens"]
    assert store.statistics["special_token_strings"] == 2
    parsed = build(rows, tokenizer=name, special_tokens="parse")
    assert parsed[0]["tokens"] == reference_ids(reference, rows[0]["text"], parse=True)


def test_an_added_token_that_is_not_special_is_always_matched(auto_tokenizer, tmp_path):
    backend = tokenizers.Tokenizer.from_str(auto_tokenizer("gpt2").backend_tokenizer.to_str())
    backend.add_tokens(["<think>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert tokenmill.load_tokenizer(tmp_path / "tokenizer.json").encode("a<think>") == [64, 50257]


@pytest.mark.heavy
def test_truncation_and_padding_in_the_file_are_off(auto_tokenizer, encode, build, tmp_path):
    backend = tokenizers.Tokenizer.from_str(auto_tokenizer("gpt2").backend_tokenizer.to_str())
    backend.enable_truncation(8)
    backend.enable_padding(length=8)
    backend.save(str(tmp_path / "tokenizer.json"))
    texts = ["short", "long " * 50]
    for engine in ("auto", "reference"):
        store = build(documents(texts), tokenizer=tmp_path / "tokenizer.json", engine=engine)
        assert tokens(store) == list(map(encode, texts))
        assert store.manifest["run"]["engine"] == ("kernel" if engine == "auto" else "tokenizers")
    assert store.manifest["tokenizer"]["fingerprint"] == build(documents(texts)).manifest["tokenizer"]["fingerprint"]


@pytest.mark.heavy
def test_a_folder_is_resolved_again_when_its_files_change(auto_tokenizer, tmp_path):
    auto_tokenizer("gpt2").save_pretrained(tmp_path)
    before = tokenmill.load_tokenizer(tmp_path, engine="reference")
    changed = type(auto_tokenizer("gpt2")).from_pretrained(tmp_path)
    changed.add_tokens(["millrace"])
    changed.save_pretrained(tmp_path)
    after = tokenmill.load_tokenizer(tmp_path, engine="reference")
    assert after.encode("millrace") == [50257] != before.encode("millrace")
    assert after.reference.fingerprint != before.reference.fingerprint


def test_a_tokenizer_written_in_python(tmp_path, build):
    (tmp_path / "byt5").mkdir()
    (tmp_path / "byt5/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "ByT5Tokenizer"}))
    assert tokens(build([{"text": "hé"}], tokenizer=tmp_path / "byt5")) == [[byte + 3 for byte in "hé".encode()]]


def test_a_known_tokenizer_loads_without_transformers(gpt2):
    script = "import sys, tokenmill; tokenmill.load_tokenizer('gpt2'); assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_any_object_with_encode_as_ids(build):
    class Letters:
        def EncodeAsIds(self, text):
            self.tokenization = list(map(ord, text))
            return self

    store = build([{"text": "abc"}], tokenizer=Letters())
    assert tokens(store) == [[97, 98, 99]]
    assert store.manifest["tokenizer"]["vocab_size"] == 100


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt2", [50256, 50256, 50261, 50259, 50260, 50262, 50257, 50258, 50263, 50264, 50265]),
        (ROBERTA, [2, 2, 2, 0, 50264, 3, 50265, 50266, 50267, 50268, 50269]),
        (BERT, [0, 0, 102, 101, 103, 100, 30522, 30523, 30524, 30525, 30526]),
    ],
)
def test_commands_have_glms_ids(name, expected, auto_tokenizer, tmp_path):
    names = ["pad", "eos", "sep", "ENC", "MASK", "unk", "sop", "eop", "gMASK", "sMASK", "dBLOCK"]
    auto_tokenizer(name).backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    for source in (name, tmp_path / "tokenizer.json"):
        tokenizer = tokenmill.load_tokenizer(source, engine="reference")
        assert [tokenizer.get_command(command).Id for command in names] == expected
    with pytest.raises(KeyError):
        tokenizer.get_command("nothing")


def test_an_objects_commands_are_its_boundary_tokens(build, tmp_path):
    class Letters:
        def EncodeAsIds(self, text):
            return SimpleNamespace(tokenization=list(map(ord, text)))

        def get_command(self, name):
            return SimpleNamespace(Id={"eos": 70_000, "ENC": 300}[name])

    store = build([{"text": "abc"}], tokenizer=Letters())
    tokenmill.export(store.path, tmp_path / "flat.bin", format="flat", bos=True, eos=True, quiet=True)
    assert np.fromfile(tmp_path / "flat.bin", np.uint32).tolist() == [300, 97, 98, 99, 70_000]


def test_the_rest_of_glms_protocol(gpt2):
    assert gpt2.DecodeIds([15496, 50260, 995, 50258]) == "Hello[MASK] world<|endofpiece|>"
    assert gpt2.IdToToken(15496) == "Hello"
    assert list(map(gpt2.TokenToId, ["Hello", "[MASK]", gpt2.get_command("eop")])) == [15496, 50260, 50258]
    with pytest.raises(KeyError):
        gpt2.TokenToId("no such token")
    assert gpt2("hello", process_fn=str.title).tokenization == [15496]
    assert pickle.loads(pickle.dumps(gpt2)).encode("Hello") == [15496]


def test_what_is_no_tokenizer_is_refused(tmp_path, auto_tokenizer):
    (tmp_path / "vocab.json").write_text("{}")
    (tmp_path / "notes.model").write_text("notes")
    (tmp_path / "empty.model").touch()
    for name in ("vocab.json", "notes.model", "empty.model", "missing.json", "."):
        with pytest.raises(tokenmill.TokenmillError, match="-t"):
            tokenmill.load_tokenizer(tmp_path / name)
    shutil.rmtree(tmp_path)
    tmp_path.mkdir()
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(tokenmill.TokenmillError, match="-t"):
        tokenmill.load_tokenizer(tmp_path)


@given(st.lists(st.text("<|a.]", min_size=1, max_size=4), max_size=8), st.text("<|a.]"))
def test_the_longest_special_token_is_matched(special, text):
    flat = "|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)"
    assert pattern_of(special).split(text) == re.split(f"({flat})", text)


def test_the_default_worker_count_allows_for_a_large_vocabulary(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    (tmp_path / "cgroup").write_text("0::/")
    (tmp_path / "memory.max").write_text(str(1200 << 20))  # four workers with Gemma were seen to take 1,302 MB
    counts = [default_worker_count(tmp_path / "cgroup", tmp_path, vocab_size=size) for size in (0, 50_257, 262_145)]
    assert counts == [4, 4, 2]
    assert default_worker_count(tmp_path / "cgroup", tmp_path, classifiers=1) == 3


class TestGuard:
    @pytest.fixture
    def break_engine(self, monkeypatch):
        """Makes the engines drop a character."""

        def break_on(character, engines=(Encoder, Fastokens)):
            for engine in engines:

                def encode(self, text, parse_special, real=engine.encode):
                    real(self, text, parse_special)  # which may refuse
                    return real(self, text.replace(character, ""), parse_special)

                monkeypatch.setattr(engine, "encode", encode)

        return break_on

    def test_an_engine_that_fails_the_probe_is_not_used(self, break_engine, encode):
        break_engine("\u0301", [Encoder])
        assert tokenmill.load_tokenizer("gpt2").engine.name == "fastokens"
        break_engine("\u0301", [Fastokens])
        tokenizer = tokenmill.load_tokenizer("gpt2")
        assert "other ids" in tokenizer.why_not_fast
        assert tokenizer.encode("e\u0301") == encode("e\u0301")

    def test_fastokens_leaves_an_unassigned_code_point_to_the_reference(self, break_engine, encode, build, monkeypatch):
        monkeypatch.setattr(kernel, "IS_BUILT", False)
        break_engine("\u088f")
        texts = ["plain", "a\u088f's", "café"]
        assert tokens(build(documents(texts), tokenizer="gpt2")) == list(map(encode, texts))
        assert tokenmill.load_tokenizer("gpt2").why_not_fast is None  # so the probe did not catch it

    @pytest.mark.parametrize("workers", [0, 2])
    def test_a_spot_check_stops_the_run(self, workers, break_engine, build, tmp_path):
        break_engine("磨")
        rows = documents(["The 磨坊 turns. " * 100] * (guard.BYTES_BEFORE_FIRST_SPOT_CHECK // 500))
        with pytest.raises(tokenmill.TokenmillError, match="--engine reference"):
            build(rows, tokenizer="gpt2", workers=workers, output=tmp_path / "out")
        assert not (tmp_path / "out/manifest.json").exists()


@pytest.mark.heavy
def test_a_long_text_encoded_before_the_fork_does_not_hang_the_workers(auto_tokenizer, build, tmp_path):
    backend = tokenizers.Tokenizer.from_str(auto_tokenizer("gpt2").backend_tokenizer.to_str())
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r" ?[a-z]{1,7}|\s+(?!\S)|."), "isolated")
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, byte_level])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer, text = tokenmill.load_tokenizer(tmp_path / "tokenizer.json"), "the millwheel turns " * 10_000
    assert tokenizer.engine.name == "fastokens"
    assert (
        tokenizer.encode(text) == build([{"text": text}], tokenizer=tokenizer)[0]["tokens"] == backend.encode(text).ids
    )
