"""An epoch of TRL's `SFTTrainer`, with one record in each micro-batch, which spares it padding."""

import os
import time
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from benchmarks import process
from benchmarks.peers import common
from benchmarks.peers.common import Request


class StepClock(transformers.TrainerCallback):  # type: ignore[misc]
    """Notes when each step ends, and the real tokens that the model has seen by then."""

    def __init__(self) -> None:
        self.tokens = 0
        self.marks = [(time.perf_counter(), 0)]

    def count(self, _module: Any, _arguments: Any, inputs: dict[str, Any]) -> None:
        mask = inputs.get("attention_mask")
        self.tokens += inputs["input_ids"].numel() if mask is None else int(mask.sum())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.marks.append((time.perf_counter(), self.tokens))


def train(request: Request) -> object:
    mixed = request.precision == "bf16"
    # Frozen weights in bf16 spare autocast their conversion. Trained ones need their fp32 master.
    dtype = torch.bfloat16 if mixed and request.lora_rank else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(request.model, dtype=dtype)
    clock = StepClock()
    model.base_model.register_forward_pre_hook(clock.count, with_kwargs=True)
    settings = trl.SFTConfig(
        output_dir=request.folder,
        use_cpu=True,
        bf16=mixed,
        gradient_checkpointing=False,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=request.records_in_a_step,
        num_train_epochs=1,
        max_length=None,
        # The bf16 kernels gain more from round sizes than this padding costs.
        pad_to_multiple_of=32 if mixed else None,
        optim="adamw_torch_fused",
        learning_rate=common.LEARNING_RATE,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rank = request.lora_rank
    adapter = (
        peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None
    )
    records = datasets.Dataset.from_json(request.data, cache_dir=request.folder)
    trl.SFTTrainer(
        model, settings, train_dataset=records, peft_config=adapter, callbacks=[clock]
    ).train()
    return {"marks": clock.marks, "peak_bytes": process.peak_resident_bytes(os.getpid())}


if __name__ == "__main__":
    common.serve(train)
