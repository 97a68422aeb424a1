"""Whether the cost grows with the number of parameters, under DDP."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from itertools import islice

import numpy as np

from benchmarks.overhead.cost import profile_path, saw_every_step
from benchmarks.overhead.rounds import measure
from benchmarks.overhead.spec import Spec
from benchmarks.overhead.stats import differences, estimate
from benchmarks.overhead.tables import Target, print_table, under

# Tensors and ballast. A longer step leaves colder caches, and is charged more of the threads that
# wake on a timer, so the many are compared with few in a step of about the same length.
_FEW, _FEW_IN_A_LONG_STEP, _MANY = (2, 0), (2, 450), (300, 0)
_ARMS = ("baseline", "second-baseline", "perfkit")
_RANKS = 2
# A DDP step of 300 tensors is some twenty near-empty ones. This is one window of perfkit's.
_BLOCK_STEPS = 50
_BLOCKS_DIVISOR = 3
_FEWEST_BLOCKS = 6  # Fewer give no interval worth the name.
# A third of what a hook on each of 300 tensors costs.
_MOST_GROWTH_US = 75.0


def growth(options: Namespace) -> Iterator[Target]:
    blocks = max(options.blocks // _BLOCKS_DIVISOR, _FEWEST_BLOCKS)
    models = (_FEW, _FEW_IN_A_LONG_STEP, _MANY)
    for framework in options.frameworks:
        rows, added_us = [], {}
        specs = [_spec(options, framework, arm, blocks, *m) for m in models for arm in _ARMS]
        samples = iter(measure(specs))
        for tensors, ballast in models:
            base, second, ours = islice(samples, len(_ARMS))
            added_us[tensors, ballast] = differences(ours.wall_us, base.wall_us)
            columns = (
                differences(second.wall_us, base.wall_us),
                added_us[tensors, ballast],
                differences(ours.thread_cpu_us, base.thread_cpu_us),
            )
            name = f"{tensors}, with ballast" if ballast else str(tensors)
            figures = (f"{estimate(np.median, us):.0f}" for us in columns)
            rows.append((name, f"{np.median(base.wall_us):.0f}", *figures))
            yield saw_every_step(ours, f" (tensors: {name})")
        print_table(
            f"perfkit under DDP on {_RANKS} ranks in {framework}, {blocks} blocks",
            ("Tensors", "Step, µs", "Second baseline, µs", "Added time, µs", "Training thread, µs"),
            rows,
        )
        growth_us = estimate(np.median, differences(added_us[_MANY], added_us[_FEW_IN_A_LONG_STEP]))
        name = f"{framework}: µs added with {_MANY[0]} tensors, beyond {_FEW[0]} with ballast"
        yield under(name, growth_us, _MOST_GROWTH_US)


def _spec(
    options: Namespace, framework: str, arm: str, blocks: int, tensors: int, ballast: int
) -> Spec:
    return Spec(
        framework,
        arm,
        blocks,
        block_steps=_BLOCK_STEPS,
        warm_up_steps=75,
        device=options.device,
        tensors=tensors,
        ballast=ballast,
        ranks=_RANKS,
        profile=profile_path(options, framework, f"{arm}-{tensors}-tensors-{ballast}-ballast"),
    )
