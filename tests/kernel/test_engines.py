"""Tokenizers of every shape that a fast engine takes, against their references."""

import io
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from unicodedata import category

import pytest
import sentencepiece
from helpers import BERT, BYTE_LEVEL, ROOT, T5, documents, mostly_heavy, random_texts, run, sample_file, tokens
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

import tokenmill
from tokenmill.core.columns import column_of_texts
from tokenmill.workers import kernel

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA_3 = CONTRACTION + "|" + LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
GPT_OSS = f"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?|"
GPT_OSS += r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|"
    " ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
# Patterns, normalizer and ignore_merges.
TODAYS_MODELS = {
    "Llama 3": ([LLAMA_3], None, True),
    "Qwen": ([LLAMA_3.replace("{1,3}", "")], normalizers.NFC(), False),
    "DeepSeek": (DEEPSEEK, normalizers.Sequence([]), False),
    "GPT-OSS": ([GPT_OSS], None, True),
}
UNIGRAM_AND_WORD_PIECE = [
    BERT,
    "google-bert/bert-base-cased",
    T5,
    "google/flan-t5-small",
    "FacebookAI/xlm-roberta-base",
]
FRAGMENTS = [
    *"the mill Mill WHEEL millwheel 's 'LL 1 2024 . , ( / -- ------- = é 中 磨坊 。 かな Жук हिन्दी 🙂 𠀀 ſ İ ﬁ".split(),  # noqa: SIM905
    *[" ", " ", " ", "  ", " " * 15, "\n", "\r\n", "\r", "\t", "\0", "\xa0", "\u3000", "\u200d", "\u2581"],
    *["\u0301", "\u0323", "\u0338", "\u0340", "\u0600", "<s>", "</s>", "[SEP]", "<think>", "<0x41>", "> </", "x" * 16],
]


def hard_texts(count, seed):
    draw = random.Random(seed)

    def part():
        return draw.choice(FRAGMENTS) if draw.random() < 0.97 else chr(draw.randrange(0xD800))

    return ["".join(part() for _ in range(draw.randint(1, 40))) for _ in range(count)]


PROSE = "".join(topics.values())[:50_000].split("\n\n")  # from Python's own manual
TRAINING = [*PROSE, *hard_texts(300, seed=1)]
TEXTS = [*hard_texts(1500, seed=2), *filter(None, PROSE), " ".join(PROSE)]
LONG_WORDS = [(word * size)[:size] for word in ("a", " ", "-", "中é", "millwheel", "\n\t") for size in range(90, 140)]


@pytest.fixture
def check(build, small_pieces, monkeypatch):
    """Holds a tokenizer to `reference(text, parse_special)`: in the workers, and text by text on the portable path."""

    def check(path, engine, reference, texts=TEXTS):
        tokenizer = tokenmill.load_tokenizer(path)
        assert (tokenizer.engine.name, tokenizer.why_not_fast) == (engine, None)
        assert tokens(build(documents(texts), tokenizer=tokenizer)) == [
            ids for text in texts if (ids := reference(text, False))
        ]
        parsed = build(documents(texts[:500]), tokenizer=tokenizer, special_tokens="parse")
        assert tokens(parsed) == [ids for text in texts[:500] if (ids := reference(text, True))]
        tokenizer = tokenmill.load_tokenizer(path)  # which has met no word yet
        monkeypatch.setattr(kernel, "ALLOWS_AVX2", False)
        for parse in (False, True):
            for text in ["", *texts[:100], *texts[-20:]]:
                assert tokenizer.encode(text, parse) == reference(text, parse), text

    return check


def saved(backend, folder):
    backend.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"


def ids_of(backend):
    def reference(text, parse_special):
        backend.encode_special_tokens = not parse_special
        return backend.encode(text, add_special_tokens=False).ids

    return reference


