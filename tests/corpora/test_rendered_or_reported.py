"""Whatever a fine-tuning row says is rendered or honoured, or else the row is bad."""

import json

import pytest
from helpers import (
    SMOL,
    TOOLS,
    answer,
    call,
    question,
    reference,
    rejects,
    result,
    run,
    said,
    stock_template,
    tokens,
    write_jsonl,
)

import tokenmill

FINE = [question("a"), answer("b")]
QWEN3 = stock_template("qwen3")
END = "<|im_end|>"


def system(content, role="system"):
    return {"role": role, "content": content}


def reasons(store):
    return [row["reason"] for row in rejects(store)]


def problem_of(chat, row, **settings):
    with pytest.raises(tokenmill.TokenmillError) as error:
        chat([row], **settings)
    return str(error.value)


def test_the_flags_of_a_turn(chat, live):
    names = ["weight", "loss", "loss_scale", "loss_weight", "train", "training", "loss_mask", "step_loss_mask"]
    rows = [
        [{**question("q"), name: off}, answer("5", **{name: off}), question("No."), answer("4", **{name: not off})]
        for name in names
        for off in (0, False)
    ]
    assert said(live, chat(rows)) == [[f"4{END}"]] * len(rows)
    parts = [{"type": "text", "text": "b", "train": False}, {"type": "text", "text": "c"}]
    bad = [
        [{**question("a"), "train": True}, answer("b")],
        [question("a"), answer("b", train_detail=[{"begin_offset": 0, "end_offset": 0, "train": False}])],
        [question("a"), answer(parts)],
        [question("a"), answer("b", loss_scale=2.0)],
        [question("a"), answer("b", train="false")],
    ]
    assert reasons(chat([*bad, FINE], max_bad_rows="all")) == ["turn_flag"] * 3 + ["wrong_type"] * 2


@pytest.mark.parametrize(
    ("corpus", "row"),
    [
        ("chat", {"messages": FINE}),
        ("alpaca", {"instruction": "a", "output": "b"}),
        ("completion", {"prompt": "a", "completion": "b"}),
    ],
)
def test_an_unwanted_answer_is_dropped(chat, corpus, row, capsys):
    store = chat([{**row, key: value} for key in ("label", "kto_tag") for value in (True, False)], corpus=corpus)
    assert [store.origin(index).row for index in range(len(store))] == [1, 3]
    assert store.statistics["rows"]["dropped"] == {"unwanted_answer": 2} and not capsys.readouterr().err
    unclear = [{**row, "label": 0}, {**row, "label": 1}]
    assert "add --where 'label != 0'. If not, add --ignore-key label" in problem_of(chat, unclear[0], corpus=corpus)
    assert [
        len(chat(unclear, corpus=corpus, **cure)) for cure in ({"where": "label != 0"}, {"ignore_key": "label"})
    ] == [1, 2]


HISTORY = [question("Hi"), answer("Hello."), question("Sky?")]
BLUE, GREEN = answer("Blue."), answer("Green.")


@pytest.mark.parametrize("corpus", ["chat", "completion"])
def test_the_chosen_side_of_a_preference_pair(chat, live, corpus):
    rows = [
        {"conversations": HISTORY, "chosen": {"from": "gpt", "value": "Blue."}, "rejected": GREEN},
        {"prompt": HISTORY, "chosen": [BLUE], "rejected": [GREEN]},
        {"prompt": HISTORY, "chosen": "Blue.", "rejected": "It is green."},
        {"prompt": "Sky?", "chosen": [*HISTORY, BLUE], "rejected": [*HISTORY, GREEN]},
        {"chosen": [*HISTORY, BLUE], "rejected": [*HISTORY, GREEN]},
    ]
    store = chat(
        [*rows, {"messages": FINE, "completion": FINE[1:], "chosen": [*FINE] if corpus == "chat" else None}],
        corpus=corpus,
        max_bad_rows="all",
    )
    assert reasons(store) == ["preference_pair"] * 5 and "--column completion=chosen" in rejects(store)[0]["problem"]
    store = chat(rows, corpus=corpus, column={"completion": "chosen"})
    assert tokens(store) == [reference(live, [*HISTORY, BLUE])] * 5 and said(live, store) == [[f"Blue.{END}"]] * 5
    assert "rejected" in store.statistics["unread_keys"]


