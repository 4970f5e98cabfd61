"""The filters, with the built-in corpora that have a say in them."""

import random

import pytest
from helpers import ENGLISH, GERMAN, documents, pile_row, random_texts, tokens
from xxhash import xxh3_64_intdigest

import tokenmill
from tokenmill.corpora import MaskReader, PromptReader
from tokenmill.workers.filters.classifier import Classifier


class TestFilters:
    TEXTS = random_texts(2000, max_words=5)

    def kept(self, build, texts=TEXTS, source="ArXiv", corpus="pile", **settings):
        rows = [pile_row(text, source) for text in texts]
        return tokens(build(rows, corpus=corpus, tokenize=False, **settings))

    @pytest.mark.parametrize("source", ["PubMed Central", "ArXiv", "FreeLaw"])
    def test_pile_keeps_three_tenths(self, build, source):
        assert 520 < len(self.kept(build, source=source)) < 680  # four standard deviations

    def test_the_draw_depends_on_the_seed_and_the_text_alone(self, build):
        kept = self.kept(build)
        assert self.kept(build, self.TEXTS[::-1] * 2, workers=1) == kept[::-1] * 2
        assert self.kept(build, seed=1) != kept

    def test_sample_replaces_a_corpuss_own_rate(self, build):
        assert self.kept(build, sample={"ArXiv": 1}) == self.TEXTS
        assert self.kept(build, source="Github", sample={"Github": 0.3}) == self.kept(build)

    @pytest.mark.heavy
    def test_sample_works_with_any_corpus(self, build):
        assert self.kept(build, corpus="stories", sample={"stories": 0.3}) == self.kept(build)
        rows = [pile_row(text, "ArXiv") for text in self.TEXTS]
        store = build(rows, source_key="meta.pile_set_name", sample={"ArXiv": 0.3})
        assert [self.TEXTS[store.origin(i).row - 1] for i in range(len(store))] == self.kept(build)

    def test_min_tokens_counts_the_prompt(self, build):
        store = build([{"prompt": "a b", "text": "c"}, {"prompt": "", "text": "a b"}], corpus="test", min_tokens=3)
        assert store.lengths.tolist() == [3]
        assert store.statistics["rows"]["dropped"] == {"min_tokens": 1}

    def test_a_cut_sample_keeps_the_hash_of_its_whole_text(self, build):
        store = build(documents(["a b c d"]), max_tokens=2)
        assert (store.lengths.tolist(), store.statistics["text_bytes"]) == ([2], 7)
        assert store.origin(0).hash == xxh3_64_intdigest(b"a b c d")

    @pytest.mark.parametrize("limit", [1, 4, 9])
    def test_max_tokens_cuts_any_mask(self, build, limit):
        class Runs(MaskReader):
            def process_line(self, data, tokenizer, tokenize):
                return [(range(sum(runs)), runs) for runs in data]

        draw = random.Random(0)
        rows = [[draw.choices(range(5), k=draw.randrange(6)) for _ in range(2)] for _ in range(200)]
        masks = [
            [at % 2 for at, run in enumerate(runs) for _ in range(run)] for row in rows for runs in row if any(runs)
        ]
        expected = [mask[:limit] for mask in masks if len(mask) <= limit or any(mask[:limit])]
        store = build(rows, corpus=Runs, max_tokens=limit)
        assert list(store) == [{"tokens": list(range(len(mask))), "loss_masks": mask} for mask in expected]
        assert store.statistics["cut_samples"] == sum(len(mask) > limit and any(mask[:limit]) for mask in masks)
        assert store.statistics["trained_tokens"] == sum(map(sum, expected))

    def test_lang_decodes_a_sample_that_has_lost_its_text(self, build, encode, language_model):
        class Listing(PromptReader):
            def process_line(self, data, tokenizer, tokenize):
                return [[]], [list(self.process_sample(data, tokenizer, tokenize))]

        store = build([GERMAN, ENGLISH], corpus=Listing, lang="en", lang_model=language_model)
        assert tokens(store) == [encode(ENGLISH)]

    def test_a_sample_dropped_from_a_kept_row_is_counted(self, build):
        row = {"title": "", "best_answer": {"content": "y" * 11}, "other_answers": [{"content": "y z " * 100}]}
        statistics = build([row], corpus="zhidao", min_tokens=100).statistics
        assert (statistics["samples"], statistics["samples_dropped_from_kept_rows"]) == (1, {"min_tokens": 1})

    @pytest.mark.parametrize("corpus", ["text", "openwebtext"])
    def test_lang(self, corpus, build, encode, language_model):
        store = build(documents([ENGLISH, GERMAN]), corpus=corpus, lang="de", lang_model=language_model)
        assert tokens(store) == [encode(GERMAN)]
        assert store.statistics["rows"]["dropped"] == {"language": 1}

    @pytest.mark.parametrize("corpus", ["text", "openwebtext"])
    def test_lang_chars_judges_the_start(self, corpus, build, encode, language_model):
        rows, settings = documents([ENGLISH + GERMAN * 9, ENGLISH]), {"corpus": corpus, "lang_model": language_model}
        assert tokens(build(rows, lang="en", **settings)) == [encode(ENGLISH)]
        assert len(build(rows, lang="en", lang_chars=len(ENGLISH), **settings)) == 2
        with pytest.raises(tokenmill.TokenmillError, match="needs --lang"):
            build(rows, lang_chars=10)

    @pytest.mark.parametrize("corpus", ["text", "openwebtext"])
    def test_what_a_cheaper_rule_drops_never_reaches_the_language_model(
        self, corpus, build, encode, language_model, monkeypatch, tmp_path
    ):
        def probabilities(classifier, texts, max_characters, real=Classifier.probabilities):
            with (tmp_path / "judged").open("a") as log:
                log.write("x" * len(texts.lengths))
            return real(classifier, texts, max_characters)

        monkeypatch.setattr(Classifier, "probabilities", probabilities)
        rows = documents([f"{n} {text}" for n in range(40) for text in (ENGLISH, ENGLISH * 5, GERMAN * 5)])
        filters = {"min_tokens": 3 * len(encode(ENGLISH)), "sample": {corpus: 0.5}}
        counts = build(rows, corpus=corpus, lang="en", lang_model=language_model, **filters).statistics["rows"]
        assert counts["dropped"].keys() == {"downsampled", "min_tokens", "language"}
        assert len((tmp_path / "judged").read_text()) == counts["kept"] + counts["dropped"]["language"]

    def test_the_language_model_is_loaded_once(self, build, language_model, monkeypatch, tmp_path, small_pieces):
        import fasttext

        def load_model(path, real=fasttext.load_model):
            with (tmp_path / "loads").open("a") as log:
                log.write("load\n")
            return real(path)

        monkeypatch.setattr(fasttext, "load_model", load_model)
        build(documents([ENGLISH] * 200), corpus="openwebtext", lang_model=language_model, workers=4)
        assert (tmp_path / "loads").read_text() == "load\n"

    def test_lang_needs_a_likely_label_and_takes_line_ends_for_spaces(self, build, language_model):
        texts = ["4471 9920 1183 0042 7765", ENGLISH, "le\nchat\ndort\nsur\nle\nlit", GERMAN]

        def kept(**settings):
            return tokens(build(documents(texts), tokenize=False, lang_model=language_model, **settings))

        assert kept(lang="en") == texts[1:2] and kept(lang="en", lang_min_score=0) == texts[:2]
        assert kept(lang="fr,de") == kept(lang=["de", "fr"]) == texts[2:]
        digits = documents([texts[0] * 9])
        assert len(build(digits, corpus="openwebtext", lang_model=language_model)) == 1

    def test_lang_needs_a_model_that_has_the_label(self, build, language_model):
        for settings in ({"lang": "en"}, {"corpus": "openwebtext"}, {"lang": "english", "lang_model": language_model}):
            with pytest.raises(tokenmill.TokenmillError, match=r"lid\.176\.bin"):
                build(documents([ENGLISH]), **settings)

    def test_keeping_nothing_is_an_error(self, build):
        with pytest.raises(tokenmill.TokenmillError, match=r"No sample.*filtered_source 1"):
            build([pile_row("t", "Github")], corpus="pile")
