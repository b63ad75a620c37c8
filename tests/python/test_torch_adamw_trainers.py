"""`tiercel.torch.AdamW` under Lightning and Hugging Face's `Trainer`, against PyTorch's."""

import os
import shutil
import subprocess
import sys

import lightning
import pytest
import torch
import transformers

from optimizers import Peak, assert_same_bits
from tiercel.torch import AdamW

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

LAYERS, WIDTH = 64, 2**19
STATE_BYTES = 8 * LAYERS * WIDTH
ROWS = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))


class Network(torch.nn.Module):
    """It uses only the head of each layer, so any width trains alike."""

    def __init__(self, width):
        super().__init__()
        generator = torch.Generator().manual_seed(1)
        self.layers = torch.nn.ParameterList(torch.zeros(width) for _ in range(LAYERS))
        for layer in self.layers:
            layer.data[:64] = torch.randn(64, generator=generator)

    def forward(self, rows):
        return {"loss": sum((layer[:64] - rows).square().mean() for layer in self.layers) * 10}


class Module(lightning.LightningModule):
    def __init__(self, width, make_optimizer):
        super().__init__()
        self.network, self.make_optimizer, self.losses = Network(width), make_optimizer, []

    def training_step(self, rows):
        loss = self.network(rows)["loss"]
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class StreamingIO(lightning.pytorch.plugins.TorchCheckpointIO):
    """That of docs/pytorch.md."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        torch.save(checkpoint, f"{path}.part")
        os.replace(f"{path}.part", path)


def test_lightning_matches_pytorchs_optimizer_and_resumes_within_the_budget(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def ours(parameters):
        return AdamW(parameters, lr=0.1, memory="8MiB", offload=tmp_path)

    def fit(module, epochs, ckpt_path=None, **options):
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, gradient_clip_val=1.0, barebones=True, **options
        )
        trainer.fit(module, torch.utils.data.DataLoader(ROWS, batch_size=2), ckpt_path=ckpt_path)
        return trainer

    theirs = Module(64, lambda parameters: torch.optim.AdamW(parameters, lr=0.1))
    fit(theirs, 2)
    first = Module(WIDTH, ours)
    trainer = fit(first, 1, plugins=[StreamingIO()])
    peak = Peak()
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    assert peak.rise_bytes() < STATE_BYTES / 4

    second = Module(WIDTH, ours)
    peak = Peak()
    fit(second, 2, tmp_path / "saved.ckpt")
    (tmp_path / "saved.ckpt").unlink()
    # The checkpoint's weights take half as much as the state, and later the gradients do.
    assert peak.rise_bytes() < STATE_BYTES * (1 / 2 + 1 / 4)
    assert first.losses + second.losses == pytest.approx(theirs.losses, rel=1e-5)
    assert_same_heads(second.network, theirs.network)


def assert_same_heads(ours, theirs):
    heads = [layer[:64] for layer in ours.layers]
    torch.testing.assert_close(heads, list(theirs.layers), rtol=1e-5, atol=1e-5)


def test_lightning_finds_the_hook_after_a_plain_import():
    """It reads its checkpoint before `configure_optimizers` first names `tiercel.torch`."""
    script = (
        "import sys; sys.modules['lightning'] = sys; import tiercel; "
        "assert 'tiercel.torch.optimizer.load_hook' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_trainer_clips_as_with_its_own_optimizer_and_resumes_within_the_budget(tmp_path):
    def build(width, **options):
        arguments = transformers.TrainingArguments(
            tmp_path / str(width),
            max_steps=4,
            per_device_train_batch_size=2,
            learning_rate=0.1,
            save_steps=2,
            logging_steps=1,
            report_to="none",
            use_cpu=True,
            disable_tqdm=True,
        )
        data = [{"rows": row} for row in ROWS]
        return transformers.Trainer(Network(width), arguments, train_dataset=data, **options)

    def history(trainer, key):
        return [entry[key] for entry in trainer.state.log_history if key in entry]

    settings = {"lr": 0.1, "memory": "8MiB", "offload": tmp_path}
    theirs = build(64)
    ours, resumed = (build(WIDTH, optimizer_cls_and_kwargs=(AdamW, settings)) for _ in range(2))
    theirs.train()
    ours.train()
    assert min(history(theirs, "grad_norm")) > theirs.args.max_grad_norm == 1
    assert history(ours, "loss") == pytest.approx(history(theirs, "loss"), rel=1e-5)
    assert_same_heads(ours.model, theirs.model)

    peak = Peak()
    resumed.train(tmp_path / str(WIDTH) / "checkpoint-2")
    shutil.rmtree(tmp_path / str(WIDTH))
    assert peak.rise_bytes() < STATE_BYTES * (1 / 2 + 1 / 4)
    assert_same_bits(resumed.model.state_dict(), ours.model.state_dict())
