"""Blocks in shuffled turns: in each round every arm runs one block, while the others wait."""

from __future__ import annotations

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from benchmarks.overhead import rival
from benchmarks.overhead.arms import Arm, finish, started
from benchmarks.overhead.spec import Spec

# Twice traceml-ai's interval and perfkit's usual period: what a turn left undone is done by then.
_SETTLE_S = 1.0
_IDLE_S = 2.0


@dataclass
class Samples:
    """One arm's microseconds a step, with one value for each round."""

    spec: Spec
    wall_us: list[float] = field(default_factory=list)
    #: The whole process, over the whole round: the same stretch of time for every arm.
    cpu_us: list[float] = field(default_factory=list)
    thread_cpu_us: list[float] = field(default_factory=list)
    #: The part of `cpu_us` that the process would have used in its waits with no step to follow.
    idle_cpu_us: float = 0.0
    aggregator_cpu_us: float | None = None
    steps_seen: int | None = None


def measure(specs: Sequence[Spec]) -> list[Samples]:
    with started(specs) as arms:
        samples = {arm: Samples(arm.spec) for arm in arms}
        time.sleep(_SETTLE_S)
        aggregators_s = {
            arm: rival.aggregator_cpu_s(arm.launcher.pid)
            for arm in arms
            if arm.spec.arm == "traceml"
        }
        span_s = _run_rounds(samples)
        steps = specs[0].blocks * specs[0].block_steps
        for arm, before_s in aggregators_s.items():
            used_s = rival.aggregator_cpu_s(arm.launcher.pid) - before_s
            samples[arm].aggregator_cpu_us = used_s * 1e6 / steps
        before_ns = _cpu_clocks_ns(arms)
        time.sleep(_IDLE_S)
        for arm, now_ns in _cpu_clocks_ns(arms).items():
            waited_s = span_s - sum(samples[arm].wall_us) * arm.spec.block_steps / 1e6
            samples[arm].idle_cpu_us = (now_ns - before_ns[arm]) / 1e3 / _IDLE_S * waited_s / steps
        finish(arms)
        for arm in arms:
            samples[arm].steps_seen = arm.steps_seen
        return list(samples.values())


def _run_rounds(samples: dict[Arm, Samples]) -> float:
    order, shuffler = list(samples), random.Random(0)
    spec = order[0].spec
    per_step = 1e3 * spec.block_steps
    start_s, clocks_ns = time.monotonic(), _cpu_clocks_ns(order)
    for block in range(spec.blocks):
        shuffler.shuffle(order)
        for arm in order:
            arm.start_turn()
            turn = arm.end_turn()
            samples[arm].wall_us.append(turn.wall_ns / per_step)
            samples[arm].thread_cpu_us.append(turn.thread_cpu_ns / per_step)
        if block == spec.blocks - 1:
            time.sleep(_SETTLE_S)
        before_ns, clocks_ns = clocks_ns, _cpu_clocks_ns(order)
        for arm in order:
            samples[arm].cpu_us.append((clocks_ns[arm] - before_ns[arm]) / per_step)
    return time.monotonic() - start_s


def _cpu_clocks_ns(arms: Sequence[Arm]) -> dict[Arm, int]:
    return {arm: arm.process_cpu_ns() for arm in arms}
