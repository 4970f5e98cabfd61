"""Runs each recipe of docs/trainers.md on this rank, and prints the documents that the model saw and their loss."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as distributed
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast


def run(recipe):
    model, seen = AutoModelForCausalLM.from_pretrained("model"), []

    def watch(module, arguments, keywords):
        starts = (keywords["position_ids"].flatten() == 0).nonzero().flatten()[1:]
        seen.extend(each.tolist() for each in keywords["input_ids"].flatten().tensor_split(starts))

    model.model.register_forward_pre_hook(watch, with_kwargs=True)
    steps = {"num_train_epochs": 1, "per_device_train_batch_size": 4, "learning_rate": 0.0, "optim": "sgd"}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []}
    names = {
        "model": torch.nn.parallel.DistributedDataParallel(model) if "all_reduce" in recipe else model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0),
        "tokenizer": PreTrainedTokenizerFast.from_pretrained("model"),
        "settings": {"output_dir": "run", "logging_steps": 1, **steps, **plain},
    }
    exec(recipe, names)
    if "trainer" in names:
        return seen, names["trainer"].state.log_history[-2]["loss"]
    distributed.all_reduce(loss := names["loss"].detach())
    return seen, float(loss)


distributed.init_process_group("gloo")
results = list(map(run, json.loads(Path(sys.argv[1]).read_text())))
Path(f"{distributed.get_rank()}.json").write_text(json.dumps(results))
distributed.barrier()
distributed.destroy_process_group()
