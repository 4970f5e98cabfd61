"""`--corpus completion` and `--add-token`, and masks on the makers' own vocabularies."""

import importlib
import random
import re

import pytest
from helpers import EOT, SMOL, answer, question, said, sample_file, stock_template, tokens, trained_runs
from makers import FILES, maker, mistral, shipped

import tokenmill

MARKERS = ["<|im_start|>", "<|im_end|>"]
DIALOG = [question("Name a mill's part."), answer("Das Mühlrad 🙂"), question("再来"), answer("Stones.\n\n1. Two")]
TEKKEN_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ raise_exception('') if (m.role == 'user') != (loop.index0 is even) }}"
    "{{ '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content + eos_token }}{% endfor %}"
)


def random_pairs(count):
    draw, words = (
        random.Random(0),
        ["mill", " ", "\n", "\n\n", "Mühle", "磨坊", "🙂", "e\u0301", "42", ".", "<|endoftext|>"],
    )
    return [
        ("".join(draw.choices(words, k=draw.randrange(6))), "".join(draw.choices(words, k=4)) + "s")
        for _ in range(count)
    ]


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_strings_are_one_text_with_a_mask_from_offsets(build, auto_tokenizer, engine, capsys):
    pairs, live = random_pairs(300), auto_tokenizer("gpt2")
    store = build([{"prompt": a, "completion": b} for a, b in pairs], corpus="completion", engine=engine)
    for (prompt, completion), sample in zip(pairs, store, strict=True):
        whole = live(prompt + completion, split_special_tokens=True, return_offsets_mapping=True)
        mask = [int(end > len(prompt)) for _, end in whole.offset_mapping]
        assert sample == {"tokens": [*whole.input_ids, EOT], "loss_masks": [*mask, 1]}
    assert tokenmill.verify(store.path, deep=True) and not capsys.readouterr().err


def test_strings_at_the_edges(build, encode):
    rows = [{"prompt": "a", "completion": text} for text in (" b<|endoftext|>", "<|endoftext|>", "", None)]
    store = build(rows, corpus="completion")
    assert list(map(trained_runs, store)) == [[[*encode(" b"), EOT]], [[EOT]]]
    assert store.statistics["rows"]["dropped"] == {"nothing_to_train_on": 2}
    with pytest.raises(tokenmill.TokenmillError, match="--system means nothing"):
        build(rows, corpus="completion", system="Be brief.")
    with pytest.raises(tokenmill.UsageError, match="gpt2 has no chat template"):
        build([{"prompt": DIALOG[:1], "completion": DIALOG[1:2]}], corpus="completion")


def test_lists_train_on_the_completion_alone(chat, live):
    store = chat([{"prompt": DIALOG[:3], "completion": DIALOG[3:]}], corpus="completion")
    assert tokens(store) == [live.apply_chat_template(DIALOG, return_dict=False)]
    assert said(live, store) == [[DIALOG[3]["content"] + "<|im_end|>"]]


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["Llama 3", "Qwen", "tekken"])
def test_strings_get_the_makers_start_and_end(build, name):
    own, rows = maker(name), [{"prompt": "The sky is", "completion": " blue, 蓝."}]
    (sample,) = store = build(rows, corpus="completion", tokenizer=shipped(*FILES[name]))
    assert sample["tokens"] == [*filter(None, [own.bos]), *own.encode("The sky is blue, 蓝."), own.eos]
    assert trained_runs(sample) == [[*own.encode(" blue, 蓝."), own.eos]] and tokenmill.verify(store.path, deep=True)


