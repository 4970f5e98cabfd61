"""The files that Meta, Qwen and Mistral ship, against their makers' own classes."""

import base64
import functools
import json
import pickle
import random
import shutil
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
from helpers import answer, documents, question, run, stock_template, tokens, trained_runs, write_jsonl
from makers import FILES, maker, mistral, shipped, tekken

import tokenmill
from tokenmill.workers.tokenizers.loading import bundle_path, save_bundle

NAMES = [pytest.param(name, marks=() if name == "Llama 3" else pytest.mark.heavy) for name in FILES]
FRAGMENTS = [
    *["I", "don't", "know", "'s", "'S", "'LL", "'Ve", "'ſ", "’s", "'", "HTTPServer", "camelCase", "ǅ", "ʰ", "ß", "İ"],
    *["1", "12", "2024", "1234567", "٣", "²", "Ⅷ", ".", ",", "(", "/", "//", "--", "=" * 9, "_", "$", "<", "[", "|>"],
    *[" ", " ", " ", "  ", " " * 17, "\n", "\n\n", "\r\n", "\r", "\t", "\x0b", "\x1c", "\x85", "\xa0", "\u3000", "\0"],
    *["é", "e\u0301", "\u0323", "\u212b", "ﬁ", "磨坊", "。", "かな", "\u1112\u1161\u11ab", "Жук", "हिन्दी", "ไทย"],
    *["🙂", "\u200d", "𠀀", "\ufeff", "\u1df9", "\U00011935\U00011930", "\u088f", "Việt", " nhiều", ".:.:"],
]
LONG_TEXTS = [
    *(f"a {unit * count}b" for unit in ("x", " ", "\n", "7", "磨", "ab-") for count in (24_999, 25_000, 25_001)),
    "the wheel " + " \t" * 40_000 + "turns" * 11_000,
    "the millwheel turns\n" * 20_000 + "q" * 30_000,
    "a" + "the millwheel turns\n" * 41_000,
]
MISTRAL_3_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}{% if turn.role == 'user' %}[INST] {{ turn.content }}[/INST]"
    "{% else %} {{ turn.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


@functools.cache
def ours(name):
    return tokenmill.load_tokenizer(shipped(*FILES[name]))


