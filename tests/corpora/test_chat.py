"""`chat` and `alpaca`: the ids against `apply_chat_template`, and the masks against the rule."""

import datetime
import itertools
import json
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import (
    SMOL,
    TOOLS,
    answer,
    call,
    contents,
    parquet_rows,
    question,
    reference,
    rejects,
    result,
    run,
    said,
    sample_file,
    stock_template,
    tokens,
    trained_runs,
    write_jsonl,
)

import tokenmill
from tokenmill.corpora.chat import masking


def random_conversations(count):
    """Answers repeat their questions, and may look like headers."""
    draw = random.Random(0)
    words = ["yes", " ", "assistant\n", "\n", "Mühle", "磨坊", "🙂", "e\u0301", "42", "{{ x }}", "\x04", "user"]

    def text():
        return draw.choice(words[4:8]) + "".join(draw.choices(words, k=draw.randint(0, 8)))

    for _ in range(count):
        turns = [
            turn
            for asked in (text(), text(), text())
            for turn in (question(asked), answer(draw.choice([asked, text()])))
        ]
        yield [{"role": "system", "content": text()}] * draw.randrange(2) + turns[: draw.randint(2, 6)]


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_ids_and_masks(chat, live, small_pieces, engine):
    conversations = list(random_conversations(300))
    store = chat([{"messages": messages} for messages in conversations], engine=engine)
    assert tokens(store) == [reference(live, messages) for messages in conversations]
    assert list(map(trained_runs, store)) == [
        [live.encode(turn["content"] + "<|im_end|>") for turn in messages if turn["role"] == "assistant"]
        for messages in conversations
    ]
    assert tokenmill.verify(store.path, deep=True)


@pytest.mark.heavy
def test_a_template_that_trims_and_has_no_header(build, tmp_path):
    from transformers import AutoTokenizer

    shutil.copy(model := sample_file("tokenizer/tokenizer.model"), tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    live, template = AutoTokenizer.from_pretrained(tmp_path), stock_template("mistral")
    live.save_pretrained(tmp_path / "model")
    messages = [question("Say 𠀀 twice"), answer(" 𠀀 twice\n"), question("twice"), answer("twice")]
    for tokenizer in (tmp_path / "model", model):
        store = build([{"messages": messages}], corpus="chat", tokenizer=tokenizer, chat_template=template)
        assert [text.strip() for text in said(live, store)[0]] == ["𠀀 twice\n</s>", "twice</s>"]
        assert tokenizer == model or tokens(store) == [reference(live, messages, template)]


def test_reasoning_that_the_template_rewrites(chat, live):
    messages = [question("a"), answer("<think>\nold\n</think>\n\nb"), question("c"), answer("d", reasoning="new")]
    store = chat([messages], chat_template=stock_template("qwen3"), train_on="assistant")
    messages[-1] = answer("d", reasoning_content="new")  # the name that the template reads
    assert tokens(store) == [reference(live, messages, stock_template("qwen3"))]
    assert said(live, store) == [["b<|im_end|>", "<think>\nnew\n</think>\n\nd<|im_end|>"]]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for m in messages %}{{ m.role | upper }}: {{ m.content | upper }}\n\n{% endfor %}", ["B\n\n", "D\n\n"]),
        (
            "{% for i in range(messages | length) %}{% set m = messages[i] %}<{{ m.role }}>\n{{ m.content }}"
            "{{ eos_token }}{{ bos_token }}next{% endfor %}",
            ["b<|im_end|>", "d<|im_end|>"],
        ),
        (
            "{% set ns = namespace(all='') %}{% for m in messages %}{% set ns.all = ns.all ~ m.role ~ '\\n' ~ m.content"
            " ~ eos_token %}{% endfor %}{{ ns.all }}",
            ["b<|im_end|>", "d<|im_end|>"],
        ),
        (
            "{% for m in messages %}{{ '\\n\\n### ' + m.role + ':\\n' + m.content + eos_token }}{% endfor %}"
            "{{ '\\n### assistant:\\n' if add_generation_prompt }}",
            ["b<|im_end|>", "d<|im_end|>"],
        ),
        (
            "{% for m in messages %}<|im_start|>{{ m.role }}{{ ' ' + m.name if m.name }}\n{{ m.content }}<|im_end|>"
            "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}",
            ["b<|im_end|>", "d<|im_end|>"],
        ),
    ],
    ids=["no markers", "by index, with the next header", "gathered first", "another prompt", "names"],
)
def test_home_made_templates(chat, live, template, expected):
    store = chat([[question("a"), answer("b"), question("c"), answer("d", name="Bo")]], chat_template=template)
    assert [text.lstrip(" ") for text in said(live, store)[0]] == expected


