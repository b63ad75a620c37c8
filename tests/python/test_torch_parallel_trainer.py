"""Hugging Face's `Trainer` gives the same result after `parallelize` as in one process."""

import functools
import os
import runpy
import shutil
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import datasets
import peft
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

from parallel_models import make_batch, make_model
from tiercel import UserError
from tiercel.torch import AdamW, parallelize
from torch_ranks import run_ranks

ON_X, ON_Z = (2, 1, 1, 1), (1, 1, 2, 1)
ROWS_A_PASS, STEPS = 4, 4
SETTINGS = {"lr": 0.01, "eps": 1e-3}
QUIET = {"logging_steps": 1, "report_to": "none", "disable_tqdm": True, "use_cpu": True}

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


@dataclass(frozen=True)
class Case:
    model: str
    grid: tuple | None
    offloaded: bool = False


CASES = {
    2: [
        Case("llama", ON_X),
        Case("gpt2", ON_Z, True),
        Case("lora", ON_X),
        Case("llama", (1, 1, 1, 2), True),
    ],
    4: [Case("llama", (1, 2, 1, 2), True)],
}


def rows_of(batch):
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def make_trainer(case, out, **changes):
    """Rows have unequal numbers of targets, and those held out do not fill their last batch."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    settings = {
        "max_steps": STEPS,
        "per_device_train_batch_size": ROWS_A_PASS // ranks,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": SETTINGS["lr"],
        "adam_epsilon": SETTINGS["eps"],
        "weight_decay": 0.1,
        "save_steps": 2,
    }
    offloaded = (AdamW, SETTINGS | {"memory": "1MiB", "offload": out.parent})
    model = make_model(case.model)
    if case.model == "lora":
        model.lm_head.weight.data *= 4  # So that the adapters' gradients are clipped too.
    return Trainer(
        model,
        TrainingArguments(str(out), **settings | QUIET | changes),
        train_dataset=[row for seed in range(8) for row in rows_of(make_batch(seed))[3:6]],
        optimizer_cls_and_kwargs=offloaded if case.offloaded and ranks > 1 else None,
    )


def results_of(trainer):
    logged = [entry for entry in trainer.state.log_history if "loss" in entry]
    predictions = trainer.predict(rows_of(make_batch(9, rows=5))).predictions
    return {
        "losses": [entry["loss"] for entry in logged],
        "norms": [entry["grad_norm"] for entry in logged],
        "held-out loss": trainer.evaluate(rows_of(make_batch(9))[3:])["eval_loss"],
        "logits": torch.tensor(predictions),
    }


def saved_weights(out):
    (file,) = (out / f"checkpoint-{STEPS}").glob("*.safetensors")
    return load_file(file)


def copy_first_checkpoint(source, target):
    if dist.get_rank() == 0:
        shutil.copytree(source / "checkpoint-2", target / "checkpoint-2")
    dist.barrier()


def as_under_torchrun():
    warnings.filterwarnings("ignore", "parallelize keeps")
    rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
    os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    os.environ["OMP_NUM_THREADS"] = "1"
    AcceleratorState._reset_state(reset_partial_state=True)


def train_and_resume(folder):
    as_under_torchrun()
    results = []
    for index, case in enumerate(CASES[dist.get_world_size()]):
        whole, resumed = folder / f"whole-{index}", folder / f"resumed-{index}"
        first = parallelize(make_trainer(case, whole), case.grid, seq_len=7)
        first.train()
        dist.barrier()
        copy_first_checkpoint(whole, resumed)
        second = parallelize(make_trainer(case, resumed))
        second.train(resume_from_checkpoint=True)
        results.append([results_of(first), results_of(second)])
    return results


@pytest.fixture(scope="module")
def sequential(tmp_path_factory):
    @functools.cache
    def run(model):
        out = tmp_path_factory.mktemp(model)
        trainer = make_trainer(Case(model, None), out)
        trainer.train()
        return results_of(trainer), out

    return run


@pytest.mark.parametrize("ranks", CASES)
def test_the_trainer_matches_one_process_and_resumes(ranks, sequential, tmp_path):
    """A resume is given no grid, and takes the checkpoint's."""
    results = run_ranks(ranks, train_and_resume, tmp_path)
    for index, case in enumerate(CASES[ranks]):
        expected, expected_out = sequential(case.model)
        assert min(expected["norms"]) > 1, "the default clipping should act at every step"
        for whole, resumed in (each[index] for each in results):
            torch.testing.assert_close(whole, expected, rtol=1e-4, atol=1e-5)
            torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
        weights = saved_weights(tmp_path / f"whole-{index}")
        torch.testing.assert_close(weights, saved_weights(expected_out), rtol=0, atol=1e-5)
        resumed = saved_weights(tmp_path / f"resumed-{index}")
        torch.testing.assert_close(resumed, weights, rtol=0, atol=0)