def todays_model(name):
    patterns, normalizer, ignore_merges = TODAYS_MODELS[name]
    backend = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    backend.normalizer = normalizer
    splits = [pre.Split(Regex(pattern), "isolated") for pattern in patterns]
    backend.pre_tokenizer = pre.Sequence([*splits, pre.ByteLevel(add_prefix_space=False, use_regex=False)])
    trainer = trainers.BpeTrainer(vocab_size=2000, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator(TRAINING, trainer)
    definition = json.loads(backend.to_str())
    del definition["model"]["merges"][-500:]  # leaves tokens that only ignore_merges can reach
    backend = Tokenizer.from_str(json.dumps(definition))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens(["<think>"])
    return backend


@pytest.mark.heavy
@pytest.mark.parametrize("name", TODAYS_MODELS)
def test_todays_models_take_the_fast_path(name, check, tmp_path):
    backend = todays_model(name)
    check(saved(backend, tmp_path), "fastokens" if name == "DeepSeek" else "kernel", ids_of(backend))


@pytest.mark.heavy
@pytest.mark.parametrize("name", TODAYS_MODELS)
def test_todays_models_on_every_character(name, build, tmp_path):
    backend = todays_model(name)
    characters = [char for char in map(chr, range(sys.maxunicode + 1)) if category(char) not in ("Cn", "Co", "Cs")]
    contexts = [f"a{char}'S{char}A {char}1{char}  \n'{char}\u0301\u0323" for char in characters]
    texts = ["".join(contexts[start : start + 8]) for start in range(0, len(contexts), 8)]
    store = build(documents(texts), tokenizer=saved(backend, tmp_path))
    assert store.manifest["run"]["engine"] != "tokenizers"
    assert tokens(store) == [backend.encode(text).ids for text in texts]


def train_sentencepiece(folder, **settings):
    model = io.BytesIO()
    settings = {"model_type": "bpe", "byte_fallback": True, "character_coverage": 0.995, **settings}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TRAINING), model_writer=model, vocab_size=1200, minloglevel=2, **settings
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return folder / "tokenizer.model"


def sentencepiece_ids(path):
    processor = sentencepiece.SentencePieceProcessor(str(path))

    def reference(text, parse_special):
        for marker in ("<s>", "</s>") if parse_special else ():
            before, found, after = text.partition(marker)
            if found:
                return [*reference(before, True), processor.piece_to_id(marker), *reference(after, True)]
        return processor.encode(text)

    return reference


LLAMA_2 = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "split_digits": True}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {**LLAMA_2, "allow_whitespace_only_pieces": True},
        {**LLAMA_2, "add_dummy_prefix": False, "user_defined_symbols": ["<think>", "\u2581\u2581", "--", "---", "\n"]},
        {"split_by_unicode_script": False, "split_by_number": False},
        {"split_by_whitespace": False},
    ],
    ids=["default", "Llama 2", "Gemma", "mixed scripts", "across words"],
)
def test_sentencepiece_bpe(settings, check, tmp_path):
    path = train_sentencepiece(tmp_path, **settings)
    check(path, "kernel", sentencepiece_ids(path))


@pytest.mark.heavy
def test_mistrals_own_model(check):
    path = sample_file("tokenizer/tokenizer.model")
    runs = [f"{before}{' ' * n}{after}" for n in range(1, 100) for before in ("", "a") for after in ("", "a", "1")]
    check(path, "kernel", sentencepiece_ids(path), TEXTS + runs)


