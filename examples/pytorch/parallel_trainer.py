"""Teaches a language model to count, with the Hugging Face Trainer on all ranks.

torchrun --nproc-per-node 4 examples/pytorch/parallel_trainer.py distilbert/distilgpt2 tuned

Run it again to resume. The marked lines are new to a sequential script.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import tiercel.torch

source, out = sys.argv[1:]
rows = torch.arange(32) + torch.arange(16)[:, None]
arguments = TrainingArguments(
    out,
    max_steps=8,
    per_device_train_batch_size=2,
    learning_rate=1e-3,
    save_steps=4,
    logging_steps=1,
    report_to="none",
    use_cpu=not torch.accelerator.is_available(),  # new: otherwise CPUs do not count as ranks
)
trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
    arguments,
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
)
tiercel.torch.parallelize(trainer, seq_len=32)  # new
trainer.train(resume_from_checkpoint=get_last_checkpoint(out) if Path(out).is_dir() else None)
trainer.save_model()
