"""Teaches a language model to count, on all ranks. The marked lines are new to a sequential loop.

torchrun --nproc-per-node 4 examples/pytorch/parallel_loop.py distilbert/distilgpt2 tuned
"""

import sys

import torch
from transformers import AutoModelForCausalLM

import tiercel.torch

source, out = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).train()
model = tiercel.torch.parallelize(model, batch_size=8, seq_len=32)  # new
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for step in range(8):
    ids = torch.arange(32) + torch.arange(8)[:, None] + step
    ids = model.parallel.share(ids)  # new
    loss = model(ids, labels=ids).loss
    loss = model.parallel.mean(loss, targets=ids[:, 1:].numel())  # new
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step + 1}: loss {loss.item():.3f}, gradient norm {norm:.3f}")

model.save_pretrained(out)  # All ranks gather the weights, and the first writes them.
