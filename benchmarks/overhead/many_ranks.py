"""How much 1,024 ranks that publish slow rank 0's training thread."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.overhead.arms import BenchmarkError, child_environment
from benchmarks.overhead.spec import WORLD_SIZE
from benchmarks.overhead.stats import estimate
from benchmarks.overhead.tables import Target, exactly, print_table, under

_MOST_PERCENT = 1.0
# Seconds a step, and whether rank 0 also stores the others' records.
CASES = {
    "usual": (0.1, False),  # One window from each rank in each period.
    "fast-steps": (0.01, False),
    "no-shared-disk": (0.1, True),
}


def slow_down(options: Namespace) -> Iterator[Target]:
    rows = []
    for case in options.rank_cases:
        step_s, relay = CASES[case]
        result = _run_rank_zero(step_s=step_s, relay=relay, periods=options.periods)
        percent = estimate(np.mean, np.array(result["lost_s"]) / result["period_s"] * 100)
        tick_ms = np.mean(result["tick_s"]) * 1e3
        rows.append(
            (case, f"{step_s * 1e3:.0f}", f"{percent:.2f}", f"{tick_ms:.0f}", result["rows"])
        )
        name = f"{WORLD_SIZE:,} ranks, {case}"
        yield under(f"{name}: rank 0's slow-down, %", percent, _MOST_PERCENT, ".2f")
        fewest = min(result["ranks_merged"], default=0) if result["rows"] else 0
        yield exactly(f"{name}: fewest ranks in a published window", fewest, WORLD_SIZE)
    print_table(
        f"Rank 0 of {WORLD_SIZE:,}, over {options.periods} periods",
        ("Case", "Step, ms", "Slow-down, %", "One exchange, ms", "Windows published"),
        rows,
    )


def _run_rank_zero(**arguments: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.overhead.rank_zero", json.dumps(arguments)],
            cwd=folder,
            env=child_environment(),
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise BenchmarkError(f"rank 0 failed:\n{done.stderr}")
        return json.loads((Path(folder) / "result").read_text())
