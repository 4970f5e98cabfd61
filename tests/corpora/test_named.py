"""Each built-in corpus at its thresholds. Expected texts come from the rules, and their ids from the reference."""

import gzip
import json

import pytest
from helpers import ENGLISH, GERMAN, pile_row, sample_file, tokens, write_jsonl

import tokenmill
from tokenmill.corpora import Pile
from tokenmill.workers.inputs.chunks import zstd

CURLY, PLAIN = "“a” ‘b’ c–d", "\"a\" 'b' c-d"
X100, X101 = "x" * 100, "x" * 101
ZHIHU = {"q_title": "题", "q-content": "述", "user-signature": "名"}


# For each row, its samples as texts or (prompt, text), or the reason why it is dropped.
CASES = {
    "text": [({"text": CURLY}, [CURLY]), ({"text": " "}, [" "]), ({"text": ""}, "empty"), ({"text": None}, "empty")],
    "wikipedia": [({"text": CURLY}, [PLAIN]), ({"text": ""}, [""]), ({"text": None}, "empty")],
    "test": [({"prompt": CURLY, "text": CURLY}, [(PLAIN, PLAIN)]), ({"prompt": "", "text": "t"}, ["t"])],
    "stories": [({"text": CURLY}, [PLAIN]), ({"text": ""}, "empty"), ({}, "empty"), ({"text": None}, "empty")],
    "cc-news": [
        ({"title": " T ", "description": " d\n", "maintext": X100 + CURLY}, ["T d " + X100 + PLAIN]),
        ({"title": None, "description": "xx", "maintext": X101}, [X101]),
        ({"description": "xx ", "maintext": X101}, ["xx " + X101]),
        ({"title": "", "description": X100, "maintext": None}, [X100 + " "]),
        ({"title": "t", "maintext": "x" * 99}, ["t " + "x" * 99]),
        ({"title": "t", "maintext": "x" * 98}, "too_short"),
        ({}, "empty"),
    ],
    "pile": [
        (pile_row(CURLY), [PLAIN]),
        (pile_row(""), "empty"),
        ({"meta": {"pile_set_name": "Books3"}}, "empty"),
        (pile_row("t", ""), "no_source"),
        ({"text": "t"}, "no_source"),
        *[
            (pile_row("t", source), "filtered_source")
            for source in ("Github", "StackExchange", "DM Mathematics", "Ubuntu IRC", "EuroParl", "YoutubeSubtitles")
        ],
        (pile_row("t", "Enron Emails"), "filtered_source"),
    ],
    "zhihu": [
        ({**ZHIHU, "ans-content": X100 + "“"}, [("问题：题问题描述：述回答用户：名 回答：", X100 + "“")]),
        ({**ZHIHU, "ans-content": X100, "ans-up-num": ""}, "too_short"),
        ({**ZHIHU, "ans-content": "a", "ans-up-num": 1000}, "too_short"),
        ({**ZHIHU, "ans-content": "a", "ans-up-num": "1001"}, [("问题：题问题描述：述回答用户：名 回答：", "a")]),
        ({"q_title": "题", "q-content": None, "ans-content": X101}, [("问题：题问题描述：回答用户： 回答：", X101)]),
        ({"q_title": "", "q-content": X100, "ans-content": X101}, [(f"问题：问题描述：{X100}回答用户： 回答：", X101)]),
        (
            {"q_title": "", "q-content": X101, "ans-content": X101},
            [(f"问题：问题描述：{X100}......回答用户： 回答：", X101)],
        ),
    ],
    "zhidao": [
        (
            {
                "title": "“题”",
                "content": X101,
                "best_answer": {"content": "y" * 11},
                "other_answers": [{"content": X100}, {"content": X101}, {"content": None}],
            },
            [(f"问题：“题”问题描述：{X100}......回答：", answer) for answer in ("y" * 11, X101)],
        ),
        (
            {"title": "题", "best_answer": None, "other_answers": [{"content": X101}]},
            [("问题：题问题描述：回答：", X101)],
        ),
        ({"title": "题", "best_answer": {"content": "y" * 10}}, "too_short"),
        ({"best_answer": {"content": X101}}, "no_title"),
    ],
    "baike": [
        ({"title": "甲", "abstract": CURLY, "content": "丙"}, [f"甲{CURLY}丙"]),
        ({"title": None, "content": "丙"}, ["丙"]),
        ({"title": ""}, "empty"),
    ],
    "wudao": [
        ({"title": " 题 ", "content": "“" * 99}, ["题 " + "“" * 99]),
        ({"title": "题", "content": "x" * 98}, "too_short"),
        ({"title": "", "content": X101}, [X101]),
        ({"title": None, "content": X100}, "too_short"),
    ],
    "openwebtext": [
        ({"text": ENGLISH[:101]}, [ENGLISH[:101]]),
        ({"text": ENGLISH[:100]}, "too_short"),
        ({"text": f"{ENGLISH}\n{CURLY}"}, [f"{ENGLISH}\n{PLAIN}"]),
        ({"text": GERMAN}, "language"),
    ],
}