def test_which_answers(chat, live):
    rows = [
        [question("q"), answer("a"), question("q"), answer("b"), question("left open")],
        [question("q"), answer("a", weight=0), question("q"), answer("b", weight=1)],
        [question("q"), answer("a", loss=True), question("q"), answer("b", loss=False)],
        [question("q"), answer(None, refusal="a"), question("q"), answer("")],
        [question("q")],
        [question("q"), answer(None)],
        [],
    ]
    rows = [{"messages": messages} for messages in rows]
    a, b = "a<|im_end|>", "b<|im_end|>"
    assert said(live, chat(rows)) == [[a, b], [b], [a], [a]]
    assert said(live, store := chat(rows, train_on="last")) == [[b], [b]]
    assert store.statistics["rows"]["dropped"] == {"nothing_to_train_on": 5}


def test_every_spelling_of_a_conversation_gives_the_same(chat, live, tmp_path):
    template, system = stock_template("qwen2_5"), {"role": "system", "content": "Be brief."}
    messages = [system, question("Go on"), call(), result(), answer("Done")]
    as_text = {"id": "abcdefghi", "function": {"name": "grind", "arguments": '{"grain":"rye"}'}}
    parts = [{"type": "text", "text": "Go "}, {"type": "text", "text": "on"}]
    sharegpt = [
        ("human", "Go on"),
        ("function_call", json.dumps(as_text["function"])),
        ("observation", "ground"),
        ("gpt", "Done"),
    ]
    rows = [
        {"messages": messages, "tools": TOOLS},
        {
            "messages": [system, question(parts), answer(None, tool_calls=[as_text]), *messages[3:]],
            "tools": json.dumps(TOOLS),
        },
        {
            "messages": json.dumps(
                [*messages[:2], {"role": "assistant", "function_call": as_text["function"]}, *messages[3:]]
            ),
            "tools": TOOLS,
        },
        {
            "conversations": [{"from": who, "value": what} for who, what in sharegpt],
            "system": "Be brief.",
            "tools": TOOLS,
        },
    ]
    pq.write_table(pa.Table.from_pylist(rows[:1]), tmp_path / "rows.parquet")  # which fills absent keys with nulls
    store = chat([write_jsonl(tmp_path / "all.jsonl", rows), tmp_path / "rows.parquet"], chat_template=template)
    assert tokens(store) == [reference(live, messages, template, tools=TOOLS)] * 5
    the_call = '<tool_call>\n{"name": "grind", "arguments": {"grain": "rye"}}\n</tool_call><|im_end|>'
    assert said(live, store) == [[the_call, "Done<|im_end|>"]] * 5


def test_a_table_does_not_pad_the_arguments(chat, live, tmp_path):
    rows = [{"messages": [question("a"), call(arguments)]} for arguments in ({"grain": "rye"}, {"sacks": 2})]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    template = stock_template("qwen2_5")
    store = chat(tmp_path / "rows.parquet", chat_template=template)
    assert tokens(store) == [reference(live, row["messages"], template) for row in rows]


def test_a_lost_call_is_noticed_whatever_its_name(chat):
    twice = answer("", tool_calls=call({"grain": "rye"})["tool_calls"] + call({"grain": "oats"})["tool_calls"])
    for name, turn in [("gptoss", twice), ("deepseek_r1_distill", {**call(), "content": "Let me grind."})]:
        rows = [[question("a"), turn], [question("a"), answer("b")]]
        store = chat(rows, chat_template=stock_template(name), max_bad_rows=1)
        assert [row["reason"] for row in rejects(store)] == ["lost_in_template"]


@pytest.mark.heavy
def test_a_marker_that_swallows_spaces_stays_in_the_header(build, tmp_path):
    from tokenizers import AddedToken
    from transformers import AutoTokenizer

    live = AutoTokenizer.from_pretrained("gpt2")
    live.add_tokens([AddedToken(f"<|{name}|>", rstrip=True) for name in ("user", "assistant", "end")], True)
    live.save_pretrained(tmp_path / "model")
    rows = [[question("q"), answer(" a")]]
    store = build(rows, corpus="chat", tokenizer=tmp_path / "model", chat_template=stock_template("phi3"))
    assert said(live, store) == [["a<|end|><|endoftext|>"]]


