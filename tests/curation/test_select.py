"""`select`: what stays is decided here by plain Python, from the stores that are read."""

import json
from collections import Counter

import numpy as np
import pytest
from helpers import (
    BERT,
    contents,
    documents,
    mostly_heavy,
    random_texts,
    rejects,
    run,
    tokens,
    write_jsonl,
)
from selections import assert_adds_up, everything, removed

import tokenmill
from tokenmill.corpora import MaskReader
from tokenmill.curation import criteria, likeness
from tokenmill.workers import kernel
from tokenmill.writers import LazyLoader


class Masked(MaskReader):
    def process_line(self, data, tokenizer, tokenize):
        return [(data["ids"], data["runs"])]


def test_all_reasons_together(stores, select, small_steps, tmp_path):
    before, samples = [contents(stores[1].path)], [each for store in stores for each in everything(store)]
    keep, listed = np.random.default_rng(0).random(len(samples)) < 0.8, {f"0-{n}" for n in range(0, 150, 7)}
    (tmp_path / "ids.txt").write_text("\n".join(sorted(listed)))
    originals = {
        json.dumps(sample): at for at, (sample, _, row_id) in reversed(list(enumerate(samples))) if row_id in listed
    }
    reasons, firsts = [], {}
    for position, (sample, _, row_id) in enumerate(samples):
        reason = "listed_id" if row_id in listed else None if keep[position] else "not_kept"
        first = position if reason else firsts.setdefault(json.dumps(sample), position)
        if not reason and json.dumps(sample) in originals:
            reason, first = "listed_copy", originals[json.dumps(sample)]
        reasons.append((reason or ("duplicate" if first != position else None), first))

    settings = {"dedup": True, "keep": keep, "drop_ids": tmp_path / "ids.txt"}
    store = select(stores, **settings)
    assert everything(store) == [each for each, (reason, _) in zip(samples, reasons, strict=True) if not reason]
    gone = [(samples[position], reason, samples[first]) for position, (reason, first) in enumerate(reasons) if reason]
    for line, ((_, origin, row_id), reason, (_, first_origin, first_id)) in zip(removed(store), gone, strict=True):
        assert [line[key] for key in ("source", "file", "row", "id", "reason")] == [*origin[:3], row_id, reason]
        assert tokenmill.load(tmp_path / line["store"]).origin(line["sample"]) == origin
        if reason in ("duplicate", "listed_copy"):
            assert [line["matched"][key] for key in ("file", "row", "id")] == [*first_origin[1:3], first_id]
        elif reason == "listed_id":
            assert sorted(listed)[line["matched"]["line"] - 1] == row_id
    assert_adds_up(store)
    assert store.statistics["rows"]["read"] == 302 and [each["row"] for each in rejects(store)] == [151, 151]
    counts = select(stores, "dry", dry_run=True, **settings)
    assert counts["samples"] == {"read": len(samples), "kept": len(store), "removed": Counter(each[1] for each in gone)}
    assert counts["tokens"]["kept"] == store.statistics["tokens"] and not (tmp_path / "dry").exists()
    assert [contents(stores[1].path)] == before


@pytest.mark.heavy
def test_the_same_bytes_for_any_workers_and_steps(stores, select, request):
    first = contents(select(stores, "first", dedup=True, workers=1).path)
    request.getfixturevalue("small_steps")
    assert contents(select(stores, dedup=True, workers=3).path) == first


@pytest.mark.heavy
def test_the_result_is_a_store_like_any_other(build, select, tmp_path, encode):
    texts = random_texts(20)
    rows = [{"text": text, "set": "ab"[n >= 20]} for n, text in enumerate(texts * 2)]
    once = select(build(rows, source_key="set"), "once.lazy", dedup=True)
    twice = select(once, "twice.lazy", keep=np.arange(20) > 4)
    assert Counter(line["reason"] for line in removed(twice)) == twice.statistics["rows"]["dropped"]
    assert twice.statistics["rows"]["dropped"] == {"duplicate": 20, "not_kept": 5}
    assert removed(tokenmill.merge(twice, tmp_path / "merged")) == removed(twice)
    assert tokenmill.verify(twice.path, deep=True) and "duplicate 20" in run("stats", twice.path).stdout
    assert LazyLoader(twice.path, "text", is_array=True)[0].tolist() == encode(texts[5])
    tokenmill.export(twice, tmp_path / "flat", "flat", eos=False)
    assert np.fromfile(tmp_path / "flat", np.uint16).tolist() == [id for text in texts[5:] for id in encode(text)]
    with pytest.raises(tokenmill.TokenmillError, match="is a selection"):
        build(documents(["new"]), output=twice.path, source_key="set", append=True)


