"""Trains on the simulated device with `modules` and `bandwidth`, and without perfkit."""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.rigs import sim_npu

sim = sim_npu.install()

import lightning.pytorch as pl  # noqa: E402
from accelerate import Accelerator  # noqa: E402

import accelerate_perfkit  # noqa: E402
from lightning_perfkit import PerfKitCallback  # noqa: E402
from lightning_perfkit.npu import trainer_args  # noqa: E402
from perfkit.transfer import bandwidth  # noqa: E402

BLOCK_S = 0.05


class Block(nn.Linear):
    def forward(self, x):
        sim.kernel(BLOCK_S)
        return super().forward(x)


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(8, 8) for _ in range(3)))

    def forward(self, x):
        return self.blocks(x).square().mean()

    def training_step(self, batch):
        return self(batch)

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def with_lightning(model, loader, settings):
    pl.Trainer(
        **trainer_args(devices=1),
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[PerfKitCallback(**settings)] if settings else [],
    ).fit(model, loader, loader)


def with_accelerate(model, loader, settings):
    accelerator = Accelerator()
    if settings:
        accelerate_perfkit.attach(accelerator, **settings)
    model, optimizer, loader = accelerator.prepare(model, model.configure_optimizers(), loader)
    for batch in loader:
        accelerator.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        for batch in loader:
            model.eval()(batch).item()
    accelerator.end_training()


def outcome(train, **settings):
    torch.manual_seed(0)
    model = Model()
    train(model, DataLoader(torch.randn(8, 8), batch_size=2, shuffle=True), settings)
    return {
        "weights": [weight.cpu().tolist() for weight in model.parameters()],
        "next_random": torch.rand(1).item(),
        "hooks": sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()),
    }


folder = Path(sys.argv[1])
sim.link_bytes_per_s = 2e7
bandwidth._SWEEP_BYTES, bandwidth._REPEATS = (1 << 20,), 4  # The rest only takes longer.
for name, train in (("lightning", with_lightning), ("accelerate", with_accelerate)):
    settings = {"dir": folder / name, "modules": ["blocks.*", "layers.*"], "bandwidth": True}
    outcomes = [outcome(train), outcome(train, **settings)]
    (folder / f"{name}.json").write_text(json.dumps(outcomes))
