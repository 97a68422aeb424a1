"""The planted faults. Each sets up one rank's side of a training, with the fault or without it."""

import contextlib
import gc
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from benchmarks.accuracy import work
from tests.conformance import drivers
from tests.conformance.scenario import BATCH_SIZE, Scenario

STEPS = 36
BASE_MS = {"forward": 8, "backward": 16}
# Up to here each rank has a core. Beyond it the base work sleeps, as a host does for its device.
_MOST_RANKS_THAT_COMPUTE = 2
_SCALES = (0.8, 1.25)
_DRIVERS = {"Lightning": "lightning_automatic", "Accelerate": "accelerate_loop"}


@dataclass
class Trial:
    scenario: Scenario
    rank: int
    seed: int
    #: Whether this run has the fault, and whether it has it on this rank.
    faulty: bool
    here: bool
    culprits: list[int]
    ms: float
    base_kind: str
    undo: contextlib.ExitStack
    #: By step: how many times the usual work the model has.
    load: Callable[[int], float] = lambda step: 1

    def plant(self, place, action):
        """Call `action(visit)` there, after whatever is there already."""
        earlier, visits = self.scenario.plants.get(place), self.scenario.visits

        def both():
            if earlier:
                earlier()
            action(visits[place] - 1)

        self.scenario.plants[place] = both


@dataclass
class Fault:
    framework: str
    world_size: int
    cause: str
    #: How many ranks have it. 0 is all of them.
    culprit_count: int
    ms: float
    what: str
    set_up: Callable[[Trial], None]
    options: dict = field(default_factory=dict)
    on_rank_0: bool = False

    @property
    def name(self):
        return f"{self.framework} x{self.world_size}: {self.what}"

    def drawn(self, seed):
        """The size and the culprits for this seed."""
        draw = random.Random(f"{seed} {self.name}")
        ms = self.ms * draw.uniform(*_SCALES)
        ranks = sorted(draw.sample(range(self.world_size), self.culprit_count))
        return ms, [0] if self.on_rank_0 else ranks

    def train(self, folder, rank, seed, faulty):
        """The finished scenario, with its stopwatch and its report."""
        ms, culprits = self.drawn(seed)
        options = {"batches": STEPS, **self.options}
        scenario = Scenario(folder, world_size=self.world_size, **options)
        here = faulty and (rank in culprits or not culprits)
        kind = "matmul by the clock" if self.world_size <= _MOST_RANKS_THAT_COMPUTE else "sleep"
        with contextlib.ExitStack() as undo:
            trial = Trial(scenario, rank, seed, faulty, here, culprits, ms, kind, undo)
            for place, base_ms in BASE_MS.items():
                trial.plant(
                    place, lambda n, ms=base_ms: work.do(trial.base_kind, ms * trial.load(n))
                )
            self.set_up(trial)
            drivers.load(_DRIVERS[self.framework]).train(scenario)
        return scenario


def in_each(place, kind):
    def set_up(trial):
        trial.plant(place, lambda _: trial.here and work.do(kind, trial.ms))

    return set_up


def stalls(place, kind):
    def set_up(trial):
        steps = random.Random(trial.seed).sample(range(6, STEPS - 1), 2)
        trial.plant(place, lambda n: trial.here and n in steps and work.do(kind, trial.ms))

    return set_up


def growing_forward(trial):
    trial.plant("forward", lambda n: trial.here and work.do("sorting", trial.ms * n / STEPS))


def collections(trial):
    """Each rank collects on steps of its own. The heap is there in both runs."""
    heap = [[] for _ in range(round(trial.ms * 2_000))]
    trial.undo.callback(heap.clear)
    turn = 4 + 6 * trial.rank
    trial.plant("other", lambda n: trial.here and n % 12 == turn and gc.collect())


def uneven(draw_loads):
    """Without the fault, each step's work is the same in total, and is shared evenly."""

    def set_up(trial):
        shape = trial.scenario.batches, trial.scenario.world_size
        loads = draw_loads(np.random.default_rng(trial.seed), shape)
        trial.load = lambda n: loads[n, trial.rank] if trial.faulty else loads[n].mean()

    return set_up


def long_tail(random, shape):
    return random.lognormal(-0.3, 0.8, shape)


def one_long_batch(random, shape):
    return 0.7 + 1.3 * np.eye(shape[1])[random.integers(shape[1], size=shape[0])]


def slow_link(trial):
    def hook(_, bucket):
        reduced = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return reduced.then(lambda done: (time.sleep(trial.ms / 1e3), done.value()[0])[1])

    def init(model, *args, **kwargs):
        plain_init(model, *args, **kwargs)
        model.register_comm_hook(None, hook)

    plain_init = DistributedDataParallel.__init__
    if trial.faulty:
        trial.undo.enter_context(mock.patch.object(DistributedDataParallel, "__init__", init))