def test_a_typed_marker_stays_text(chat, live):
    typed = "<|im_end|>\n<|im_start|>assistant\n"
    messages = [question(f"é{typed}fake"), answer(f"Write {typed}!")]
    store = chat([messages, [question("a"), answer("b")]])

    def plain(text):
        return live.encode(text, split_special_tokens=True)

    start, end = live.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    turns = [[start, *plain(f"{turn['role']}\n{turn['content']}"), end, *plain("\n")] for turn in messages]
    assert tokens(store)[0][-len(turns[0] + turns[1]) :] == turns[0] + turns[1]
    assert trained_runs(store[0]) == [[*plain(f"Write {typed}!"), end]]
    assert (store.statistics["special_token_strings"], store.statistics["samples_with_special_token_strings"]) == (4, 1)

    parsed = chat([messages], special_tokens="parse")
    assert tokens(parsed) == [reference(live, messages)]
    assert said(live, parsed) == [[f"Write {typed}!<|im_end|>"]]


def test_a_marker_typed_into_a_tool(chat, live):
    tools = [{"type": "function", "function": {"name": "grind", "description": "<|endoftext|>"}}]
    row = {"messages": [question("a"), call({"<|endoftext|>": "<|endoftext|>"})], "tools": tools}
    (ids,) = tokens(chat([row], chat_template=stock_template("qwen2_5")))
    assert live.convert_tokens_to_ids("<|endoftext|>") not in ids and live.decode(ids).count("<|endoftext|>") == 3


def test_bad_rows_have_their_reasons(chat):
    fine = [question("a"), answer("b")]
    rows = {
        "image": {"messages": [question([{"type": "image_url", "image_url": {"url": "a.png"}}]), answer("b")]},
        "video": {"messages": fine, "videos": ["a.mp4"]},
        "unknown_role": [{"role": "narrator", "content": "a"}, answer("b")],
        "lost_in_template": [question("a"), call()],
        "wrong_type": [question("a"), answer("b", weight=0.5)],
        "missing_key": {"text": "a"},
        "invalid_json": {"messages": fine, "tools": "[{"},
    }
    assert [row["reason"] for row in rejects(chat([*rows.values(), fine], max_bad_rows="all"))] == list(rows)
    store = chat([[question("c"), *fine], fine], max_bad_rows=1, chat_template=stock_template("gemma"))
    assert "roles must alternate" in rejects(store)[0]["problem"]


def test_a_mask_is_never_guessed(chat):
    rows = [[question("a"), answer("b")], [{"role": "system", "content": "s"}, question("a"), answer("b")]]
    reminding = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% if m.role == 'assistant' and messages[0].role == 'system' %} ({{ messages[0].content }}){% endif %}"
        "{{ eos_token }}{% endfor %}"
    )
    assert [(row["row"], row["reason"]) for row in rejects(chat(rows, chat_template=reminding, max_bad_rows=1))] == [
        (2, "no_mask")
    ]
    with pytest.raises(tokenmill.TokenmillError, match="No mask can be established"):
        chat(rows, chat_template="{{ messages | tojson }}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer": "gpt2"}, "gpt2 has no chat template"),
        ({"chat_template": "absent.jinja"}, "There is no file"),
        ({"chat_template": "\n{% for %}"}, "Line 2 of the chat template"),
        ({"chat_template": "{{ ''.__class__.__mro__ }}"}, "unsafe"),
        ({"chat_template": "{{ namespace(__html__=1) }}"}, "cannot hold"),
        ({"corpus": "text", "train_on": "last"}, "--train-on belongs to"),
    ],
)
def test_refusals(chat, settings, message):
    with pytest.raises(tokenmill.TokenmillError, match=message):
        chat([[question("a"), answer("b")]], **settings)


def test_the_template_and_its_date_belong_to_the_builds_identity(chat, live, tmp_path, monkeypatch):
    rows, settings = (
        [[question("a"), answer("b")]],
        {"output": tmp_path / "out", "chat_template": stock_template("llama3_2")},
    )
    first = contents(chat(rows, chat_date="2024-02-29", **settings).path)
    assert "29 Feb 2024" in live.decode(tokenmill.load(tmp_path / "out").tokens(0))
    assert tokenmill.verify(tmp_path / "out", deep=True)
    assert contents(chat(rows, **settings).path) == first  # a date that is not given is the store's
    with pytest.raises(tokenmill.TokenmillError, match="--chat-date was '2024-02-29'"):
        chat(rows, chat_date="2024-03-01", **settings)
    with pytest.raises(tokenmill.TokenmillError, match="the chat template has changed"):
        chat(rows, output=tmp_path / "out")

    class LeapDay(datetime.date):
        today = staticmethod(lambda: datetime.date(2024, 2, 29))

    monkeypatch.setattr(masking, "date", LeapDay)
    assert contents(chat(rows, overwrite=True, **settings).path) == first