def test_no_payload_of_a_call_is_thrown_away(chat, live):
    def calling(**function):
        return [question("a"), answer("", tool_calls=[{"type": "function", "function": {"name": "grind", **function}}])]

    grain = {"grain": "rye"}
    rows = [calling(parameters=grain), calling(args=json.dumps(grain)), calling(arguments={}, input=grain)]
    rows += [calling(arguments=grain, note="Mind the stones."), calling(payload=grain)]
    store = chat(rows, chat_template=QWEN3, max_bad_rows=1)
    assert tokens(store) == [reference(live, [question("a"), call()], QWEN3)] * 4
    assert "'payload'" in rejects(store)[0]["problem"] and "messages.tool_calls.note" in store.statistics["unread_keys"]
    nameless = "{% for m in messages %}{{ m.role }}: {{ m.content or m.tool_calls[0].function.name }}</s>{% endfor %}"
    assert "the arguments" in rejects(chat([rows[0], FINE], chat_template=nameless, max_bad_rows=1))[0]["problem"]


def test_a_turn_with_its_words_under_another_key(chat):
    rows = [[{"role": "user", **turn}, answer("b")] for turn in ({"text": "a"}, {"content": None, "parts": ["a"]})]
    problems = [row["problem"] for row in rejects(chat([*rows, FINE], max_bad_rows=2))]
    assert "Its keys are: 'role', 'text'" in problems[0] and "'parts'" in problems[1]


@pytest.mark.heavy
def test_instructions_and_tools_are_rendered_or_the_row_is_bad(chat, live):
    rows = [[system("b", "developer"), *FINE]]  # whose words are in the answer too
    assert tokens(chat(rows, chat_template=QWEN3)) == [reference(live, [system("b"), *FINE], QWEN3)]
    assert tokens(chat(rows)) == [reference(live, rows[0])]
    deaf = "{% for m in messages if m.role != 'system' %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    rows = [[system("b"), *FINE], {"messages": FINE, "tools": TOOLS}, [system(""), *FINE]]
    assert reasons(chat(rows, chat_template=deaf, max_bad_rows=2)) == ["lost_in_template"] * 2


@pytest.mark.heavy
def test_reasoning_is_refused_dropped_or_kept_inline(chat, live, capsys):
    rows = [[question("a"), answer("b", **{key: "b"})] for key in ("reasoning_content", "reasoning", "thinking")]
    inline = [question("a"), answer("<think>\nb\n</think>\n\nb")]
    for flags in [{}, {"train_on": "assistant"}, {"train_on": "each"}]:
        assert "--reasoning inline. To do without, use --reasoning drop" in problem_of(chat, rows[0], **flags)
    assert tokens(chat([*rows, inline], reasoning="drop")) == [reference(live, FINE)] * 4
    assert tokens(chat([*rows, inline], reasoning="inline")) == [reference(live, inline)] * 4
    assert tokens(chat(rows, reasoning="inline", chat_template=QWEN3)) == tokens(chat(rows, chat_template=QWEN3))
    assert not capsys.readouterr().err