def supervised_run(out, grid=None):
    """With adapters that the trainer adds, recomputation, and rows that it pads itself."""
    ranks = 2 if grid else 1
    if grid:
        as_under_torchrun()
    words = tokenizers.models.WordLevel({"pad": 0, "begin": 1, "end": 2}, "pad")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="end", pad_token="pad"
    )
    rows = [{"input_ids": list(range(3 + row, 7 + 3 * row))} for row in range(8)]
    settings = {"per_device_train_batch_size": 4 // ranks, "learning_rate": 0.01, "bf16": False}
    trainer = trl.SFTTrainer(
        make_model("mistral"),
        trl.SFTConfig(str(out), **settings | QUIET, max_steps=STEPS, adam_epsilon=1e-3),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=3, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    (parallelize(trainer, grid) if grid else trainer).train()


def test_a_subclass_of_trainer_matches_too(tmp_path):
    supervised_run(tmp_path / "alone")
    run_ranks(2, supervised_run, tmp_path / "split", ON_X)
    split, alone = (saved_weights(tmp_path / name) for name in ("split", "alone"))
    torch.testing.assert_close(split, alone, rtol=0, atol=1e-5)


def resume_elsewhere_and_make_mistakes(folder, sequential_out):
    as_under_torchrun()
    for name, offloaded in (("torch", False), ("ours", True)):
        case = Case("llama", ON_X, offloaded)
        copy_first_checkpoint(sequential_out, folder / name)
        parallelize(make_trainer(case, folder / name), ON_X).train(resume_from_checkpoint=True)
    dist.barrier()

    with pytest.raises(UserError, match=r"Give parallelize grid=\(2, 1, 1, D\)"):
        parallelize(make_trainer(case, folder / "ours"), ON_Z).train(resume_from_checkpoint=True)
    trainer = make_trainer(case, folder / "late")
    parallelize(trainer.model, ON_Z)
    with pytest.raises(UserError, match=r"call tiercel.torch.parallelize\(trainer\)"):
        trainer.train()
    parallelize(trainer).train()
    with pytest.raises(UserError, match="parallel already"):
        parallelize(trainer)
    with pytest.raises(UserError, match="`save_on_each_node`"):
        parallelize(make_trainer(case, folder / "refused", save_on_each_node=True))

    make_model("llama").save_pretrained(folder / "base")
    dist.barrier()
    example = Path(__file__).parents[2] / "examples" / "pytorch" / "parallel_trainer.py"
    with mock.patch.object(sys, "argv", ["", str(folder / "base"), str(folder / "tuned")]):
        runpy.run_path(str(example), run_name="__main__")


def test_other_checkpoints_mistakes_and_the_example(sequential, tmp_path):
    _, out = sequential("llama")
    run_ranks(2, resume_elsewhere_and_make_mistakes, tmp_path, out)
    for name in ("torch", "ours", "late"):
        weights = saved_weights(tmp_path / name)
        torch.testing.assert_close(weights, saved_weights(out), rtol=0, atol=1e-5)
    with pytest.raises(UserError, match="was saved by one rank"):
        make_trainer(Case("llama", None), tmp_path / "torch", max_steps=5).train(True)

    counting = torch.arange(32)[None]
    before, after = (
        transformers.LlamaForCausalLM.from_pretrained(tmp_path / name)(counting, labels=counting)
        for name in ("base", "tuned")
    )
    assert after.loss < before.loss - 0.1
