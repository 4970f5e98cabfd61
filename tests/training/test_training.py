"""A mix under real torch and transformers, and the example that goes from a recipe to a resumed run."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, SMOL, answer, blocks_in, documents, parquet_rows, question, random_texts, run, tokens

import tokenmill

pytestmark = pytest.mark.heavy

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
# Prints each global batch from the step that is given, up to another.
GATHERING = """
import os, sys, torch, torch.distributed as distributed, tokenmill

if __name__ == "__main__":
    store, start, stop, method = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    rows = tokenmill.mix(store, eos=True, seq_len=16, pack="concat", shuffle=True)
    sampler = rows.batches(6, start, rank, world_size)
    loader = torch.utils.data.DataLoader(rows, batch_sampler=sampler, num_workers=1, multiprocessing_context=method)
    if world_size > 1:
        distributed.init_process_group("gloo")
    for _, batch in zip(range(start, stop), loader):
        shares = [batch["input_ids"].clone() for _ in range(world_size)]
        if world_size > 1:
            distributed.all_gather(shares, batch["input_ids"])
        if rank == 0:
            print(torch.cat(shares).flatten().tolist())
    if world_size > 1:
        distributed.destroy_process_group()  # or gloo's threads may abort the interpreter as it ends
"""


def output_of(*command, cwd):
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "ACCELERATE_USE_CPU": "1",
        "HF_DATASETS_CACHE": str(cwd / "cache"),
    }
    process = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()


def test_two_ranks_stop_and_one_resumes_with_the_same_batches(build, tmp_path):
    import numpy as np

    store = build(documents(random_texts(100))).path
    (tmp_path / "gather.py").write_text(GATHERING)
    found = output_of(*TORCHRUN, "gather.py", store, 0, 3, "fork", cwd=tmp_path)
    found += output_of(sys.executable, "gather.py", store, 3, 7, "spawn", cwd=tmp_path)
    tokenmill.export(store, tmp_path / "out.bin", "flat", eos=True, seq_len=16, pack="concat", shuffle=True)
    assert found == list(map(str, np.fromfile(tmp_path / "out.bin", np.uint16, 7 * 96).reshape(7, 96).tolist()))


def test_the_example_resumes_with_the_losses_of_one_run(tmp_path, gpt2):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("stores"))
    run("run", "examples/pretrain.toml", cwd=tmp_path)
    assert (tmp_path / "examples/stores/mix.tokenmill.json").exists()
    train = ["examples/train.py", "examples/stores/selected.lazy"]
    whole = output_of(sys.executable, *train, "whole", "--steps", 8, cwd=tmp_path)
    resumed = output_of(*TORCHRUN, *train, "resumed", "--steps", 3, cwd=tmp_path)
    resumed += output_of(sys.executable, *train, "resumed", "--steps", 8, cwd=tmp_path)
    expected, found = ([float(line.split()[-1]) for line in lines] for lines in (whole, resumed))
    assert found == pytest.approx(expected, abs=3e-4) and len(found) == 8 and found[-1] < found[0]


def tiny_model(vocab_size=50257, attention="sdpa"):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=vocab_size, initializer_range=0.5, **sizes)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def loss_alone(model, samples):
    """The summed loss of samples that the model is given one by one."""
    import torch

    pairs = ((torch.tensor([each["tokens"]]), torch.tensor([each["loss_masks"]]) == 1) for each in samples)
    with torch.no_grad():
        return sum(float(model(ids, labels=ids.where(mask, -100), num_items_in_batch=1).loss) for ids, mask in pairs)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_packed_rows_have_the_loss_of_their_documents_alone(build, attention, batch_size):
    import torch

    store, model = build(documents(random_texts(12, max_words=8))), tiny_model(attention=attention)

    def total_loss(**flags):
        rows = tokenmill.mix(store, seq_len=64, pack="best-fit", eos=False, quiet=True, **flags)
        with torch.no_grad():
            batches = torch.utils.data.DataLoader(rows, batch_size, collate_fn=tokenmill.collate)
            return sum(float(model(**batch, num_items_in_batch=1).loss) for batch in batches)

    assert total_loss() == pytest.approx(loss_alone(model, store), rel=1e-5)
    assert total_loss(separate_documents=False) != pytest.approx(loss_alone(model, store), rel=1e-3)


def test_a_batch_is_that_of_transformers_flattening_collator(build, tmp_path):
    from transformers import DataCollatorWithFlattening

    store, flags = build(documents(random_texts(12, max_words=8))), {"seq_len": 64, "pack": "best-fit", "eos": False}
    tokenmill.export(store, tmp_path / "out.parquet", "parquet", **flags)
    rows, exported = tokenmill.mix(store, format="parquet", **flags), parquet_rows(tmp_path / "out.parquet")
    samples = [{"input_ids": store[each["index"]]["tokens"]} for row in range(len(rows)) for each in rows.origins(row)]
    theirs = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(samples)
    for given in [rows, exported, [{**row, "position_ids": None} for row in exported]]:
        ours = tokenmill.collate(given)
        assert ours.pop("use_cache") is False and ours.keys() == theirs.keys()
        for key, value in theirs.items():
            assert (
                ours[key] == value if type(value) is int else ours[key].equal(value) and ours[key].dtype == value.dtype
            )


def test_flash_attention_is_given_the_documents(build, monkeypatch):
    """No kernel runs on a CPU, so this follows a batch through transformers up to the call of one."""
    from transformers import modeling_flash_attention_utils as flash

    store, model, offsets = build(documents(random_texts(12, max_words=8))), tiny_model(), []

    def kernel(query, key, value, cu_seqlens_q, **_):
        offsets.append(cu_seqlens_q.diff().tolist())
        return query

    monkeypatch.setattr(
        flash, "lazy_import_flash_attention", lambda *_, **__: ((None, kernel, None, None, None), [lambda **_: {}] * 2)
    )
    model.config._attn_implementation = "flash_attention_2"
    rows = tokenmill.mix(store, seq_len=64, pack="best-fit", format="parquet")
    model(**tokenmill.collate(rows))
    assert len(rows) > 1 and [sorted(each) for each in offsets] == [sorted(store.lengths + 1)] * 2


def test_each_recipe_sees_each_row_once_with_the_loss_of_the_samples_alone(build, auto_tokenizer, tmp_path):
    dialogs = [[question(f"Count to {n}."), answer(" ".join(map(str, range(n % 5 + 1))))] for n in range(32)]
    store = build(dialogs, corpus="chat", tokenizer=SMOL, output=tmp_path / "chat.lazy")
    (command,) = re.findall(r"tokenmill (export chat.lazy .*)", (ROOT / "docs/trainers.md").read_text())
    assert command in (ROOT / "README.md").read_text()
    seq_len = str(2 * store.lengths.max())  # so that each of 16 rows has two samples, and they make two steps
    run(*command.replace("4096", seq_len).split(), cwd=tmp_path)
    last_step = [each["index"] for row in range(8, 16) for each in _packed(store, seq_len).origins(row)]
    (model := tiny_model(49152)).save_pretrained(tmp_path / "model")
    auto_tokenizer(SMOL).save_pretrained(tmp_path / "model")
    recipes = [block.replace("4096", seq_len) for block in blocks_in(ROOT / "docs/trainers.md", "python")]
    assert len(recipes) == 4 and all("tokenmill.collate" in recipe for recipe in recipes)
    recipes.append(
        recipes[-1].replace("    data_collator=tokenmill.collate,\n", "").replace("None,", "None, padding_free=True,")
    )
    (tmp_path / "recipes.json").write_text(json.dumps(recipes))
    output_of(*TORCHRUN, Path(__file__).with_name("run_recipes.py"), "recipes.json", cwd=tmp_path)

    expected = loss_alone(model, [store[n] for n in last_step]) / sum(sum(store[n]["loss_masks"]) for n in last_step)
    for (first, loss), (second, _) in zip(
        *(json.loads((tmp_path / f"{n}.json").read_text()) for n in (0, 1)), strict=True
    ):
        unpadded = [each for each in first + second if len(set(each)) > 1]
        assert sorted(unpadded) == sorted(tokens(store)) and loss == pytest.approx(expected, rel=1e-3)


def _packed(store, seq_len):
    return tokenmill.mix(store, seq_len=int(seq_len), pack="best-fit", overflow="drop", shuffle=True, quiet=True)


def test_accelerate_may_not_share_out_one_ranks_share(build):
    from accelerate.data_loader import prepare_data_loader
    from torch.utils.data import DataLoader

    rows = tokenmill.mix(build(documents(random_texts(20))))
    with pytest.raises(tokenmill.UsageError, match="split_batches=True"):
        prepare_data_loader(DataLoader(rows, batch_sampler=rows.batches(4, 0, 1, 2)), num_processes=2, process_index=1)


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
@pytest.mark.parametrize("flags", [{}, {"split": {"train": 1, "test": 1}}, {"shards": 2}])
def test_datasets_loads_the_folder_of_an_export(build, tmp_path, format, flags):
    from datasets import load_dataset

    store, output = build(documents(random_texts(20))), tmp_path / f"set/rows.{format}"
    tokenmill.export(store, output, format, **flags)
    loaded = load_dataset(str(output.parent), cache_dir=tmp_path / "cache")
    assert sorted(row for split in loaded.values() for row in split["input_ids"]) == sorted(tokens(store))
    assert "Row 0" in run("show", f"{output}.tokenmill.json", 0).stdout