def test_a_sample_for_each_answer(chat, live, capsys):
    messages = [question("a"), answer("b", reasoning_content="one"), question("c"), answer("x", weight=0)]
    messages += [question("d"), answer("<think>\ntwo\n</think>\n\ne"), question("f"), answer("g", thinking="three")]
    as_asked = chat([messages], chat_template=QWEN3, train_on="assistant")
    assert len(as_asked) == 1 and as_asked.statistics["remarks"] == {"the chat template leaves out reasoning": 1}
    store = chat([messages], chat_template=QWEN3)
    assert list(store) == list(chat([messages], chat_template=QWEN3, train_on="each"))
    messages[-1] = answer("g", reasoning_content="three")
    assert tokens(store) == [reference(live, messages[:end], QWEN3) for end in (2, 6, 8)]
    thoughts = {"one": "b", "two": "e", "three": "g"}
    assert said(live, store) == [[f"<think>\n{why}\n</think>\n\n{what}{END}"] for why, what in thoughts.items()]
    assert len({store.origin(index) for index in range(3)}) == 1 and not capsys.readouterr().err
    assert tokenmill.verify(store.path, deep=True)


def test_reasoning_before_a_call_in_sharegpt(chat, live):
    value = '<think>\nLook.\n</think>\n\n{"name": "grind", "arguments": {"grain": "rye"}}'
    turns = [("human", "a"), ("function_call", value), ("observation", "ground"), ("gpt", "b")]
    store = chat([{"conversations": [{"from": who, "value": what} for who, what in turns]}], chat_template=QWEN3)
    messages = [question("a"), {**call(), "reasoning_content": "Look."}, result(), answer("b")]
    assert tokens(store) == [reference(live, messages, QWEN3)]
    assert said(live, store)[0][0].startswith("<think>\nLook.\n</think>\n\n<tool_call>")


def test_words_and_calls_as_llama_factory_writes_them(chat, live):
    written = json.dumps({"name": "grind", "arguments": {"grain": "rye"}})
    turns = [("human", "a"), ("function_call", "I will look.\n" + f"<tool_call>\n{written}\n</tool_call>\n" * 2)]
    parts = [("reasoning", "Look."), ("text", "I will look."), ("tool_call", written), ("tool_call", written)]
    rows = [
        {"conversations": [{"from": who, "value": what} for who, what in turns]},
        [question([{"type": "text", "value": "a"}]), answer([{"type": kind, "value": what} for kind, what in parts])],
    ]
    calling = answer("I will look.", tool_calls=call()["tool_calls"] * 2)
    expected = [
        reference(live, [question("a"), calling | more], QWEN3) for more in ({}, {"reasoning_content": "Look."})
    ]
    assert tokens(chat(rows, chat_template=QWEN3)) == expected


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["olmo3_instruct", "olmo3_think"])
def test_calls_as_olmo_writes_them(chat, live, name, capsys):
    template, written = stock_template(name), "grind(grain='rye')"
    instruction = {**system("s"), "functions": json.dumps(TOOLS)}
    ground = {"role": "environment", "content": "ground"}
    rows = [
        [instruction, question("a"), answer(words, function_calls=written), ground, answer("b")]
        for words in (None, "So.")
    ]
    store = chat(rows, chat_template=template)
    assert tokens(store) == [reference(live, row, template) for row in rows] and not capsys.readouterr().err
    calls = f"<function_calls>{written}</function_calls>{END}"
    assert said(live, store) == [[words + calls, f"b{END}"] for words in ("", "So.")]
    store = chat([*rows, [question("a"), call(), ground, answer("b")]], chat_template=QWEN3, max_bad_rows=2)
    assert reasons(store) == ["lost_in_template"] * 2
    assert tokens(store) == [reference(live, [question("a"), call(), result(), answer("b")], QWEN3)]
    assert tokens(chat([[question("a"), answer("b", function_calls="[]")]])) == [reference(live, FINE)]


