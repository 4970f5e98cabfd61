"""`--near-dedup` and `--against`. Sets of words in plain Python give the similarities."""

import random
import textwrap

import pytest
from helpers import SMOL, answer, contents, documents, mostly_heavy, question, tokens
from selections import assert_adds_up, prose, removed, removed_rows, words

import tokenmill
from tokenmill.curation import likeness


def jaccard(one, other):
    one, other = ({tuple(each[at : at + 5]) for at in range(len(each) - 4)} for each in (one, other))
    return len(one & other) / len(one | other)


def edited(original, edits, seed):
    places = random.Random(seed).sample(range(len(original)), edits)
    return [f"new{seed}" if at in places else word for at, word in enumerate(original)]


@pytest.mark.parametrize("threshold", mostly_heavy([0.8, 0.5, 0.95]))
def test_only_what_reaches_the_threshold_goes_and_nearly_all_well_above_it(threshold, build, select):
    texts = [words(200, seed) for seed in range(600)]
    texts += [edited(original, seed % 8, seed) for seed, original in enumerate(texts)]
    spelled = [
        textwrap.fill(" ".join(each).title(), 50) if n >= 600 else ", ".join(each) for n, each in enumerate(texts)
    ]
    store = select(build(documents(spelled)), near_dedup=threshold)
    figures = {n + 600: jaccard(texts[n], texts[n + 600]) for n in range(600)}
    for line in removed(store):
        assert line["reason"] == "near_duplicate" and line["matched"]["sample"] == line["sample"] - 600
        assert line["similarity"] == pytest.approx(figures[line["sample"]], abs=1e-4)
        assert figures[line["sample"]] >= threshold
    for least, share in [((1 + threshold) / 2, 0.99), (threshold, 0.9)]:
        near = {n for n, figure in figures.items() if figure >= least}
        assert len(near & {line["sample"] for line in removed(store)}) >= share * len(near) > 0
    assert_adds_up(store)


def test_many_copies_of_one_page_are_each_compared_about_once(build, select, small_steps, monkeypatch):
    page, compared, compare = words(100, 0), [], likeness.similarities
    monkeypatch.setattr(likeness, "similarities", lambda *pair: compared.append(len(pair[0].lengths)) or compare(*pair))
    store = select(build(documents(" ".join([*page, str(n)]) for n in range(300))), near_dedup=0.8, workers=0)
    assert len(store) == 1 and sum(compared) == 299


def test_a_copy_is_found_among_pages_of_one_template(build, select):
    pages = [words(150, 0) + words(50, seed) for seed in range(1, 301)]
    store = select(build(documents(map(" ".join, pages + [[*page[:-2], "x"] for page in pages]))), near_dedup=0.8)
    assert removed_rows(store) == list(range(301, 601))


def test_short_samples_and_those_without_words(build, select):
    texts = ["Yes, sir.", "YES SIR", "Yes", "?!", "?!", "🙂", "sir yes"]
    assert removed_rows(select(build(documents(texts)), near_dedup=0.8)) == [2]


def test_a_sample_that_goes_for_another_reason_is_no_original(build, select):
    source = build(documents([prose(50, 0), prose(50, 0).upper(), prose(50, 0).title(), prose(50, 0).upper()]))
    store = select(source, near_dedup=0.8, dedup=True, keep=[False, True, True, True])
    assert [(line["row"], line["reason"]) for line in removed(store)] == [
        *((1, "not_kept"), (3, "near_duplicate"), (4, "duplicate"))
    ]


@pytest.mark.parametrize("corpus", mostly_heavy(["test", "chat"]))
def test_a_long_shared_opening_makes_no_duplicates(corpus, build, select):
    turns = [(prose(8, 1), "yes"), (prose(8, 2), "yes"), (prose(8, 1), prose(8, 3)), (prose(8, 1).upper(), "Yes!")]
    rows = [{"prompt": f"{prose(400, 0)} {asked}", "text": said} for asked, said in turns]
    if corpus == "chat":
        system = {"role": "system", "content": prose(400, 0)}
        rows = [{"messages": [system, question(asked), answer(said)]} for asked, said in turns]
    source = build(rows, corpus=corpus, **{"tokenizer": SMOL} if corpus == "chat" else {})
    assert removed_rows(select(source, near_dedup=0.8)) == [4]


class TestAgainst:
    @pytest.mark.parametrize(
        ("settings", "rows"), [({}, [1]), ({"dedup": True}, [1, 4]), ({"near_dedup": 0.8}, [1, 2, 4])]
    )
    def test_what_an_old_store_has_goes(self, settings, rows, build, select, small_steps, encode):
        first, second, fresh = (prose(60, seed) for seed in range(3))
        olds = [
            build([{"text": text, "id": n} for n in range(3)], id_key="id", shards=n)
            for n, text in enumerate([first, second], 1)
        ]
        texts = [second, f"{first} More.", fresh, fresh]
        store = select(build(documents(texts)), against=olds, **settings)
        assert tokens(store) == [encode(text) for row, text in enumerate(texts, 1) if row not in rows]
        assert [removed(store)[0]["matched"][key] for key in ("store", "sample", "id")] == [olds[1].path.name, 0, "0"]
        assert store.statistics["rows"]["read"] == 4 and len(store.manifest["inputs"]) == 1 and store.id(0) is None
        assert_adds_up(store)

    def test_the_old_store_is_neither_written_nor_taken_on_trust(self, build, select):
        old, new = build(documents("ab")), build(documents("bc"))
        with pytest.raises(tokenmill.UsageError, match="which is to be read"):
            select(new, old.path.name, against=old, overwrite=True)
        before = contents(old.path)
        assert len(select(new, against=old)) == 1 and contents(old.path) == before
        old = build(documents("ax"), output=old.path, overwrite=True)
        with pytest.raises(tokenmill.TokenmillError, match="its stores have changed"):
            select(new, against=old)
        (old.path / "text").write_bytes(bytes(8))
        with pytest.raises(tokenmill.TokenmillError, match="text is damaged"):
            select(new, "other", against=old)