@pytest.mark.heavy
def test_the_report_shows_what_went(build, select, tmp_path):
    run("report", select(build(documents("aab")), dedup=True).path, "-o", tmp_path / "report.html")
    assert "duplicate" in (tmp_path / "report.html").read_text()


class TestDedup:
    def test_it_goes_by_ids_and_not_by_the_stored_hash(self, build, select):
        store = select(build(documents(["A ☃ mill", "a ☂ MILL", "a ☃ mill ☃", "b"]), tokenizer=BERT), dedup=True)
        assert [store.origin(index).row for index in range(len(store))] == [1, 3, 4]
        assert store.statistics["unknown_tokens"] == sum(each.count(100) for each in tokens(store)) == 3

    def test_the_mask_counts_and_its_spelling_does_not(self, build, select):
        runs = [[1, 2], [1, 1, 0, 1], [0, 0, 1, 2, 0], [2, 1], [0, 2, 1], [3], [3, 0], [0, 3]]
        store = select(build([{"ids": [5, 6, 7], "runs": each} for each in runs], corpus=Masked), dedup=True)
        assert [store.origin(index).row for index in range(len(store))] == [1, 4, 5, 6, 8]

    def test_a_shared_hash_removes_nothing(self, build, select, monkeypatch):
        monkeypatch.setattr(likeness, "_hashes_of_contents", lambda _, positions: np.ones(len(positions), np.uint64))
        assert tokens(select(build(documents(["a", "b", "a", "cd"]), tokenize=False), dedup=True)) == ["a", "b", "cd"]


class TestDropIds:
    def test_ids_that_match_nothing_are_counted_and_listed(self, build, select, tmp_path, capfd):
        source = build([{"text": f"a {each}", "id": each} for each in (1, "two words", "é", 4)], id_key="id")
        (tmp_path / "a").write_bytes("\ufeff1\r\n\r\n two words \r\nnone\r\n1\r\n".encode())
        (tmp_path / "b").write_text("é\n44")
        store = select(source, drop_ids=[tmp_path / "a", tmp_path / "b"])
        assert [store.id(0), len(store)] == ["4", 1] and (store.path / "unmatched_ids.txt").read_text() == "none\n44\n"
        assert "2 of 5 ids matched no sample: none, 44" in capfd.readouterr().err

    @pytest.mark.parametrize("listed", ["first", "second"])
    @pytest.mark.parametrize("earlier", mostly_heavy([None, {"dedup": True}, {"near_dedup": 0.8}]))
    def test_a_copy_goes_too(self, listed, earlier, build, select, tmp_path):
        rows = {"other": "A page about mills.", "first": "About Ann.", "second": "About Ann.", "third": "About Ann."}
        source = build([{"id": name, "text": text} for name, text in rows.items()], id_key="id")
        (tmp_path / "ids").write_text(listed)
        store = select(select(source, "earlier", **earlier) if earlier else source, drop_ids=tmp_path / "ids")
        assert [store.id(0), len(store)] == ["other", 1] and not (store.path / "unmatched_ids.txt").exists()

    @pytest.mark.heavy
    def test_a_stand_in_is_followed_through_several_selections(self, build, select, tmp_path, monkeypatch):
        monkeypatch.setattr(criteria, "_BYTES_PER_STEP", 100)
        pages = ["About Ann.", "about ann", "ABOUT ANN", "Another page"]
        old = build([{"id": n, "text": pages[n]} for n in (0, 3)], id_key="id")
        rows = [{"id": "1", "text": pages[1]}, {"id": "2", "text": pages[2]}, {"id": "3", "text": pages[2]}]
        new = build(write_jsonl(tmp_path / "new.jsonl", [{"id": "0", "text": "Same id"}, *rows]), id_key="id")
        both = select([old, select(new, "once", dedup=True)], "twice", near_dedup=0.9)
        (tmp_path / "ids").write_text("3")
        store = select(both, drop_ids=tmp_path / "ids")
        assert [store.origin(at)[1:3] for at in range(len(store))] == [(str(tmp_path / "new.jsonl"), 1)]

    @pytest.mark.heavy
    def test_a_stand_in_that_an_old_store_has_is_not_left_there(self, build, select, tmp_path):
        def month(name, ids):
            rows = [{"id": each, "text": "About Ann" if "Ann" in each else each} for each in ids]
            return build(write_jsonl(tmp_path / f"{name} é.jsonl", rows), id_key="id")

        old, listed = month("may", ["old Ann", "a"]), tmp_path / "ids"
        new = select(select(month("june", ["new Ann", "Ann again", "b"]), "once", dedup=True), "new", against=old)
        listed.write_text("Ann again")
        with pytest.raises(tokenmill.UsageError, match=f"line 1 of .*ids .* stays in {old.path.name}"):
            select(new, drop_ids=listed)
        both = select([old, new], drop_ids=listed)
        assert [both.id(at) for at in range(len(both))] == ["a", "b"]
        assert len(select(both, "again", drop_ids=listed)) == 2
        listed.write_text("Ann again\nold Ann")
        assert len(select(new, "alone", drop_ids=listed)) == 1

    def test_no_bad_row_keeps_its_text(self, build, select, tmp_path):
        rows = [{"id": "a", "text": "fine"}, {"id": "b", "text": ["private"]}, {"id": "c", "text": "other"}]
        source = build(rows, id_key="id", max_bad_rows=1)
        (tmp_path / "ids").write_text("b\nc")
        assert rejects(select(source, "deduplicated", dedup=True)) == rejects(source)
        assert rejects(select(source, drop_ids=tmp_path / "ids")) == [{**rejects(source)[0], "content": None}]

    def test_what_is_no_list_of_ids_is_refused(self, build, select, tmp_path):
        source = build([{"text": "a", "id": 1}], id_key="id")
        (tmp_path / "ids").write_text("1\r\n", encoding="utf-16")
        for given, message in [(tmp_path / "ids", "Save it as UTF-8"), ([1], "takes a file"), (["1"], "takes a file")]:
            with pytest.raises(tokenmill.UsageError, match=message):
                select(source, drop_ids=given)

    def test_samples_without_ids(self, build, select, tmp_path):
        stores = [build([{"text": "a", "id": 1}], id_key="id"), build(documents("bc"))]
        (tmp_path / "ids").write_text("1")
        with pytest.raises(tokenmill.UsageError, match="Build it again with --id-key"):
            select(stores, drop_ids=tmp_path / "ids")
        with pytest.raises(tokenmill.UsageError, match="cannot match 2 samples"):
            select(tokenmill.merge(stores, tmp_path / "merged"), drop_ids=tmp_path / "ids")