@pytest.mark.heavy
def test_a_rows_template_arguments_win(chat, live):
    template = stock_template("gptoss")
    rows = [{"messages": FINE, "chat_template_kwargs": own} for own in ({"reasoning_effort": "high"}, None)]
    store = chat(rows, chat_template=template, template_arg={"reasoning_effort": "low"})
    assert tokens(store) == [reference(live, FINE, template, reasoning_effort=level) for level in ("high", "low")]
    assert "no use for --template-arg effort" in problem_of(
        chat, FINE, chat_template=template, template_arg={"effort": 1}
    )
    store = chat([FINE], chat_template=QWEN3, template_arg=["enable_thinking=false"])
    assert said(live, store) == [[f"b{END}"]]  # the empty thought is then a part of the prompt
    typed = {"messages": FINE, "chat_template_kwargs": {"model_identity": "<|endoftext|>"}}
    assert live.convert_tokens_to_ids("<|endoftext|>") not in tokens(chat([typed], chat_template=template))[0]


@pytest.mark.parametrize(
    ("corpus", "row", "key", "cure"),
    [
        ("alpaca", {"instruction": "When?", "output": "Built in 1820.", "context": "in 1820"}, "context", "input"),
        ("alpaca", {"instruction": "Which?", "output": "Fig", "System_Prompt": "Brief"}, "System_Prompt", "system"),
        ("chat", {"messages": [*FINE, question("c")], "completion": "b"}, "completion", "completion"),
        ("chat", {"messages": [*FINE, question("c")], "answer": "Four."}, "answer", "completion"),
        ("chat", {"messages": FINE, "context": "x"}, "context", "system"),
        ("chat", {"messages": [system("s"), *FINE], "system": "Another one."}, "system", None),
        ("chat", {"messages": [{**question("a"), "context": "x"}, answer("b")]}, "context", None),
        ("completion", {"prompt": "a", "completion": "b", "choices": ["Car", "Fig"]}, "choices", None),
    ],
)
def test_a_key_of_a_conversation_must_be_in_the_sample(chat, live, corpus, row, key, cure):
    problem = problem_of(chat, row, corpus=corpus)
    assert f"--ignore-key {key}" in problem and (f"--column {cure}={key}" if cure else "Move its text") in problem
    assert len(chat([row], corpus=corpus, ignore_key=[key])) == 1
    if cure:
        assert row[key] in live.decode(chat([row], corpus=corpus, column={cure: key})[0]["tokens"])


def test_any_other_key_is_listed(chat):
    copies = {"prompt": "Say it.", "response": "b", "context": "", "input": None}
    store = chat([{"messages": [question("Say it."), answer("b", critique="Short.")], "answer": "4", **copies}])
    assert store.statistics["unread_keys"] == sorted(["answer", "messages.critique", *copies])


@pytest.mark.heavy
def test_columns_and_a_system_turn(chat, live, tmp_path):
    rows = [{"instruction": "a", "context": "c", "reply": {"text": "b"}, "rule": rule} for rule in ("own", None)]
    flags = ["--column", "input=context", "--column", "output=reply.text", "--column", "system=rule", "--system", "s"]
    path = write_jsonl(tmp_path / "dolly.jsonl", rows)
    arguments = ["build", path, "-o", tmp_path / "out", "-t", SMOL, "--corpus", "alpaca"]
    assert "'instruction', 'context', 'reply', 'rule'. Name the key" in run(*arguments, status=1).stderr
    assert "not read" not in run(*arguments, *flags, "--overwrite").stderr
    expected = [reference(live, [system(text), question("a\n\nc"), answer("b")]) for text in ("own", "s")]
    assert tokens(tokenmill.load(tmp_path / "out")) == expected
    assert "Nothing to do" in run(*arguments, *flags).stderr

    row, columns = {"question": "a", "answer": "b"}, {"prompt": "question", "completion": "answer"}
    assert tokens(chat([row], column=columns)) == [reference(live, FINE)]
    assert "No row has the key 'x' of --column" in problem_of(chat, row, column={**columns, "tools": "x"})
    with pytest.raises(tokenmill.UsageError, match="This corpus reads: messages"):
        chat([FINE], column={"output": "answer"})
    with pytest.raises(tokenmill.TokenmillError, match="Use --corpus completion"):
        chat([{"prompt": "a", "completion": "b"}])