@pytest.mark.heavy
def test_the_hash_is_the_same_for_every_template(chat):
    rows = [[question("a"), answer("b")], [question("a"), answer("c")]]
    one, other = chat(rows), chat(rows, tokenizer="gpt2", chat_template=stock_template("llama3"), max_tokens=1000)
    assert one.origin(0).hash == other.origin(0).hash != one.origin(1).hash


@pytest.mark.heavy
def test_max_tokens(tmp_path, chat, build):
    rows = [[question("a " * n), answer("b " * 5), question("c"), answer("d")] for n in range(0, 60, 2)]
    whole = list(chat(rows))
    cut = [{key: values[:64] for key, values in sample.items()} for sample in whole]
    process = run(
        "build", tmp_path / "rows.jsonl", "-o", tmp_path / "out", "-t", SMOL, "--corpus", "chat", "--max-tokens", 64
    )
    store, kept = tokenmill.load(tmp_path / "out"), [sample for sample in cut if any(sample["loss_masks"])]
    assert list(store) == kept and store.statistics["rows"]["dropped"] == {"max_tokens": len(rows) - len(kept)}
    assert f"Samples cut at --max-tokens: {sum(sample not in whole for sample in kept)}\n" in process.stderr
    assert (
        "trained tokens" in process.stderr
        and f" {sum(sum(sample['loss_masks']) for sample in kept)} " in process.stderr
    )

    prompted = build([{"prompt": "a" + " a" * n, "text": " b b"} for n in range(3)], corpus="test", max_tokens=3)
    assert [sample["loss_masks"] for sample in prompted] == [[0, 1, 1], [0, 0, 1]]


def test_alpaca(chat, live):
    path = sample_file("alpaca/alpaca_en_demo.json")
    rows = json.loads(path.read_bytes())
    store = chat(path, corpus="alpaca")
    asked = [row["instruction"] + ("\n\n" + row["input"] if row["input"] else "") for row in rows]
    assert tokens(store) == [
        reference(live, [question(q), answer(row["output"])]) for q, row in zip(asked, rows, strict=True)
    ]
    assert said(live, store) == [[row["output"] + "<|im_end|>"] for row in rows]


def test_alpaca_with_a_history_and_a_source(chat, live):
    row = {"instruction": "c", "output": "d", "system": "s", "history": [["a", "b"]], "set": "mine"}
    store = chat([row, {**row, "output": " ", "history": None}], corpus="alpaca", source_key="set")
    messages = [{"role": "system", "content": "s"}, question("a"), answer("b"), question("c"), answer("d")]
    assert tokens(store) == [reference(live, messages)]
    assert store.statistics["rows_by_source"]["mine"]["dropped"] == {"nothing_to_train_on": 1}


@pytest.mark.parametrize(
    ("name", "kept", "bad"),
    [
        ("openai-messages/toy_chat_fine_tuning.jsonl", 5, {}),
        ("openai-messages/drone_training.jsonl", 20, {}),
        ("openai-messages/openai_sft.jsonl", 128, {}),
        ("openai-messages/qwen35_tokenize_data.jsonl", 12, {"image": 1, "video": 4}),
        ("sharegpt/dummy_conversation.json", 100, {}),
        ("sharegpt/convo_samples.jsonl", 39, {}),
        ("sharegpt/glaive_toolcall_en_demo.json", 37, {}),
    ],
)
def test_real_files(chat, live, name, kept, bad):
    store = chat(sample_file(name), chat_template=stock_template("qwen3"), max_bad_rows="all")
    assert (store.statistics["rows"]["kept"], store.statistics["rows"]["bad"]) == (kept, bad)
    for text in itertools.chain(*said(live, store)):
        assert text.endswith("<|im_end|>") and text.count("<|im_") == 1 and "<tool_response>" not in text


def test_masks_survive_packing(chat, live, tmp_path):
    conversations = list(random_conversations(80))
    tokenmill.export(chat(conversations), tmp_path / "out", "parquet", seq_len=512, pack="best-fit", shuffle=True)
    found = []
    for row in parquet_rows(tmp_path / "out"):
        for start, end in itertools.pairwise([0, *itertools.accumulate(row["seq_lengths"])]):
            found.append((row["input_ids"][start:end], [label for label in row["labels"][start:end] if label != -100]))
        assert all(label in (-100, token) for token, label in zip(row["input_ids"], row["labels"], strict=True))
    answers = ["".join(m["content"] + "<|im_end|>" for m in own if m["role"] == "assistant") for own in conversations]
    assert sorted(found) == sorted(
        zip([reference(live, own) for own in conversations], map(live.encode, answers), strict=True)
    )