@pytest.mark.parametrize("corpus", CASES)
def test_rules(corpus, build, encode, language_model, tmp_path):
    rows, outcomes = zip(*CASES[corpus], strict=True)
    path = write_jsonl(tmp_path / "rows.json", rows)
    if corpus == "wudao":
        path.write_text(json.dumps({"RECORDS": rows}, indent=2))
    options = {"lang_model": language_model} if corpus == "openwebtext" else {}
    store = build(path, corpus=corpus, **options)

    samples = [sample for outcome in outcomes if isinstance(outcome, list) for sample in outcome]
    pairs = [map(encode, ("", sample) if isinstance(sample, str) else sample) for sample in samples]
    assert list(store) == [{"tokens": p + t, "loss_masks": [0] * len(p) + [1] * len(t)} for p, t in pairs]
    reasons = [outcome for outcome in outcomes if isinstance(outcome, str)]
    assert store.statistics["rows"] == {
        "read": len(rows),
        "kept": len(rows) - len(reasons),
        "dropped": {reason: reasons.count(reason) for reason in reasons},
        "bad": {},
    }


@pytest.mark.parametrize("corpus", ["wikibook", "bert-base", "bert-large"])
def test_plain_lines(corpus, build, encode, tmp_path):
    (tmp_path / "book").write_bytes(f' {CURLY} \r\n\n \t\n{{"text": "not JSON here"}}\nlast'.encode())
    store = build(tmp_path / "book", corpus=corpus)
    assert tokens(store) == [encode(f" {PLAIN} "), encode('{"text": "not JSON here"}'), encode("last")]
    assert [store.origin(i).row for i in range(3)] == [1, 4, 5]


def test_wikipedia_key(build, encode):
    store = build([{"key": ["“Mill”", "Use"], "content": ["A building.", "Grinding."]}], corpus="wikipedia-key")
    prefix, mill, use = encode("Summary: "), encode("“Mill”"), encode(" Use")
    building, grinding = [*encode(" A building."), 50258], [*encode(" Grinding."), 50258]
    assert store[0] == {"tokens": prefix + mill + use, "loss_masks": [0] * len(prefix) + [1] * len(mill + use)}
    assert store[1] == {
        "tokens": mill + building + use + grinding,
        "loss_masks": [0] * len(mill) + [1] * len(building) + [0] * len(use) + [1] * len(grinding),
    }
    assert store.manifest["tokenizer"]["vocab_size"] == 50259
    assert store.statistics["trained_tokens"] == len(mill + use + building + grinding)


def test_a_corpus_can_be_called_with_a_dict(tmp_path):
    reader = Pile({}, path=tmp_path)
    assert reader.process_line(pile_row("t"), None, False) == ([""], ["t"], "Pile-CC")
    assert reader.process_line(pile_row("t", "Github"), None, False) == ([], [], None)


@pytest.mark.parametrize(
    ("corpus", "row", "message"),
    [
        ("text", {"contents": "t", "id": 1}, "missing_key.*'contents', 'id'.*--text-key"),
        ("text", {"text": 5}, "wrong_type.*a number"),
        ("text", {"text": {"a": 1}}, "wrong_type.*an object"),
        ("text", 1, "wrong_type.*it is a number"),
        ("wikipedia", {}, "missing_key"),
        ("zhihu", {"ans-content": "a", "ans-up-num": "1.2K"}, "wrong_type.*1.2K"),
        ("wikipedia-key", {"key": ["a"], "content": []}, "1 keys and 0 contents"),
    ],
)
def test_a_row_that_breaks_the_rules_is_named(corpus, row, message, build):
    with pytest.raises(tokenmill.TokenmillError, match=f"rows.jsonl, row 1 .*{message}"):
        build([row], corpus=corpus)


def test_text_and_source_keys(build, encode):
    rows = [{"doc": {"body": "a"}, "meta": {"set": "x"}}, {"doc": {"body": "b"}}, {"doc.body": "c", "meta": {"set": 7}}]
    store = build(rows, text_key="doc.body", source_key="meta.set")
    assert tokens(store) == [encode("a"), encode("b"), encode("c")]
    assert [store.origin(i).source for i in range(3)] == ["x", "unknown", "7"]


class TestRealFiles:
    @pytest.mark.parametrize("name", ["c4/c4-sample.01.json.gz", "dolma/cc_en_head-0091.jsonl.gz"])
    def test_c4_and_dolma(self, name, build, encode):
        lines = gzip.decompress(sample_file(name).read_bytes()).splitlines()
        assert tokens(build(sample_file(name))) == [encode(json.loads(line)["text"]) for line in lines]

    def test_pile(self, build):
        files = [sample_file(f"pile/{name}.jsonl.zst") for name in ("00", "test", "val")]
        store = build(sample_file("pile") / "*.zst", corpus="pile", tokenize=False)
        assert tokens(store) == [json.loads(zstd.decompress(file.read_bytes()))["text"] for file in files]
        assert set(store.statistics["sources"]) == {"Pile-CC", "OpenWebText2", "Wikipedia (en)"}

    def test_wudao(self, build, encode):
        path = sample_file("wudao/jinrong_data.json")
        texts = [record["content"] for record in json.loads(path.read_bytes())["RECORDS"]]
        assert tokens(build(path, corpus="wudao")) == [encode(text) for text in texts if len(text) > 100]