@pytest.mark.heavy
def test_llama_3_against_metas_formatter(build):
    path, own = shipped(*FILES["Llama 3"]), maker("Llama 3")
    modules = (
        importlib.import_module(f"llama_models.{name}")
        for name in ("llama3.chat_format", "llama3.tokenizer", "datatypes")
    )
    chat_format, tokenizer, datatypes = modules
    formatter = chat_format.ChatFormat(tokenizer.Tokenizer(path))
    messages = [datatypes.RawMessage(**message) for message in DIALOG]
    store = build([DIALOG], corpus="chat", tokenizer=path, chat_template=stock_template("llama3"), train_on="each")
    for end, sample in zip((1, 3), store, strict=True):
        prompt = formatter.encode_dialog_prompt(messages[:end]).tokens
        reply = [*own.encode(DIALOG[end]["content"]), own.special_tokens["<|eot_id|>"]]
        assert sample == {"tokens": prompt + reply, "loss_masks": [0] * len(prompt) + [1] * len(reply)}


@pytest.mark.heavy
def test_qwens_masks(build):
    own = maker("Qwen")
    (sample,) = build([DIALOG], corpus="chat", tokenizer=shipped(*FILES["Qwen"]), chat_template=stock_template("qwen2"))
    assert trained_runs(sample) == [own.encode(turn["content"] + "<|im_end|>", parse=True) for turn in DIALOG[1::2]]


@pytest.mark.heavy
def test_tekken_against_mistrals_formatter(build):
    path, request = shipped(*FILES["tekken"]), mistral("protocol.instruct.request").ChatCompletionRequest
    modes = mistral("protocol.instruct.validator").ValidationMode
    own = mistral("tokens.tokenizers.mistral").MistralTokenizer
    dialog = [*DIALOG[:2], answer("And the stones."), *DIALOG[2:]]
    (sample,) = build([dialog], corpus="chat", tokenizer=path, chat_template=TEKKEN_TEMPLATE)
    whole = own.from_file(str(path), mode=modes.finetuning).encode_chat_completion(request(messages=dialog)).tokens
    prompt = own.from_file(str(path), mode=modes.test).encode_chat_completion(request(messages=dialog[:-1])).tokens
    assert sample["tokens"] == whole and trained_runs(sample)[1:] == [whole[len(prompt) :]]


def test_a_borrowed_template_needs_its_markers(build):
    with pytest.raises(
        tokenmill.UsageError, match=re.escape("Add --add-token '<|im_start|>' --add-token '<|im_end|>'")
    ):
        build([DIALOG], corpus="chat", chat_template=stock_template("qwen2_5"))


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["gpt2", *(pytest.param(each, marks=pytest.mark.heavy) for each in (SMOL, "llama"))])
def test_added_tokens_are_those_of_transformers(build, name, capsys, tmp_path):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    given, added, template = name, ["<|tool|>", *MARKERS], stock_template("qwen2_5")
    if name == "llama":
        given, name = sample_file("tokenizer/tokenizer.model"), tmp_path
        (tmp_path / "tokenizer.model").write_bytes(given.read_bytes())
        (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    live = (PreTrainedTokenizerFast if name == SMOL else AutoTokenizer).from_pretrained(name)
    live.add_special_tokens({"additional_special_tokens": added})
    settings = {"tokenizer": given, "chat_template": template, "add_token": added, "output": tmp_path / "out"}
    store = build([DIALOG], corpus="chat", quiet=False, **settings)
    summary = capsys.readouterr().err
    assert f"has {len(live):,} tokens" in summary and "resize" in summary and "lacks" not in summary
    assert tokens(store) == [live.apply_chat_template(DIALOG, chat_template=template.read_text(), return_dict=False)]
    assert {run[-1] for run in trained_runs(store[0])} == {live.convert_tokens_to_ids("<|im_end|>")}
    saved = AutoTokenizer.from_pretrained(store.path / "tokenizer")
    assert (len(saved), saved.eos_token) == (len(live), live.eos_token)
    assert [saved.apply_chat_template(DIALOG, return_dict=False)] == tokens(store)
    assert tokenmill.verify(store.path, deep=True)
    assert (tokenmill.merge(store, tmp_path / "merged", quiet=True).path / "tokenizer/tokenizer_config.json").exists()
