"""Memory over a long run, and the size of the record."""

from __future__ import annotations

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator

from benchmarks.overhead.arms import Arm, finish, started
from benchmarks.overhead.spec import SIMULATED, Spec
from benchmarks.overhead.tables import Target, exactly, print_table, under
from perfkit.runs.reader import read_run

SETTLED_AFTER_STEPS = 10_000
_MOST_GROWTH_MB = 5.0
_MOST_BYTES_A_STEP = 150.0
# Planted seconds a step, and steps. Slow steps have more digits, and share a line with fewer.
_SIMULATED_RUNS = ((0.0, 3_000), (0.1, 300), (1.0, 150))
_WRITTEN_ONCE = ("header", "start", "loader", "tail", "end")
_CLOCKS = ("host", "device")
_SIZE_HEADINGS = ("Framework", "Step", "Steps", "Host clock", "Device clock")


def memory(options: Namespace) -> Iterator[Target]:
    """Nothing is timed, so the frameworks run side by side."""
    blocks = 19
    specs = [
        Spec(
            framework,
            "perfkit",
            blocks,
            block_steps=(options.long_steps - SETTLED_AFTER_STEPS - 1) // blocks,
            warm_up_steps=SETTLED_AFTER_STEPS,
            closing_steps=(options.long_steps - SETTLED_AFTER_STEPS - 1) % blocks + 1,
        )
        for framework in options.frameworks
    ]
    with started(specs) as arms:
        resident_mb = {arm: [arm.process.memory_info().rss / 1e6] for arm in arms}
        for _ in range(blocks):
            for arm in arms:
                arm.start_turn()
            for arm in arms:
                arm.end_turn()
                resident_mb[arm].append(arm.process.memory_info().rss / 1e6)
        finish(arms)
        print_table(
            f"Resident memory over {options.long_steps:,} steps, MB",
            ("Framework", f"At step {SETTLED_AFTER_STEPS:,}", "Most after that", "At the end"),
            [
                (arm.spec.framework, *(f"{mb:.1f}" for mb in (first, max(later), later[-1])))
                for arm, (first, *later) in resident_mb.items()
            ],
        )
        for arm, (first, *later) in resident_mb.items():
            name = f"{arm.spec.framework}: MB of growth after step {SETTLED_AFTER_STEPS:,}"
            yield under(name, max(later) - first, _MOST_GROWTH_MB, ".2f")
        yield from _record_sizes("on the CPU", arms)


def record_size(options: Namespace) -> Iterator[Target]:
    specs = [
        Spec(
            framework,
            "perfkit",
            blocks=0,
            warm_up_steps=steps - 1,
            closing_steps=1,
            device=SIMULATED,
            step_s=step_s,
        )
        for framework in options.frameworks
        for step_s, steps in _SIMULATED_RUNS
    ]
    with started(specs) as arms:
        finish(arms)
        yield from _record_sizes("on the simulated accelerator", arms)


def _record_sizes(where: str, arms: list[Arm]) -> Iterator[Target]:
    rows = []
    for arm in arms:
        spec = arm.spec
        length = f"{spec.step_s * 1e3:,.0f} ms" if spec.step_s else "near-empty"
        run = f"{spec.framework}, {length} steps {where}"
        (record,) = read_run(arm.folder / "perfkit_runs").ranks
        tables = {"host": record.host}
        if spec.device == SIMULATED:
            tables["device"] = record.device  # type: ignore[assignment]
        sizes = _bytes_by_clock(arm)
        for clock in tables:
            name = f"{run}: bytes a step, {clock} clock"
            yield under(name, sizes[clock] / spec.steps, _MOST_BYTES_A_STEP)
        kept = min(len(set(table.steps)) if table else 0 for table in tables.values())
        yield exactly(f"{run}: steps in the record", kept, spec.steps)
        cells = (f"{sizes[c] / spec.steps:.1f}" if c in tables else "none" for c in _CLOCKS)
        rows.append((spec.framework, length, f"{spec.steps:,}", *cells))
    print_table(f"Bytes a step and rank, {where}", _SIZE_HEADINGS, rows)


def _bytes_by_clock(arm: Arm) -> Counter[str]:
    """Lines of no clock, such as memory readings and stack samples, are charged to the host's."""
    sizes: Counter[str] = Counter()
    (path,) = arm.folder.glob("perfkit_runs/*/*.jsonl")
    for text in path.read_bytes().splitlines(keepends=True):
        line = json.loads(text)
        if line["kind"] not in _WRITTEN_ONCE:
            sizes[line.get("clock", "host")] += len(text)
    return sizes
