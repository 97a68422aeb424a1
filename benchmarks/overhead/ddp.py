"""Whether the cost grows with the number of parameters, under DDP.

With 300 tensors, two processes that run the same code can differ by 2% for good, which is more than
is looked for here. So all arms take turns in one job, each on a thread of its own.
"""

from __future__ import annotations

import dataclasses
import json
import subprocess
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.overhead.arms import (
    LOG_TAIL_CHARACTERS,
    BenchmarkError,
    child_environment,
    steps_recorded,
    torchrun,
)
from benchmarks.overhead.spec import Spec
from benchmarks.overhead.stats import estimate
from benchmarks.overhead.tables import Target, exactly, print_table, under

# Tensors and ballast. A longer step leaves colder caches, whatever its length comes from, so the
# many are compared with few in a step of about the same length.
_MODELS = {"2": (2, 0), "2, with ballast": (2, 400), "300": (300, 0)}
_ARMS = ("baseline", "second-baseline", "perfkit")
_RANKS = 2
# Short turns, since the speed of two ranks on a busy machine drifts within a second.
_TURN_STEPS = 3
_ROUNDS_A_BLOCK = 2
# A third of what a hook on each of 300 tensors costs.
_MOST_GROWTH_US = 75.0


def growth(options: Namespace) -> Iterator[Target]:
    for framework in options.frameworks:
        rows, added_us = [], {}
        for model, (tensors, ballast) in _MODELS.items():
            spec = Spec(
                framework,
                "perfkit",
                options.blocks * _ROUNDS_A_BLOCK,
                block_steps=_TURN_STEPS,
                warm_up_steps=25,
                device=options.device,
                tensors=tensors,
                ballast=ballast,
                ranks=_RANKS,
            )
            (base, second, ours), steps_seen = _take_turns(spec)
            wall_us, thread_us = (ours - base).T
            # Time on the clock is far noisier, but on a GPU hooks run on a thread of autograd's.
            added_us[model] = thread_us if options.device == "cpu" else wall_us
            columns = (wall_us, thread_us, (second - base)[:, 1])
            figures = (f"{estimate(np.median, column):.0f}" for column in columns)
            rows.append((model, f"{np.median(base[:, 0]):.0f}", *figures))
            yield exactly(f"{framework}: steps seen (tensors: {model})", steps_seen, spec.steps)
        print_table(
            f"perfkit under DDP on {_RANKS} ranks in {framework}, {spec.blocks} rounds",
            (
                "Tensors",
                "Step, µs",
                "Added time, µs",
                "Training thread, µs",
                "Second baseline's thread, µs",
            ),
            rows,
        )
        growth_us = estimate(np.median, added_us["300"] - added_us["2, with ballast"])
        name = f"{framework}: µs added with 300 tensors, beyond 2 with ballast"
        yield under(name, growth_us, _MOST_GROWTH_US, ".0f")


def _take_turns(spec: Spec) -> tuple[Any, int]:
    """Each arm's `Baton.us`, and the steps that perfkit saw."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        specs = [dataclasses.asdict(spec) | {"arm": arm} for arm in _ARMS]
        (folder / "specs").write_text(json.dumps(specs))
        done = subprocess.run(
            [*torchrun(spec.ranks), Path(__file__).with_name("threads.py")],
            cwd=folder,
            env=child_environment() | {"MALLOC_ARENA_MAX": "1"},  # One heap for all the arms.
            capture_output=True,
        )
        if done.returncode:
            log = done.stderr.decode(errors="replace")[-LOG_TAIL_CHARACTERS:]
            raise BenchmarkError(f"the job under DDP failed:\n{log}")
        return np.array(json.loads((folder / "figures").read_text())), steps_recorded(folder)