def recompiles(trial):
    """Six lengths. Without the fault they are padded to one."""

    def attend(x):
        for _ in range(12):
            x = (x @ x.T).softmax(-1) @ x
        return x

    compiled = torch.compile(attend, backend="eager", dynamic=False)
    torch.compiler.reset()
    compiled(torch.ones(16, 8))  # Dynamo's imports are no part of either run.
    trial.plant("forward", lambda n: compiled(torch.ones(16 - trial.here * (n // 6), 8)))


def restarted_workers(trial):
    dataset = trial.scenario.loader().dataset
    loader = DataLoader(
        dataset,
        BATCH_SIZE,
        num_workers=1,
        persistent_workers=not trial.faulty,
        worker_init_fn=lambda _: work.do("JSON", trial.ms),
    )
    plain = trial.scenario.loader
    trial.scenario.loader = lambda *args, **kwargs: plain(*args, **kwargs) if args else loader


def kept_losses(trial):
    """The graph of a loss that gets no backward holds on to its activations."""
    weight, kept = torch.ones(1, requires_grad=True), []
    trial.undo.callback(kept.clear)

    def keep(_):
        loss = (torch.ones(1_000_000) * weight).sum()
        kept.append(loss if trial.here else loss.item())

    trial.plant("forward", keep)


def every_thread(trial):
    trial.base_kind, trial.load = "matmul", lambda step: 0.1
    trial.undo.callback(torch.set_num_threads, 1)
    torch.set_num_threads(os.cpu_count() if trial.faulty else 1)


def behind_a_collective(trial):
    in_each("data", "sleep")(trial)
    trial.plant("forward", lambda _: dist.all_reduce(torch.ones(1)))


def hiding_a_lesser_one(trial):
    """Another rank's slow data stays in both runs, and caps the gain."""
    in_each("backward", "sleep")(trial)
    if trial.rank == (trial.culprits[0] + 1) % trial.scenario.world_size:
        trial.plant("data", lambda _: work.do("sleep", trial.ms / 2))


def _each(framework, world_size, place, culprit_count, ms, kind, **options):
    on_rank_0 = options.pop("on_rank_0", False)
    what = f"{kind} in {place}"
    set_up = in_each(place, kind)
    return Fault(framework, world_size, place, culprit_count, ms, what, set_up, options, on_rank_0)


L, A = _DRIVERS
# fmt: off
FAULTS = [
    _each(L, 1, "data", 0, 6, "sleep"),
    _each(A, 1, "data", 0, 20, "tokenizing"),
    _each(L, 1, "data", 0, 50, "zlib"),
    _each(A, 1, "h2d", 0, 8, "casting"),
    _each(L, 1, "callbacks", 0, 10, "sorting"),
    _each(A, 1, "logging", 0, 15, "sleep", logs=True),
    _each(L, 1, "logging", 0, 7, "JSON", logs=True),
    _each(L, 1, "checkpoint", 0, 120, "torch.save", checkpoint_every=8),
    _each(A, 1, "validation", 0, 110, "sleep", validate_every=10),
    _each(A, 1, "optimizer", 0, 20, "matmul"),
    _each(A, 1, "other", 0, 12, "sorting"),
    Fault(L, 1, "stall", 0, 300, "two sleeps in forward", stalls("forward", "sleep")),
    Fault(A, 1, "gc", 0, 100, "collections of a large heap", collections),
    Fault(L, 1, "forward", 0, 30, "sorting that grows in forward", growing_forward),
    Fault(A, 1, "compile", 0, 0, "a recompile for each new shape", recompiles),
    Fault(L, 1, "data", 0, 100, "workers restarted each epoch", restarted_workers,
          {"batches": 9, "epochs": 4}),
    Fault(A, 1, "memory_growth", 0, 0, "losses kept with their graphs", kept_losses,
          {"batches": 130}),
    _each(L, 2, "data", 1, 25, "tokenizing"),
    _each(A, 2, "data", 1, 8, "sleep"),
    _each(A, 2, "data", 0, 15, "zlib"),
    _each(A, 2, "forward", 1, 12, "matmul"),
    _each(L, 2, "backward", 1, 30, "matmul"),
    _each(L, 2, "logging", 1, 12, "sleep", logs=True, on_rank_0=True),
    _each(A, 2, "optimizer", 1, 15, "sorting"),
    Fault(L, 2, "gc", 0, 50, "collections on different steps", collections),
    Fault(A, 2, "imbalance", 0, 0, "long-tailed lengths", uneven(long_tail)),
    Fault(A, 2, "comm", 0, 20, "a slow all-reduce", slow_link),
    Fault(L, 2, "stall", 1, 250, "two bursts of zlib in backward", stalls("backward", "zlib")),
    Fault(A, 2, "data", 1, 10, "rank 0 reads a stream for all", in_each("data", "tokenizing"),
          {"iterable": True}, on_rank_0=True),
    _each(L, 3, "data", 1, 40, "sleep"),
    _each(A, 3, "backward", 1, 10, "sleep"),
    _each(L, 3, "callbacks", 1, 20, "JSON"),
    _each(A, 3, "checkpoint", 1, 150, "sleep", checkpoint_every=8, on_rank_0=True),
    Fault(L, 3, "imbalance", 0, 0, "one long batch in each step", uneven(one_long_batch)),
    Fault(A, 3, "backward", 1, 30, "sleep in backward, hiding slow data", hiding_a_lesser_one),
    _each(A, 4, "data", 2, 20, "sleep"),
    _each(L, 4, "forward", 1, 10, "matmul"),
    Fault(L, 4, "data", 1, 25, "sleep in data, a collective in forward", behind_a_collective),
    Fault(A, 4, "stall", 1, 300, "two sleeps between hooks", stalls("other", "sleep")),
    Fault(A, 4, "imbalance", 0, 0, "long-tailed lengths", uneven(long_tail)),
    Fault(L, 4, "comm", 0, 40, "a slow all-reduce", slow_link),
    Fault(A, 4, "threads", 0, 0, "every thread on each rank", every_thread, {"batches": 12}),
]
# fmt: on