@pytest.mark.heavy
@pytest.mark.parametrize("form", mostly_heavy(["first", "always", "never", "split", "legacy", "Gemma"]))
def test_llama_style_as_json(form, check, tmp_path):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre.Metaspace()
    bytes_and_markers = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(
        vocab_size=1200, limit_alphabet=110, special_tokens=bytes_and_markers, show_progress=False
    )
    learner.train_from_iterator(PROSE + random_texts(100), trainer)
    learned = json.loads(learner.to_str())["model"]
    merges = list(map(tuple, learned["merges"]))
    for pair in [("<", "/"), (">", "\u2581"), (">\u2581", "</")]:  # as Gemma has a token that crosses a space
        for token in (*pair, "".join(pair)):
            learned["vocab"].setdefault(token, len(learned["vocab"]))
        merges.append(pair)
    backend = Tokenizer(models.BPE(learned["vocab"], merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    if form == "legacy":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    elif form == "Gemma":
        backend.normalizer = normalizers.Replace(" ", "\u2581")
        backend.pre_tokenizer = pre.Split(" ", "merged_with_previous")
        backend.add_tokens([AddedToken(token, normalized=False) for token in ("\n\n", "\u2581\u2581", "--")])
    elif form == "split":
        backend.pre_tokenizer = pre.Metaspace(prepend_scheme="first")
    else:
        backend.pre_tokenizer = pre.Metaspace(prepend_scheme=form, split=False)
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens(["<think>"])
    check(saved(backend, tmp_path), "kernel", ids_of(backend))


@pytest.mark.heavy
@pytest.mark.parametrize("name", [*UNIGRAM_AND_WORD_PIECE, *BYTE_LEVEL])
def test_public_models_against_their_own_files(name, check):
    own = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    has_departure = isinstance(own.model, models.Unigram)  # for a special token's string; see docs/tokenizers.md
    texts = [text for text in TEXTS if not (has_departure and "s>" in text)]
    check(name, "kernel", ids_of(own), [*texts, *LONG_WORDS])


@pytest.mark.heavy
@pytest.mark.parametrize("name", [*UNIGRAM_AND_WORD_PIECE, "SentencePiece"])
def test_every_code_point_between_spaces(name, tmp_path):
    tokenizer = tokenmill.load_tokenizer(train_sentencepiece(tmp_path, **LLAMA_2) if name == "SentencePiece" else name)
    characters = map(chr, [*range(0xD800), *range(0xE000, sys.maxunicode + 1)])
    contexts = [f"a{c}b {c} .{c}\n{c}\u0301" if category(c) not in ("Cn", "Co") else f" a{c}" for c in characters]
    texts = ["".join(contexts[start : start + 64]) for start in range(0, len(contexts), 64)]
    found = tokenizer.engine.kernel.encode_batch(column_of_texts(texts), False)
    for text, ids in zip(texts, found.items(), strict=True):
        assert ids.tolist() == tokenizer.reference.encode(text, False), text


@pytest.mark.usefixtures("each_cpu")
def test_long_words(gpt2, encode):
    """A quadratic merge would not get through the last of these in the time that a test has."""
    for text in [*LONG_WORDS, "".join(random.Random(0).choices("mill", k=1_000_000))]:
        assert gpt2.encode(text) == encode(text)


@pytest.mark.parametrize("flag", mostly_heavy(["lstrip", "rstrip", "single_word", "normalized"]))
def test_added_tokens_that_overlap_or_depend_on_their_neighbours(flag, check, tmp_path):
    backend = todays_model("Qwen")
    backend.pre_tokenizer = pre.ByteLevel(add_prefix_space=flag == "normalized")
    backend.add_tokens([AddedToken(token, normalized=False) for token in ("s>", "think", "  ", "   ")])
    backend.add_tokens([AddedToken(token, **{flag: True}) for token in ("[SEP]", "mill", "e\u0301")])
    check(saved(backend, tmp_path), "kernel", ids_of(backend))


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["added words", "BPE", "WordLevel"])
def test_models_that_the_reference_runs_once_for_each_word(kind, auto_tokenizer, check, tmp_path):
    if kind == "added words":
        backend = Tokenizer.from_str(auto_tokenizer(BERT).backend_tokenizer.to_str())
        backend.add_tokens(["<think>", "l.w"])
    else:
        backend = Tokenizer(getattr(models, kind)(unk_token="<s>"))
        backend.pre_tokenizer = pre.Whitespace()
        trainer = trainers.BpeTrainer if kind == "BPE" else trainers.WordLevelTrainer
        backend.train_from_iterator(PROSE, trainer(vocab_size=500, special_tokens=["<s>"], show_progress=False))
    check(saved(backend, tmp_path), "kernel", ids_of(backend))


def test_a_tokenizer_that_fails_on_some_texts_still_runs_on_the_others(build, tmp_path):
    backend = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre.Whitespace()
    store = build(documents(["a b", "c", "b"]), tokenizer=saved(backend, tmp_path), max_bad_rows=1)
    assert (tokens(store), store.statistics["rows"]["bad"]) == ([[0, 1], [1]], {"reader_error": 1})


def test_without_the_kernel(build, encode, sentencepiece_model, monkeypatch, capfd):
    monkeypatch.setattr(kernel, "IS_BUILT", False)
    texts = TEXTS[:200]
    assert tokens(build(documents(texts), tokenizer="gpt2", quiet=False)) == list(map(encode, texts))
    first_line = capfd.readouterr().err.splitlines()[0]
    assert "fastokens" in first_line and "install a C compiler" in first_line
    assert tokenmill.load_tokenizer(sentencepiece_model).engine.name == "sentencepiece"


def test_one_tokenizer_in_many_threads(auto_tokenizer):
    name, texts = "google-bert/bert-base-uncased", [text * 20 for text in TEXTS[:300]]
    expected = auto_tokenizer(name)(texts, add_special_tokens=False, split_special_tokens=True).input_ids
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokenmill.load_tokenizer(name).encode, texts)) == expected


@pytest.mark.heavy
def test_an_added_token_that_has_a_space_once_normalized(auto_tokenizer, build, tmp_path):
    backend = Tokenizer.from_str(auto_tokenizer("google-t5/t5-small").backend_tokenizer.to_str())
    backend.add_tokens(["\u2581foo", "mill\u2581race"])
    texts = ["a\nfoo", "a mill race"]
    assert tokens(build(documents(texts), tokenizer=saved(backend, tmp_path))) == [
        ids_of(backend)(text, False) for text in texts
    ]


def test_the_first_line_says_why_the_reference_runs(tmp_path):
    path = train_sentencepiece(tmp_path, model_type="unigram")
    process = run("build", ROOT / "examples/corpus.jsonl", "-o", tmp_path / "out", "-t", path)
    first_line = process.stderr.splitlines()[0]
    assert "runs on the reference, sentencepiece" in first_line and "not BPE with byte fallback" in first_line
