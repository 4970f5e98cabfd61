"""A mix under real torch and transformers, and the example that goes from a recipe to a resumed run."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, documents, random_texts, run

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
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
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


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_rows_have_the_loss_of_their_documents_alone(build, attention):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    store = build(documents(random_texts(12, max_words=8)))
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=50257, use_cache=False, initializer_range=0.5, **sizes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)

    def total_loss(batch_size, **flags):
        loader = torch.utils.data.DataLoader(tokenmill.mix(store, eos=True, quiet=True, **flags), batch_size)
        with torch.no_grad():
            return sum(float(model(**batch, num_items_in_batch=1).loss) for batch in loader)

    alone, packed = total_loss(1), {"seq_len": 64, "pack": "best-fit"}
    assert total_loss(2, **packed) == pytest.approx(alone, rel=1e-5)
    assert total_loss(2, **packed, separate_documents=False) != pytest.approx(alone, rel=1e-3)
