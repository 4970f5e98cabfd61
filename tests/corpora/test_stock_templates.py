"""Every stock template in the trl package, against transformers' rendering and its `_training` twin's spans."""

import datetime
import itertools
import re

import pytest
from helpers import TOOLS, answer, call, question, result, stock_template

from tokenmill.core.settings import Settings
from tokenmill.corpora import BadRow
from tokenmill.corpora.chat.masking import ChatTemplates, Masker
from tokenmill.corpora.chat.shapes import from_chat
from tokenmill.corpora.chat.template import Template
from tokenmill.corpora.chat.turns import TurnFinder
from tokenmill.workers.rule import Context

NAMES = sorted(path.stem for path in stock_template("qwen3").parent.glob("*.jinja") if "_training" not in path.name)
QUICK = ("gemma4", "glm4moe", "gptoss", "llama3_1", "mistral_large_4", "phi3", "qwen3", "deepseekv3_v2")
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
CASES = {
    "one": [question("Q1 A1"), answer("A1")],
    "two": [question("Q1"), answer(" A1 "), question("Q2"), answer("A2")],
    "system": [{"role": "system", "content": "Q0"}, question("Q1"), answer("A1"), question("Q2")],
    "reasoning": [question("Q1"), answer("A1", reasoning_content="R1"), question("Q2"), answer("A2", thinking="R2")],
    "inline reasoning": [question("Q1"), answer("<think>\nR1\n</think>\n\nA1")],
    "tools": [question("Q1"), call(), result("Q2"), call(), result("Q3"), answer("A1")],
    "tools, unanswered": [question("Q1"), call()],
}
# These lists are in docs/chat.md too.
WITHOUT_TOOLS = """
    cohere cohere2 gemma gemma3 idefics2 idefics3 lfm2 lfm2_v3 llama3 llama3_1_v2 llava_next mistral mistral_v2
    mistral_v3 olmo3_think olmo3_think_v2 olmo3_think_v3 phi3 phi3_5 phi4 phi4_mini phi4_mini_reasoning qwen2
    qwen2_5_vl qwen2_base smollm2 smolvlm smolvlm_v2
""".split()  # noqa: SIM905
WITHOUT_SYSTEM = ("gemma", "mistral_v3")
TWIN_SKIPS_REASONING = ("laguna", "laguna_v2", "qwen3_5_nothink")
TAKE_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")
OWN_SPELLING_OF_CALLS = WITHOUT_LIST_OF_TOOLS = ("deepseekv3", "deepseek_r1")


def with_both_names_for_reasoning(message):
    """Recent releases of transformers do this themselves, but the last one for Python 3.10 does not."""
    reasoning = message.get("reasoning_content") or message.get("thinking")
    return {**message, "reasoning_content": reasoning, "thinking": reasoning} if reasoning else message


def rendered(path, messages, tools):
    from transformers.utils.chat_template_utils import render_jinja_template

    source, messages = path.read_text(), list(map(with_both_names_for_reasoning, messages))
    (text,), spans = render_jinja_template(
        [messages], tools, chat_template=source, return_assistant_tokens_mask="_training" in path.name, **TOKENS
    )
    return text, spans and spans[0]


def trained(text, spans):
    return {at for start, end in spans for at in range(start, min(end, len(text))) if not text[at].isspace()}


def as_parts(message):
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.heavy) for n in NAMES])
def test_a_stock_template(name):
    path, twin = stock_template(name), stock_template(f"{name}_training")
    finder = TurnFinder(Template(path.read_text(), TOKENS, datetime.date.today()), {"bos": "<s>", "eos": "</s>"})
    for case, messages in CASES.items():
        tools = TOOLS if "tools" in case else None
        conversation = from_chat({"messages": messages, "tools": tools})
        if tools and name.startswith(WITHOUT_LIST_OF_TOOLS):
            with pytest.raises(BadRow, match="its tools"):
                finder.find(conversation)
            listed = {"role": "system", "content": f"Tools: {tools}"}
            conversation = from_chat({"messages": [listed, *messages], "tools": tools})
        if (tools and name in WITHOUT_TOOLS) or (case == "system" and name in WITHOUT_SYSTEM):
            with pytest.raises(BadRow):
                finder.find(conversation)
            continue
        text, spans, _ = finder.find(conversation)
        said = "".join(text[start:end] for start, end in spans)
        assert not any(f"Q{n}" in said for n in range(4)), case
        assert said.count("grind") >= sum("tool_calls" in message for message in messages), case
        assert all(message["content"][-2:].strip() in said for message in messages if message["role"] == "assistant"), (
            case
        )

        messages = list(map(as_parts, messages)) if name in TAKE_PARTS else messages
        if not (tools and name.startswith(OWN_SPELLING_OF_CALLS)):
            assert text == rendered(path, messages, tools)[0], case
        if (
            twin.exists()
            and len(conversation.messages) == len(messages)
            and not ("reasoning" in case and name in TWIN_SKIPS_REASONING)
        ):
            twin_text, twin_spans = rendered(twin, messages, tools)
            if twin_text.startswith(text):  # GLM's twins add a last end token
                assert trained(text, spans) == trained(text, twin_spans), case


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.heavy) for n in NAMES])
def test_whatever_a_stock_template_leaves_out_is_known(name, smol):
    """Each word of a row is in its sample, or else the row is bad or has a remark. And no remark is idle."""
    settings = Settings(chat_template=stock_template(name), train_on="assistant")
    masker = Masker(smol, settings, ChatTemplates(smol, settings))
    tools = [{"type": "function", "function": {**TOOLS[0]["function"], "description": "Use WORD2"}}]
    rows = {
        "developer": [{"role": "developer", "content": "WORD1"}, question("Q"), answer("A")],
        "late system": [question("Q"), answer("A"), {"role": "system", "content": "WORD1"}, question("Q"), answer("A")],
        "reasoning": [question("Q"), answer("A", reasoning="WORD1"), question("Q"), answer("<think>WORD2</think>A")],
        "parts": [question([{"type": "text", "text": f"WORD{n}"} for n in (1, 2)]), answer("A")],
        "beside a call": {"messages": [question("Q"), {**call({"a": "WORD3"}), "content": "WORD1"}], "tools": tools},
        "two answers": [question("Q"), answer("WORD1"), answer("WORD2"), question("Q"), answer("WORD3")],
    }
    for case, row in rows.items():
        context = Context()
        try:
            ((ids, runs),) = masker.mask(from_chat(row), context)
        except BadRow:
            assert case != "two answers"
            continue
        text, words = smol.DecodeIds(ids), re.findall(r"WORD\d", str(row))
        assert all(word in text for word in words) != any("leaves out" in each for each in context.remarks), case
        if case == "two answers":
            spans = list(itertools.pairwise([0, *itertools.accumulate(runs)]))[1::2]
            assert re.findall(r"WORD\d|Q", "".join(smol.DecodeIds(ids[a:b]) for a, b in spans)) == words