@pytest.mark.parametrize(
    "template",
    [
        "{% for i in range(0, messages | length - 1, 2) %}"
        "[INST] {{ messages[i].content }} [/INST]\n{{ messages[i + 1].content | trim }}{{ eos_token }}{% endfor %}",
        "{% for asked, said in messages | batch(2) %}Q: {{ asked.content }}\nA:\n{{ said.content }}<|im_end|>\n\n"
        "{% endfor %}",
        "{% for pair in messages | batch(2) %}{% set q = pair[0] %}{% set a = pair[1] %}"
        "{{ '<|im_start|>' + q.content + '<|im_start|>' + a.content + eos_token }}{% endfor %}",
    ],
    ids=["by index", "unpacked", "assigned"],
)
def test_a_template_that_loops_over_pairs(chat, live, template):
    rows = [
        [question("b"), answer("b"), question("d"), answer("d")],
        [question("a"), answer("b"), answer("c"), question("d"), answer("e")],
    ]
    store = chat(rows, chat_template=template)
    assert said(live, store) == [[f"b{END}", f"d{END}"], [f"b\n\nc{END}", f"e{END}"]]
    assert tokens(store)[0] == live.apply_chat_template(rows[0], chat_template=template, return_dict=False)


def test_answers_in_a_row_are_joined_only_if_both_are_trained(chat, live):
    rows = [[question("a"), answer("b", weight=weight), answer("c")] for weight in (1, 0)]
    store = chat(rows, chat_template=stock_template("gemma"), max_bad_rows=1)
    assert tokens(store) == [reference(live, [question("a"), answer("b\n\nc")], stock_template("gemma"))]
    assert reasons(store) == ["template_error"]
    assert said(live, chat(rows)) == [[f"b{END}", f"c{END}"], [f"c{END}"]]


