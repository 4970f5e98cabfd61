"""Opens a mix or megatron-core's blend in a process of its own, reads random rows, and prints what that took."""

import json
import os
import random
import re
import sys
import time
from pathlib import Path
from typing import Any

END_OF_TEXT = 50256


def open_mix(paths: list[str], job: dict[str, Any]) -> tuple[Any, float]:
    started = time.perf_counter()  # before the imports, which a rank pays for too
    import tokenmill

    stores, seq_len = dict(zip(paths, job["weights"], strict=True)), job["seq_len"]
    flags = {"eos_token": END_OF_TEXT, "seq_len": seq_len, "pack": "concat", "shuffle": True}
    return tokenmill.mix(stores, tokens=job["rows"] * seq_len, plan_folder=job["plans"], **flags), started


def open_megatron(paths: list[str], job: dict[str, Any]) -> tuple[Any, float]:
    """Its quickest setting: no attention mask, and positions that run on across documents."""
    import torch.distributed as distributed
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    class Tokenizer:
        vocab_size, eod, pad = END_OF_TEXT + 1, END_OF_TEXT, -1
        unique_identifiers = "gpt2"

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=job["seq_len"],
        blend=(paths, job["weights"]),
        split="100,0,0",
        path_to_cache=job["plans"],
        tokenizer=Tokenizer(),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    started = time.perf_counter()
    return BlendedMegatronDatasetBuilder(GPTDataset, [job["rows"], 0, 0], lambda: True, config).build()[0], started


def main(side: str, job: dict[str, Any], paths: list[str]) -> None:
    rows, started = {"mix": open_mix, "megatron": open_megatron}[side](paths, job)
    open_s = time.perf_counter() - started
    for seed in (0, 1):  # the first brings the pages in
        indices = random.Random(seed).choices(range(len(rows)), k=job["reads"])
        started = time.perf_counter()
        for index in indices:
            assert len(rows[index]["labels"]) == job["seq_len"]
    rows_per_s = len(indices) / (time.perf_counter() - started)
    own_kb = re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    print(json.dumps({"open_s": open_s, "rows_per_s": rows_per_s, "own_bytes": int(own_kb) * 1024}))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3:])
