"""Calls into the device's runtime, counted on the simulated accelerator."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator

from benchmarks.overhead.arms import finish, started
from benchmarks.overhead.spec import SIMULATED, Spec
from benchmarks.overhead.tables import Target, exactly, print_table

# Whole runs are counted, since events are read long after their step.
_STEPS = 3_000


def per_step(options: Namespace) -> Iterator[Target]:
    specs = [
        Spec(framework, arm, blocks=0, warm_up_steps=_STEPS - 25, device=SIMULATED)
        for framework in options.frameworks
        for arm in ("baseline", "perfkit")
    ]
    with started(specs) as arms:
        finish(arms)
    counts = [Counter(arm.device_calls) for arm in arms]
    print_table(
        f"Device calls a step on the simulated accelerator, over {_STEPS:,} steps",
        ("Call", *(f"{spec.framework}, {spec.arm}" for spec in specs)),
        [
            (call, *(f"{count[call] / _STEPS:.3f}" for count in counts))
            for call in sorted({call for count in counts for call in count})
        ],
    )
    for framework, base, ours in zip(options.frameworks, counts[::2], counts[1::2], strict=True):
        yield exactly(f"{framework}: host syncs added", ours["host sync"] - base["host sync"], 0)
