"""The near-empty step that every arm trains."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks.overhead.spec import SIMULATED, Spec

BATCH_SIZE = 4
_WIDTH = 8
# Each planted phase's part of a step. All vary, so that no column is written as one value.
_SHARES = {"data": 0.1, "forward": 0.3, "backward": 0.5, "optimizer": 0.1}
_JITTER = 0.1


class Model(torch.nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self._spec = spec
        self.weights = torch.nn.ParameterList(torch.ones(_WIDTH) for _ in range(spec.tensors))
        self._listed = list(self.weights)  # Iterating a ParameterList costs more than the step.
        self._train_ballast = _ballast(spec.ballast) if spec.ballast else None

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        if self._train_ballast:
            self._train_ballast()
        loss = (batch * torch.stack(self._listed).sum(0)).sum()
        if self._spec.step_s:
            _plant(self._spec, "forward")
            loss.register_hook(lambda _: _plant(self._spec, "backward"))
        return loss


def _ballast(tensors: int) -> Callable[[], None]:
    weights = [torch.ones(_WIDTH, requires_grad=True) for _ in range(tensors)]
    optimizer = torch.optim.SGD(weights, lr=1e-6)

    def train() -> None:
        torch.autograd.backward(torch.stack(weights).sum())
        optimizer.step()
        optimizer.zero_grad()

    return train


def make_optimizer(spec: Spec, model: torch.nn.Module) -> torch.optim.Optimizer:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    if spec.step_s:
        optimizer.register_step_post_hook(lambda *_: _plant(spec, "optimizer"))
    return optimizer


def make_loader(spec: Spec) -> DataLoader[Any]:
    batch = torch.ones(BATCH_SIZE, _WIDTH)

    def collate(_: object) -> torch.Tensor:
        if spec.step_s:
            _plant(spec, "data")
        return batch

    samples: Any = range(spec.steps * spec.ranks * BATCH_SIZE)
    return DataLoader(samples, batch_size=BATCH_SIZE, collate_fn=collate)


def _plant(spec: Spec, phase: str) -> None:
    length_s = spec.step_s * _SHARES[phase] * random.uniform(1, 1 + _JITTER)
    if spec.device == SIMULATED:
        import_module("tests.rigs.sim_device").sim.kernel(length_s)
    time.sleep(length_s)