class TestRefusals:
    @pytest.mark.parametrize("keep", [[True], [0, 1], np.ones((2, 1), bool)])
    def test_keep_of_another_shape(self, keep, build, select):
        with pytest.raises(tokenmill.UsageError, match="a boolean for each of the 2 samples"):
            select(build(documents("ab")), keep=keep)

    def test_a_keep_file_for_stores_that_have_changed_places(self, build, select, tmp_path):
        stores = [build(documents("ab")), build(documents("cd"))]
        np.save(keep := tmp_path / "keep.npy", [True, False, True, True])
        before = contents(select(stores, keep=keep).path)
        with pytest.raises(tokenmill.TokenmillError, match="in another order"):
            select(stores[::-1], keep=keep, overwrite=True)
        assert contents(tmp_path / "selected") == before
        np.save(keep, [True, True, True, False])
        assert len(select(stores[::-1], keep=keep, overwrite=True)) == 3

    @pytest.mark.parametrize("threshold", [0, 80, -1, True, float("nan")])
    def test_what_is_no_similarity(self, threshold, select):
        with pytest.raises(tokenmill.UsageError, match=r"such as 0\.8"):
            select("any", near_dedup=threshold)

    def test_words_without_the_kernel(self, build, select, monkeypatch):
        store = build(documents("aab"))
        monkeypatch.setattr(kernel, "IS_BUILT", False)
        assert len(select(store, dedup=True)) == 2
        with pytest.raises(tokenmill.TokenmillError, match="install a C compiler"):
            select(store, "near", near_dedup=0.8)

    def test_stores_that_are_damaged_or_do_not_go_together(self, build, select, sentencepiece_model, tmp_path):
        store = build(documents("ab"))
        with pytest.raises(tokenmill.TokenmillError, match="different tokenizers"):
            select([store, build(documents("ab"), tokenizer=sentencepiece_model)], dedup=True)
        with pytest.raises(tokenmill.UsageError, match="which is to be read"):
            select(store, store.path.name, dedup=True, overwrite=True)
        (store.path / "text").write_bytes(bytes(8))
        with pytest.raises(tokenmill.TokenmillError, match="text is damaged"):
            select(store, dedup=True)
        with pytest.raises(tokenmill.TokenmillError):
            tokenmill.load(tmp_path / "selected")

    def test_an_earlier_store_outlives_a_selection_that_is_refused(self, build, select, tmp_path, capfd):
        source = build(documents("aab"))
        before = contents(select(source, dedup=True).path)
        select(source, dedup=True, quiet=False)
        assert "Nothing to do" in capfd.readouterr().err
        with pytest.raises(tokenmill.TokenmillError, match="--overwrite"):
            select(source, keep=[True, False, False])
        with pytest.raises(tokenmill.TokenmillError, match="No sample would be left"):
            select(source, keep=[False] * 3, overwrite=True)
        assert contents(tmp_path / "selected") == before
