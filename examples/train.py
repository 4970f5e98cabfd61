"""Trains a tiny Llama straight from a store, and resumes where it stopped, on any number of processes.

tokenmill run examples/pretrain.toml
torchrun --nproc-per-node 2 examples/train.py examples/stores/selected.lazy run --steps 5
python examples/train.py examples/stores/selected.lazy run
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as distributed
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import tokenmill

GLOBAL_BATCH_SIZE = 4


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a tiny model from a mix.")
    parser.add_argument("store")
    parser.add_argument("folder", type=Path, help="for the checkpoint and the receipt")
    parser.add_argument("--steps", type=int, help="stop after this step")
    arguments = parser.parse_args()
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1:
        distributed.init_process_group("gloo")
    # The model must be freed first: if DistributedDataParallel outlives its gloo group, torch can deadlock on the GIL.
    train(arguments.store, arguments.folder, arguments.steps, rank, world_size)
    if world_size > 1:
        distributed.destroy_process_group()


def train(store: str, folder: Path, last_step: int | None, rank: int, world_size: int) -> None:
    """Train from the folder's checkpoint, if it has one, up to `last_step` or the end of the data."""
    # With a receipt, a run whose stores or settings have changed refuses to resume.
    receipt = folder / "data.tokenmill.json"
    rows = tokenmill.mix(store, seq_len=32, pack="concat", shuffle=True, receipt=receipt)

    torch.manual_seed(0)
    vocab_size = tokenmill.load(store).manifest["tokenizer"]["vocab_size"]
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    step, row, checkpoint = 0, 0, folder / "checkpoint.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step, row = saved["step"], saved["row"]  # the row is all that the data needs, whatever the batch size
    replica = torch.nn.parallel.DistributedDataParallel(model) if world_size > 1 else model

    batches = rows.batches(GLOBAL_BATCH_SIZE, first_row=row, rank=rank, world_size=world_size)
    for batch in DataLoader(rows, batch_sampler=batches, collate_fn=tokenmill.collate):
        if last_step is not None and step >= last_step:
            break
        # The mean over the labels of the global batch is the same for any number of ranks.
        loss = replica(**batch, num_items_in_batch=summed((batch["labels"] != -100).sum())).loss
        (loss * world_size).backward()
        optimizer.step()
        optimizer.zero_grad()
        step, row, global_loss = step + 1, row + GLOBAL_BATCH_SIZE, summed(loss.detach())
        if rank == 0:
            print(f"step {step} loss {global_loss:.4f}", flush=True)
            partial = checkpoint.with_suffix(".partial")
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "step": step, "row": row}, partial)
            partial.replace(checkpoint)


def summed(value: torch.Tensor) -> torch.Tensor:
    """Return the sum of a value over all ranks."""
    if distributed.is_initialized():
        distributed.all_reduce(value := value.clone())
    return value


if __name__ == "__main__":
    main()
