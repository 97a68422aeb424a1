"""Fitting the demo's work to this machine. It is done once, so both runs do the same work."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch
from torch.utils.data import DataLoader

from perfkit.demo.dataset import LEAST_PASSAGE_BYTES, Crops, Tokenizer
from perfkit.demo.training import BATCH_SIZE, Learner

# Loading a batch over training on it. Well under 1, so that a single worker can keep up.
_LOADING_RATIO = 0.6
# With the start-up and the faster second run, this makes about a minute.
_FIRST_RUN_S = 28.0
# Enough for findings, and for the loss to fall, on the slowest of machines.
_LEAST_STEPS = 50
_TRIAL_PASSAGE_BYTES = 4_000
# Many ticks of Windows' CPU clock, which are 16 ms apart.
_TRIAL_S = 0.5


def sized_dataset(text: bytes, steps: int | None) -> Crops:
    """The passages' length sets what loading costs, and the number of samples the run's length."""
    tokenizer = Tokenizer(text)
    trial = Crops(text, tokenizer, _TRIAL_PASSAGE_BYTES, BATCH_SIZE)

    def load() -> torch.Tensor:
        batch: torch.Tensor = next(iter(DataLoader(trial, BATCH_SIZE)))
        return batch

    learner, batch = Learner(), load()
    learner.step(batch)  # The first step allocates, and is slower than the rest.
    step_s, load_s = _cpu_s(lambda: learner.step(batch)), _cpu_s(load)
    passage_bytes = round(_TRIAL_PASSAGE_BYTES * _LOADING_RATIO * step_s / load_s)
    passage_bytes = min(max(passage_bytes, LEAST_PASSAGE_BYTES), len(text))
    if steps is None:
        steps = max(int(round(_FIRST_RUN_S / (step_s * (1 + _LOADING_RATIO)), -1)), _LEAST_STEPS)
    return Crops(text, tokenizer, passage_bytes, steps * BATCH_SIZE)


def _cpu_s(work: Callable[[], object]) -> float:
    """The mean CPU time of a call, which other programs disturb less than its wall time."""
    start_s, calls = time.thread_time(), 0
    while (spent_s := time.thread_time() - start_s) < _TRIAL_S:
        work()
        calls += 1
    return spent_s / calls