def hard_texts(name, count):
    """Fragments, the model's special tokens and its own tokens, which run into each other and so test the merges."""
    draw, tokenizer, special = random.Random(0), ours(name), list(maker(name).special_tokens)
    kinds = [
        lambda: draw.choice(FRAGMENTS),
        lambda: tokenizer.DecodeIds([draw.randrange(len(tokenizer))]).strip(),
        lambda: draw.choice(special[:12]),
        lambda: chr(draw.randrange(0xD800)),
    ]
    return [
        "".join(kind() for kind in draw.choices(kinds, weights, k=draw.randint(1, 30))) + "."
        for weights in ([30, 3, 2, 1], [0, 1, 0, 0])
        for _ in range(count // 2)
    ]


@pytest.mark.parametrize("name", NAMES)
def test_the_ids_are_the_makers(name, build):
    tokenizer, own, texts = ours(name), maker(name), [*hard_texts(name, 2000), *LONG_TEXTS]
    assert (tokenizer.engine.name, len(tokenizer)) == ("kernel", own.size)
    assert tokenizer.reference.special_tokens == own.special_tokens
    assert {token: tokenizer.TokenToId(token) for token in own.special_tokens} == own.special_tokens
    assert tokens(build(documents(texts), tokenizer=tokenizer)) == list(map(own.encode, texts))
    parsed = build(documents(texts[:500]), tokenizer=tokenizer, special_tokens="parse")
    assert tokens(parsed) == [own.encode(text, True) for text in texts[:500]]
    for text in ["", *texts[::10], LONG_TEXTS[2]]:
        assert tokenizer.encode(text) == tokenizer.reference.encode(text, False) == own.encode(text), text


@pytest.mark.heavy
@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_every_token_and_every_code_point(name, engine, build):
    tokenizer = ours(name)
    characters = [chr(point) for point in range(sys.maxunicode + 1) if not 0xD800 <= point <= 0xDFFF]
    characters = [char for char in characters if ord(char) < 0x34000 or unicodedata.category(char) not in ("Cn", "Co")]
    parts = [f"a{char}'s '{char}B{char}1{char}  \n{char}\u0323" for char in characters]
    parts += [f"{word}\n{word}{word}x\n" for word in (tokenizer.DecodeIds([n]) for n in range(len(tokenizer)))]
    texts = [*("".join(parts[start : start + 16]) for start in range(0, len(parts), 16)), *LONG_TEXTS]
    found = tokens(build(documents(texts), tokenizer=tokenizer, engine=engine))
    assert [text for text, ids in zip(texts, found, strict=True) if ids != maker(name).encode(text)] == []


@pytest.mark.heavy
@pytest.mark.parametrize("name", FILES)
def test_a_store_needs_nothing_but_itself(name, build, tmp_path):
    own, folder, texts = maker(name), tmp_path / "model", ["I don't know 磨坊", "x" * 25_003, "And more."]
    folder.mkdir()
    shutil.copy(shipped(*FILES[name]), folder)
    store = build(documents(texts[:2]), tokenizer=folder)
    shutil.rmtree(folder)
    more = write_jsonl(tmp_path / "more.jsonl", documents(texts[2:]))
    store = build(more, tokenizer=store.tokenizer_path, output=store.path, append=True)
    assert tokenmill.verify(store.path, deep=True)
    assert texts[0] in run("show", store.path).stdout
    tokenmill.export(store.path, tmp_path / "flat.bin", format="flat", bos=own.bos is not None, eos=True, quiet=True)
    expected = [token for text in texts for token in (own.bos, *own.encode(text), own.eos) if token is not None]
    assert np.fromfile(tmp_path / "flat.bin", np.uint32).tolist() == expected
    save_bundle(ours(name), tmp_path)
    for copy in (pickle.loads(pickle.dumps(ours(name))), tokenmill.load_tokenizer(bundle_path(ours(name), tmp_path))):
        assert (copy.encode(texts[1]), copy.roles) == (own.encode(texts[1]), ours(name).roles)


@pytest.mark.heavy
def test_a_folder_with_other_line_ends_and_a_configuration_needs_no_heavy_library(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(shipped(*FILES["Llama 4"]).read_bytes().replace(b"\n", b"\r\n"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "chat_template": "{{ 1 }}"}')
    script = f"""
import sys, tokenmill
tokenizer = tokenmill.load_tokenizer({str(tmp_path)!r})
assert (tokenizer.encode("I don't know"), tokenizer.chat_template) == ([53, 5863, 2609], "{{{{ 1 }}}}")
assert not sys.modules.keys() & {{"tiktoken", "transformers"}}
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_a_conversation_with_metas_file(engine, build):
    own, rows = maker("Llama 3"), [{"messages": [question("Mühle?"), answer("It's 磨坊")]}]
    template = stock_template("llama3")
    store = build(rows, corpus="chat", tokenizer=ours("Llama 3"), chat_template=template, engine=engine)
    turn = "<|start_header_id|>{}<|end_header_id|>\n\n{}<|eot_id|>".format
    text = "<|begin_of_text|>" + turn("user", "Mühle?") + turn("assistant", "It's 磨坊")
    assert tokens(store) == [own.encode(text, True)]
    assert trained_runs(store[0]) == [own.encode("It's 磨坊<|eot_id|>", True)]


def test_a_ranks_file_that_is_not_known_is_refused(tmp_path):
    lines = shipped(*FILES["Llama 3"]).read_bytes().splitlines(keepends=True)
    (tmp_path / "tokenizer.model").write_bytes(b"".join(lines[:100_256]))
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    for name in (tmp_path, tmp_path / "tokenizer.model"):
        with pytest.raises(tokenmill.TokenmillError, match=r"neither its pattern.*Give -t the model's tokenizer\.json"):
            tokenmill.load_tokenizer(name)


def test_a_tekken_file_names_its_own_pattern_and_special_tokens(tmp_path):
    ranked = [*(bytes([byte]) for byte in range(256)), b"ll", b"mi", b"mill", b"12", b" mill"]
    file = {
        "config": {
            "pattern": r" ?\p{L}+|\p{N}{1,2}|[\s\S]",
            "default_vocab_size": 266,
            "default_num_special_tokens": 6,
            "version": "v13",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
            for rank, token in enumerate(ranked)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": token, "is_control": True}
            for rank, token in enumerate(["<unk>", "<s>", "</s>", "[THINK]"])
        ],
    }
    path, text = tmp_path / "tekken.json", "<s>mill mills 1212[THINK]<SPECIAL_5>"
    path.write_text(json.dumps(file))
    tokenizer, own = tokenmill.load_tokenizer(tmp_path), tekken(path)
    assert (len(tokenizer), tokenizer.reference.special_tokens) == (own.size, own.special_tokens)
    for parse in (False, True):
        assert tokenizer.encode(text, parse) == own.encode(text, parse)
    for damaged in ({**file, "special_tokens": None}, {**file, "vocab": file["vocab"][1:]}):
        path.write_text(json.dumps(damaged))
        with pytest.raises(tokenmill.TokenmillError, match="not a whole tekken file"):
            tokenmill.load_tokenizer(path)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("file", "template"),
    [
        ("tokenizer.model.v1", None),
        pytest.param("mistral_instruct_tokenizer_240323.model.v3", MISTRAL_3_TEMPLATE, marks=pytest.mark.heavy),
    ],
)
def test_a_conversation_with_mistrals_sentencepiece_model(file, template, build):
    path = shipped("mistral_common", f"data/{file}")
    own = mistral("tokens.tokenizers.mistral").MistralTokenizer.from_file(str(path)).instruct_tokenizer
    kinds, request = mistral("protocol.instruct.messages"), mistral("protocol.instruct.request").InstructRequest
    said = ["Say 𠀀 twice", "Twice: 𠀀 𠀀", " Is </s> an end?\n", "[Yes]"]
    expected = [
        kind(content=text) for kind, text in zip([kinds.UserMessage, kinds.AssistantMessage] * 2, said, strict=True)
    ]
    messages = [kind(text) for kind, text in zip([question, answer] * 2, said, strict=True)]
    rows = [{"messages": messages[:count]} for count in (2, 4)]
    store = build(rows, corpus="chat", tokenizer=path, chat_template=template or stock_template("mistral"))
    assert tokens(store) == [own.encode_instruct(request(messages=expected[:count])).tokens for count in (2, 4)]
    assert trained_runs(store[1]) == [own.tokenizer.encode(text, bos=False, eos=True) for text in said[1::2]]
