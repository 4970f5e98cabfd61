"""Folders that lack a configuration, or whose configuration leads transformers astray."""

import json
import re
import shutil

import numpy as np
import pytest
import sentencepiece
import tokenizers
from helpers import ENGLISH, GERMAN, SMOL, documents, random_texts, run
from makers import shipped
from tokenizers import Regex, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

import tokenmill

TEXT = f"{ENGLISH}\n  12 磨坊 {GERMAN}"


def byte_level(*splits):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre.Sequence([*splits, pre.ByteLevel(add_prefix_space=False, use_regex=not splits)])
    backend.decoder = decoders.ByteLevel()
    alphabet, special = pre.ByteLevel.alphabet(), ["<|endoftext|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    backend.train_from_iterator([TEXT, *random_texts(50)], trainer)
    return backend


class TestTheModelsOwnFile:
    @pytest.fixture
    def loaded_as(self, tmp_path, monkeypatch):
        """Saves a model, of which `AutoTokenizer` makes something else: no real class does in every version."""
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        def loaded_as(**changes):
            backend = byte_level()
            backend.save(str(tmp_path / "tokenizer.json"))
            (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
            for stage, step in changes.items():
                setattr(backend, stage, step)
            live = PreTrainedTokenizerFast(tokenizer_object=backend)
            monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *_, **__: live)
            return backend

        return loaded_as

    @pytest.mark.parametrize(
        "changes",
        [
            {"pre_tokenizer": pre.Metaspace(split=False)},  # what transformers 5.3 does to DeepSeek V3
            {"normalizer": normalizers.Replace(" ", "")},
            {"normalizer": normalizers.Replace(Regex(r"\p{Han}"), "")},
        ],
    )
    def test_decides_the_ids_also_from_the_cache(self, changes, loaded_as, tmp_path):
        loaded_as(**changes)
        for _ in range(2):
            assert tokenmill.load_tokenizer(tmp_path).encode(TEXT) == byte_level().encode(TEXT).ids

    def test_smollm2_by_name(self):
        from huggingface_hub import hf_hub_download

        own, text = tokenizers.Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json")), "x =\n    1  2"
        tokenizer = tokenmill.load_tokenizer(SMOL)
        assert tokenizer.encode(text) == own.encode(text).ids and tokenizer.roles["eos"] == "<|im_end|>"

    def test_gets_the_tokens_that_the_configuration_adds(self, tmp_path):
        (backend := byte_level()).save(str(tmp_path / "tokenizer.json"))
        size = backend.get_vocab_size()
        added = {str(size): {"content": "<think>", "special": False}}
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "added_tokens_decoder": added}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        assert tokenmill.load_tokenizer(tmp_path).encode("<think><end>", True) == [size, size + 1]

    @pytest.mark.heavy
    def test_mistrals_folder(self, tmp_path):
        from mistral_common.tokens.tokenizers.tekken import Tekkenizer

        shutil.copy(shipped("mistral_common", "data/tekken_240911.json"), tmp_path / "tekken.json")
        byte_level().save(str(tmp_path / "tokenizer.json"))
        (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
        (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>", "chat_template": "{{ 1 }}"}')
        tokenizer = tokenmill.load_tokenizer(tmp_path)
        assert tokenizer.encode(TEXT) == Tekkenizer.from_file(tmp_path / "tekken.json").encode(TEXT, False, False)
        assert (tokenizer.roles["eos"], tokenizer.chat_template) == ("</s>", "{{ 1 }}")


def test_a_vocabulary_and_its_merges(tmp_path):
    backend = byte_level()
    backend.model.save(str(tmp_path))
    tokenizer = tokenmill.load_tokenizer(tmp_path)
    assert tokenizer.encode(TEXT) == backend.encode(TEXT).ids
    assert tokenizer.DecodeIds(tokenizer.encode(TEXT)) == TEXT
    assert tokenizer.encode("<|endoftext|>", True) == [0] != tokenizer.encode("<|endoftext|>")
    assert tokenizer.roles["eos"] == "<|endoftext|>"
    byte_level(pre.Split(Regex(r".{1,9}"), "isolated")).model.save(str(tmp_path))
    with pytest.raises(tokenmill.TokenmillError, match=r"Add the model's tokenizer\.json"):
        tokenmill.load_tokenizer(tmp_path)


@pytest.mark.heavy
def test_megatrons_two_files_are_gpt2(auto_tokenizer, gpt2, tmp_path):
    auto_tokenizer("gpt2").backend_tokenizer.model.save(str(tmp_path), "gpt2")
    tokenizer = tokenmill.load_tokenizer(tmp_path)
    assert (tokenizer.reference.fingerprint, tokenizer.roles) == (gpt2.reference.fingerprint, gpt2.roles)


def test_a_lone_word_list_says_what_to_add(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\nmill\n##er\n")
    for name in (tmp_path, tmp_path / "vocab.txt"):
        with pytest.raises(tokenmill.TokenmillError, match=r"tokenizer_config\.json") as error:
            tokenmill.load_tokenizer(name)
    (tmp_path / "tokenizer_config.json").write_text(re.search(r"\{.*\}", str(error.value))[0])
    assert tokenmill.load_tokenizer(tmp_path).encode("The Miller") == [5, 6, 7]


def test_a_folder_with_one_file(sentencepiece_model, tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
    byte_level().save(str(tmp_path / "a/tokenizer.json"))
    assert tokenmill.load_tokenizer(tmp_path / "a").encode(TEXT) == byte_level().encode(TEXT).ids
    shutil.copy(sentencepiece_model, tmp_path / "b/tokenizer.model.v3")
    expected = sentencepiece.SentencePieceProcessor(str(sentencepiece_model)).encode(TEXT)
    assert tokenmill.load_tokenizer(tmp_path / "b").encode(TEXT) == expected
    shutil.copy(sentencepiece_model, tmp_path / "b/other.model")
    with pytest.raises(tokenmill.TokenmillError, match=r"several tokenizers: other\.model, tokenizer\.model\.v3"):
        tokenmill.load_tokenizer(tmp_path / "b")


@pytest.mark.heavy
def test_a_folder_with_a_bare_sentencepiece_model_has_its_ids_whatever_transformers_makes_of_it(tmp_path):
    shutil.copy(shipped("mistral_common", "data/tokenizer.model.v1"), tmp_path / "tokenizer.model")
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(TEXT)
    assert tokenmill.load_tokenizer(tmp_path).encode(TEXT) == expected


def test_an_error_of_transformers_ends_with_a_sentence(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"hidden_size": 8}))
    with pytest.raises(tokenmill.TokenmillError) as error:
        tokenmill.load_tokenizer(tmp_path)
    reason, _ = str(error.value).splitlines()
    assert reason.endswith(".")
    assert len(reason) < 700


def test_a_boundary_token_may_be_given_as_an_id(build, encode, tmp_path):
    store, output = build(documents(["the mill"])), tmp_path / "flat.bin"
    export = "export", store.path, "-o", output, "--format", "flat"
    assert 'each sample: " (id 1)' in run(*export, "--bos-token", "0", "--eos-token", "1").stderr
    assert np.fromfile(output, np.uint16).tolist() == [0, *encode("the mill"), 1]
    with pytest.raises(tokenmill.UsageError, match="ids are 0 to 50256"):
        tokenmill.export(store.path, output, format="flat", eos_token=50257)
