"""The ids are the reference tokenizer's, on any text."""

import sys

import pytest
import sentencepiece
from helpers import BERT, BYTE_LEVEL, T5, documents, mostly_heavy, reference_ids, sample_file, tokens
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenmill

FRAGMENTS = [
    "'s",
    "'LL",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "a",
    "Z",
    "1",
    "2024",
    "-------",
    "é",
    "\u0301",
    "中",
    "<",
    "|>",
]


def unicode_texts(*more_fragments):
    fragments = st.sampled_from([*FRAGMENTS, *more_fragments])
    return st.lists(fragments | st.characters(exclude_categories=["Cs"]), max_size=30).map("".join)


@pytest.mark.parametrize("name", mostly_heavy([*BYTE_LEVEL, BERT, T5]))
def test_ids_equal_the_references_over_all_of_unicode(name, auto_tokenizer):
    reference = auto_tokenizer(name)
    tokenmill.load_tokenizer(name, engine="reference")
    tokenizer = tokenmill.load_tokenizer(name)  # the second time, from the cache
    assert tokenizer.engine.name == "kernel"
    assert len(tokenizer) == tokenizer.num_tokens == len(reference)

    @settings(max_examples=400)
    @given(unicode_texts(*list(reference.get_added_vocab())[:30]))
    def check(text):
        assert tokenizer.encode(text, parse_special_tokens=True) == reference_ids(reference, text, parse=True)
        if name != T5 or not any(token in text for token in reference.all_special_tokens):
            assert tokenizer.EncodeAsIds(text).tokenization == reference_ids(reference, text)

    check()


@pytest.mark.parametrize("step", [97, pytest.param(1, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("name", mostly_heavy(BYTE_LEVEL))
def test_every_code_point_in_context_through_the_workers(name, step, auto_tokenizer, build):
    characters = [chr(point) for point in range(0, sys.maxunicode + 1, step) if not 0xD800 <= point <= 0xDFFF]
    contexts = [f"a{char}'s {char}1{char}  \n{char}\u0301" for char in characters]
    texts = ["".join(contexts[start : start + 32]) for start in range(0, len(contexts), 32)]
    assert tokens(build(documents(texts), tokenizer=name)) == reference_ids(auto_tokenizer(name), texts)


@pytest.mark.parametrize("source", ["trained", "sample"])
def test_sentencepiece(source, sentencepiece_model, build):
    path = sentencepiece_model if source == "trained" else sample_file("tokenizer/tokenizer.model")
    reference, tokenizer = sentencepiece.SentencePieceProcessor(str(path)), tokenmill.load_tokenizer(path)

    @given(unicode_texts("<s>", "</s>", "<unk>"))
    def check(text):
        assert tokenizer.EncodeAsIds(text).tokenization == reference.encode(text)

    check()
    parsed = build([{"text": "<s>the mill</s>wheel"}], tokenizer=path, special_tokens="parse")
    assert tokens(parsed) == [[1, *reference.encode("the mill"), 2, *reference.encode("wheel")]]
    assert tokenizer.get_command("eop").Id == reference.vocab_size() + 7
