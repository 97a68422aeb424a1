"""Blocks in shuffled turns: in each round every arm runs one block, while the others wait."""

from __future__ import annotations

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from benchmarks.overhead import rival
from benchmarks.overhead.arms import Arm, finish, started
from benchmarks.overhead.spec import Spec

# Longer than traceml-ai's interval: by then an arm's threads have done what its turn left them.
_SETTLE_S = 0.3


@dataclass
class Samples:
    """One arm's microseconds a step. Lists have one value for each round."""

    spec: Spec
    wall_us: list[float] = field(default_factory=list)
    thread_cpu_us: list[float] = field(default_factory=list)
    #: The whole process, over the whole round: the same stretch of time for every arm.
    cpu_us: list[float] = field(default_factory=list)
    #: Both from the unbroken stretch.
    background_cpu_us: float = 0.0
    aggregator_cpu_us: float | None = None
    steps_seen: int | None = None


def measure(specs: Sequence[Spec], unbroken_blocks: int = 0) -> list[Samples]:
    """After the rounds, each arm in turn runs `unbroken_blocks` more without waiting."""
    with started([replace(spec, blocks=spec.blocks + unbroken_blocks) for spec in specs]) as arms:
        samples = {arm: Samples(arm.spec) for arm in arms}
        time.sleep(_SETTLE_S)
        _run_rounds(samples, specs[0].blocks)
        if unbroken_blocks:
            for arm in arms:
                _run_unbroken(arm, samples[arm], unbroken_blocks)
        finish(arms)
        for arm in arms:
            samples[arm].steps_seen = arm.steps_seen
        return list(samples.values())


def _run_rounds(samples: dict[Arm, Samples], rounds: int) -> None:
    order, shuffler = list(samples), random.Random(0)
    per_step = 1e3 * order[0].spec.block_steps
    clocks_ns = {arm: arm.process_cpu_ns() for arm in order}
    for index in range(rounds):
        shuffler.shuffle(order)
        for arm in order:
            arm.start_turn()
            turn = arm.end_turn()
            samples[arm].wall_us.append(turn.wall_ns / per_step)
            samples[arm].thread_cpu_us.append(turn.thread_cpu_ns / per_step)
        if index == rounds - 1:
            time.sleep(_SETTLE_S)
        for arm in order:
            before_ns, clocks_ns[arm] = clocks_ns[arm], arm.process_cpu_ns()
            samples[arm].cpu_us.append((clocks_ns[arm] - before_ns) / per_step)


def _run_unbroken(arm: Arm, samples: Samples, blocks: int) -> None:
    """Threads that wake on a timer, or watch long steps, work in the waits that rounds put in."""
    steps = blocks * arm.spec.block_steps
    has_aggregator = arm.spec.arm == "traceml"
    aggregator_s = rival.aggregator_cpu_s(arm.launcher.pid) if has_aggregator else 0.0
    before_ns, thread_ns = arm.process_cpu_ns(), 0
    for _ in range(blocks):
        arm.start_turn()
        thread_ns += arm.end_turn().thread_cpu_ns
    time.sleep(_SETTLE_S)
    samples.background_cpu_us = (arm.process_cpu_ns() - before_ns - thread_ns) / 1e3 / steps
    if has_aggregator:
        aggregator_s = rival.aggregator_cpu_s(arm.launcher.pid) - aggregator_s
        samples.aggregator_cpu_us = aggregator_s * 1e6 / steps