@pytest.mark.heavy
class TestSiblings:
    """Other spellings of the kinds above."""

    def test_a_spreadsheets_labels(self, chat, tmp_path):
        (tmp_path / "kto.csv").write_text("prompt,completion,label\nq,a,FALSE\nq,b,TRUE\nq,c,0\n")
        store = chat(tmp_path / "kto.csv", corpus="completion", max_bad_rows=1)
        assert [store.origin(index).row for index in range(len(store))] == [3] and reasons(store) == ["unclear_flag"]

    def test_a_flag_of_unclear_meaning_is_refused(self, chat):
        of_rows = [{"label": -1}, {"weight": 0}, {"weight": 0.5}, {"train": False}, {"loss_mask": [0, 1]}]
        rows = [{"messages": FINE, **each} for each in of_rows] + [[question("a"), answer("b", masked=True)]]
        clear = {"messages": [question("a"), answer("b", masked=False)], "label": 3, "weight": 1, "turn": 0}
        assert reasons(chat([*rows, clear], max_bad_rows="all")) == ["unclear_flag"] * len(rows)

    def test_turns_as_a_string_of_json(self, chat, live):
        rows = [{"prompt": "a ", "completion": json.dumps(FINE)}, {"prompt": json.dumps(FINE[:1]), "completion": "b"}]
        assert tokens(chat(rows, corpus="completion")) == [reference(live, FINE)] * 2
        texts = ['[{"role": "user"}]', '[{"content": "b"}]', '[{"from": "USD", "value": 3}]', "[1]", "[]", "[b"]
        store = chat([{"prompt": "a\n", "completion": text} for text in texts], corpus="completion")
        assert said(live, store) == [[text + END] for text in texts]

    def test_turns_as_a_string_of_json_that_cannot_be_read_are_not_trained_as_text(self, chat):
        prompts = [[question([{"type": "image"}])], [{"role": "narrator", "content": "a"}, question("a")], FINE[:1]]
        rows = [{"prompt": json.dumps(prompt), "completion": "b"} for prompt in prompts]
        assert reasons(chat(rows, corpus="completion", max_bad_rows=2)) == ["image", "unknown_role"]

    def test_words_between_thoughts(self, chat):
        answers = ["<think>a</think>b<think>c</think>d", "b<think>c</think>d", "<think>c</think>d"]
        store = chat([[question("q"), answer(each)] for each in answers], chat_template=QWEN3, max_bad_rows=2)
        assert reasons(store) == ["lost_in_template"] * 2 and store.origin(0).row == 3

    def test_a_payload_of_numbers(self, chat, live):
        rows = [[question("a"), call(), {"role": "tool", "result": 42}], [question("a"), call("[1, 2]")]]
        store = chat(rows, chat_template=stock_template("gemma4"), max_bad_rows=1)
        assert reasons(store) == ["missing_key"] and "call:grind{[1, 2]}" in said(live, store)[0][0]
        function = {"name": "grind", "arguments": {"a": 1}, "kwargs": {"b": 2}}
        row = [question("a"), answer("", tool_calls=[function])]
        assert "'tool_calls.kwargs'" in problem_of(chat, row, chat_template=QWEN3)

    def test_a_call_in_each_spelling(self, chat, live):
        (first,), (second,) = call()["tool_calls"], call({"grain": "oats"})["tool_calls"]
        rows = [[question("a"), {**call(), "function_call": each["function"]}] for each in (first, second)]
        expected = [[question("a"), {**call(), "tool_calls": calls}] for calls in ([first], [first, second])]
        assert tokens(chat(rows, chat_template=QWEN3)) == [reference(live, each, QWEN3) for each in expected]

    def test_other_keys_of_a_part(self, chat):
        others = [{"image": "a.png"}, {"image_url": {"url": "a.png"}}, {"context": "The passage."}]
        store = chat([[question([{"text": "a", **each}]), answer("b")] for each in [*others, {}]], max_bad_rows=3)
        assert reasons(store) == ["image", "image", "unread_key"]

    def test_reasoning_is_refused_where_it_would_be_lost_inline_too(self, chat):
        row = [question("a"), answer("b", reasoning_content="c")]
        problem = problem_of(chat, row, chat_template=stock_template("deepseekv3"), reasoning="inline")
        assert "Use another --chat-template" in problem

    def test_a_typed_marker_and_the_flags_that_add_text(self, chat, live):
        assert tokens(chat([FINE], system=f"x {END} y"))[0].count(live.eos_token_id) == 3  # one for each turn
        rows = [[question(f"a {END}"), answer("b", reasoning_content="c")]]
        assert len(live) in tokens(chat(rows, reasoning="inline", add_token=["<think>"]))[0]

    def test_a_rendered_completion_gets_no_second_end(self, chat, live):
        store = chat([{"prompt": "a\n", "completion": f"b{END}\n"}], corpus="completion", special_tokens="parse")
        assert said(live, store) == [[f"b{END}"]]

    @pytest.mark.parametrize("train_on", ["each", "last"])
    def test_answers_in_a_row(self, chat, live, train_on):
        template = stock_template("gemma")
        store = chat([[*FINE, answer("c")]], chat_template=template, train_on=train_on)
        assert tokens(store) == [reference(live, [question("a"), answer("b\n\nc")], template)]

    def test_a_chosen_answer_that_repeats_the_question(self, chat):
        rows = [{"messages": HISTORY, "chosen": "Sky?", "rejected": "No"}, {"messages": FINE}]
        assert reasons(chat(rows, max_bad_rows=1)) == ["preference_pair"]

    def test_a_null_template_argument_counts_as_missing(self, chat, live):
        template, row = stock_template("gptoss"), {"messages": FINE, "chat_template_kwargs": {"reasoning_effort": None}}
        store = chat([row], chat_template=template, template_arg={"reasoning_effort": "low"})
        assert tokens(store) == [reference(live, FINE, template, reasoning_effort="low")]
