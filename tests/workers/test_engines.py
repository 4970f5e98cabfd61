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
from helpers import ROOT, documents, mostly_heavy, random_texts, run, sample_file, tokens
from tokenizers import Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

import tokenmill
from tokenmill.workers.tokenizers import word_cache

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
FRAGMENTS = [
    *"the mill Mill WHEEL millwheel 's 'LL 1 2024 . , ( / -- ------- = é 中 磨坊 。 かな Жук हिन्दी 🙂 𠀀 ſ İ ﬁ".split(),  # noqa: SIM905
    *[" ", " ", " ", "  ", " " * 15, "\n", "\r\n", "\r", "\t", "\0", "\xa0", "\u3000", "\u200d", "\u2581"],
    *["\u0301", "\u0323", "\u0338", "\u0340", "\u0600", "<s>", "</s>", "[SEP]", "<think>", "<0x41>", "x" * 16],
]


def hard_texts(count, seed):
    draw = random.Random(seed)

    def part():
        return draw.choice(FRAGMENTS) if draw.random() < 0.97 else chr(draw.randrange(0xD800))

    return ["".join(part() for _ in range(draw.randint(1, 40))) for _ in range(count)]


PROSE = "".join(topics.values())[:50_000].split("\n\n")  # from Python's own manual
TRAINING = [*PROSE, *hard_texts(300, seed=1)]
TEXTS = [*hard_texts(1500, seed=2), *filter(None, PROSE), " ".join(PROSE)]


@pytest.fixture
def check(build, small_pieces):
    """Holds a tokenizer to `reference(text, parse_special)`: in batches in the workers, and text by text."""

    def check(path, engine, reference, texts=TEXTS):
        tokenizer = tokenmill.load_tokenizer(path)
        assert (tokenizer.engine.name, tokenizer.why_not_fast) == (engine, None)
        assert tokens(build(documents(texts), tokenizer=tokenizer)) == [
            ids for text in texts if (ids := reference(text, False))
        ]
        parsed = build(documents(texts[:500]), tokenizer=tokenizer, special_tokens="parse")
        assert tokens(parsed) == [ids for text in texts[:500] if (ids := reference(text, True))]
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
    check(saved(backend, tmp_path), "fastokens", ids_of(backend))


@pytest.mark.heavy
@pytest.mark.parametrize("name", TODAYS_MODELS)
def test_todays_models_on_every_character(name, build, tmp_path):
    backend = todays_model(name)
    characters = [char for char in map(chr, range(sys.maxunicode + 1)) if category(char) not in ("Cn", "Co", "Cs")]
    contexts = [f"a{char}'S{char}A {char}1{char}  \n'{char}\u0301\u0323" for char in characters]
    texts = ["".join(contexts[start : start + 8]) for start in range(0, len(contexts), 8)]
    store = build(documents(texts), tokenizer=saved(backend, tmp_path))
    assert store.manifest["run"]["engine"] == "fastokens"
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
    ],
    ids=["default", "Llama 2", "Gemma", "mixed scripts"],
)
def test_sentencepiece_bpe(settings, check, tmp_path):
    path = train_sentencepiece(tmp_path, **settings)
    check(path, "fastokens", sentencepiece_ids(path))


@pytest.mark.heavy
def test_mistrals_own_model(check):
    path = sample_file("tokenizer/tokenizer.model")
    runs = [f"{before}{' ' * n}{after}" for n in range(1, 100) for before in ("", "a") for after in ("", "a", "1")]
    check(path, "fastokens", sentencepiece_ids(path), TEXTS + runs)


@pytest.mark.heavy
@pytest.mark.parametrize("form", mostly_heavy(["first", "always", "legacy", "Gemma"]))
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
    backend = Tokenizer(models.BPE(learned["vocab"], merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    if form == "legacy":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    elif form == "Gemma":
        backend.normalizer = normalizers.Replace(" ", "\u2581")
        backend.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    else:
        backend.pre_tokenizer = pre.Metaspace(prepend_scheme=form, split=False)
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens(["<think>"])
    check(saved(backend, tmp_path), "fastokens", ids_of(backend))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name", mostly_heavy(["google-bert/bert-base-uncased", "google-bert/bert-base-cased", "google-t5/t5-small"])
)
def test_the_word_cache(name, auto_tokenizer, check):
    live = auto_tokenizer(name)

    def reference(text, parse_special):
        return live(text, add_special_tokens=False, split_special_tokens=not parse_special, verbose=False).input_ids

    check(name, "word cache", reference, [text for text in TEXTS if "</s>" not in text or "bert" in name])


@pytest.mark.heavy
def test_a_word_cache_that_is_always_full(auto_tokenizer, check, monkeypatch, tmp_path):
    monkeypatch.setattr(word_cache, "MAX_CACHED_IDS", 3000)
    monkeypatch.setattr(word_cache, "MAX_DICT_BYTES", 20_000)
    monkeypatch.setattr(word_cache, "MAX_SLOT_BITS", 8)
    backend = Tokenizer.from_str(auto_tokenizer("google-bert/bert-base-uncased").backend_tokenizer.to_str())
    backend.add_tokens(["<think>", "l.w"])
    check(saved(backend, tmp_path), "word cache", ids_of(backend))


def test_the_word_cache_from_threads(auto_tokenizer):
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


def test_a_damaged_cache_entry_is_made_again(check, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    tokenmill.load_tokenizer(path := train_sentencepiece(tmp_path))
    (entry,) = (tmp_path / "cache/tokenizers").iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"fallbacks", b"fallbackr"))
    check(path, "fastokens", sentencepiece_ids(path), TEXTS[:20])


@pytest.mark.parametrize(
    ("settings", "why"),
    [({"model_type": "unigram"}, "not BPE with byte fallback"), ({"split_by_whitespace": False}, "across words")],
)
def test_the_first_line_says_why_the_reference_runs(settings, why, tmp_path):
    path = train_sentencepiece(tmp_path, **settings)
    process = run("build", ROOT / "examples/corpus.jsonl", "-o", tmp_path / "out", "-t", path)
    first_line = process.stderr.splitlines()[0]
    assert "runs on the reference, sentencepiece" in first_line and why in first_line


@pytest.mark.heavy
def test_the_head_start_is_dropped_when_the_file_has_changed(tmp_path):
    for name in ("Llama 3", "Llama 3", "Qwen"):
        backend, store = todays_model(name), tmp_path / "out"
        (tmp_path / "in.txt").write_text(text := "In 2024, cafe\u0301s")
        run("build", tmp_path / "in.txt", "-o", store, "-t", saved(backend, tmp_path), "--overwrite")
        assert tokens(tokenmill.load(store)) == [backend.encode(text).ids]
        assert tokenmill.load(store).manifest["run"]["engine"] == "fastokens"
