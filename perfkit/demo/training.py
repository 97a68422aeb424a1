"""A plain PyTorch loop, recorded with `perfkit.attach`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import perfkit
from perfkit.demo.dataset import CONTEXT_TOKENS, Crops
from perfkit.demo.model import LanguageModel

BATCH_SIZE = 16
_LEARNING_RATE = 3e-3


class Learner:
    """Each one starts from the same weights."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = LanguageModel()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=_LEARNING_RATE)

    def step(self, batch: torch.Tensor) -> float:
        loss = self.model(batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(loss.detach())


def train(
    dataset: Crops, num_workers: int, folder: Path, on_step: Callable[[list[float]], None]
) -> list[float]:
    """Record one pass over `dataset` in `folder`, print its report, and give each step's loss."""
    learner = Learner()
    loader = DataLoader(dataset, BATCH_SIZE, num_workers=num_workers)
    losses = []
    with perfkit.attach(learner.model, learner.optimizer, loader, dir=folder):
        for batch in loader:
            losses.append(learner.step(batch))
            perfkit.count("tokens", len(batch) * CONTEXT_TOKENS)
            with perfkit.phase("logging"):
                on_step(losses)
    return losses
