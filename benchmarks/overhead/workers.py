"""What looking inside a loader worker takes from its throughput."""

from __future__ import annotations

import argparse
import contextlib
import io
import random
import tempfile
import time
from collections.abc import Iterator
from unittest.mock import patch

import numpy as np

from benchmarks.overhead import stats
from benchmarks.overhead.arms import BenchmarkError
from benchmarks.overhead.tables import Target, print_table, under

_BATCH_S, _INTERRUPTED_S = 0.005, 2e-6
_ARMS = ("baseline", "second baseline", "perfkit")
# The first few of a turn were prefetched.
_UNTIMED_BATCHES, _TIMED_BATCHES = 4, 40
# Workers are started anew this often, since two equal processes may differ in speed.
_ROUNDS_A_WORKER = 5
# By then samples have thinned out to two or three a second.
_SETTLED_AFTER_S = 20
_MOST_PERCENT = 1


class _Work:
    """Python that needs 5 ms without interruption, and so is immune to the machine's own drift."""

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> np.ndarray:
        left_s, last_s = _BATCH_S, time.perf_counter()
        while left_s > 0:
            now_s = time.perf_counter()
            if now_s - last_s < _INTERRUPTED_S:
                left_s -= now_s - last_s
            last_s = now_s
        return np.zeros(64, np.float32)


def throughput(options: argparse.Namespace) -> list[Target]:
    work = _Work()
    workers = max(options.blocks // _ROUNDS_A_WORKER, 1)
    early = []
    for _ in range(workers):
        with _recording() as unprobed:
            early += _rounds(work, unprobed)
    with _recording() as unprobed:
        time.sleep(_SETTLED_AFTER_S)
        settled = [each for _ in range(workers) for each in _rounds(work, unprobed)]
    rows, targets = [], []
    for name, rounds in (("first 4 s", early), (f"after {_SETTLED_AFTER_S} s", settled)):
        baseline, second, ours = np.array(rounds).T
        noise, fall = (stats.estimate(np.median, 100 * (1 - baseline / s)) for s in (second, ours))
        batch_ms = 1e3 * np.median(baseline) / _TIMED_BATCHES
        rows.append((name, f"{batch_ms:.2f}", f"{fall:.2f}", f"{noise:.2f}"))
        targets.append(under(f"a worker's throughput lost, {name}, %", fall, _MOST_PERCENT, ".2f"))
    print_table("Loader workers", ("Of the run", "Batch, ms", "Lost, %", "Second baseline"), rows)
    return targets


@contextlib.contextmanager
def _recording() -> Iterator[object]:
    """Gives a function for a context in which workers start as they would without perfkit."""
    import torch
    from torch.utils.data import _utils, dataloader

    from perfkit import settings
    from perfkit.analysis import workers
    from perfkit.integration import Job, Training
    from perfkit.runs.reader import read_run

    stock = [(_utils.worker, "_worker_loop"), (dataloader._BaseDataLoaderIter, "_reset")]
    stock = [(owner, name, getattr(owner, name)) for owner, name in stock]

    @contextlib.contextmanager
    def unprobed() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for each in stock:
                stack.enter_context(patch.object(*each))
            yield

    job = Job(framework="benchmark", device=torch.device("cpu"))
    with tempfile.TemporaryDirectory() as folder:
        training = Training.begin(settings.resolve(dir=folder), lambda: job, lambda _: None)
        with training.phase("data"):
            yield unprobed
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            training.finish()
        seen = workers.busiest(read_run(folder).ranks, trains=True)
    if not (seen and seen.scaled):
        raise BenchmarkError("the worker that was to be probed left no samples")


def _rounds(work: _Work, unprobed) -> list[list[float]]:
    """Each round's seconds for each arm."""
    from torch.utils.data import DataLoader

    iterators = {}
    for arm in random.sample(_ARMS, len(_ARMS)):
        with contextlib.nullcontext() if arm == "perfkit" else unprobed():
            iterators[arm] = iter(DataLoader(work, batch_size=1, num_workers=1))
    rounds = []
    for _ in range(_ROUNDS_A_WORKER):
        seconds = {arm: _turn(iterators[arm]) for arm in random.sample(_ARMS, len(_ARMS))}
        rounds.append([seconds[arm] for arm in _ARMS])
    return rounds


def _turn(batches: Iterator[object]) -> float:
    for _ in range(_UNTIMED_BATCHES):
        next(batches)
    start_s = time.perf_counter()
    for _ in range(_TIMED_BATCHES):
        next(batches)
    return time.perf_counter() - start_s
