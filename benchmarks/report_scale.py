"""Writes synthetic records, and times the report on them. `benchmarks.overhead` calls this."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.rigs.records import HEALTHY_US, noisy, write_run

# Ranks, steps and the kind of record.
SIZES = (
    (1, 100, "full"),
    (256, 1_000, "full"),
    (256, 10_000, "full"),
    (256, 10_000, "plain"),
    (1_024, 1_000, "plain"),
    (1, 1_000_000, "plain"),
)
_STEPS_A_WINDOW = 50
_TIMER = {"count": 50, "total_s": 0.5, "min_s": 0.009, "max_s": 0.011}


def write_record(folder, ranks, steps, kind):
    """A job with a straggler. "full" adds the device clock, a timer and a counter to "plain"."""
    us = {
        **HEALTHY_US,
        "data": noisy(lambda rank, step: 200 + 14_000 * (rank == ranks // 2)),
        "logging/CSVLogger": noisy(80),
        "callbacks/ModelCheckpoint": noisy(40),
    }
    timer = {**_TIMER, "buckets": list(range(-235, -225)), "counts": [5] * 10}
    lines = []
    for first in range(0, steps, _STEPS_A_WINDOW):
        window = list(range(first, min(first + _STEPS_A_WINDOW, steps)))
        sampled = window[::16]
        sizes = {name: [2 * 10**9] * len(sampled) for name in ("host", "device_allocated")}
        tokens = {"name": "tokens", "values": [4096] * len(window), "in_validation": 0}
        lines += [
            {"kind": "counts", "steps": window, **tokens},
            {"kind": "timers", "timers": {"attention": {"host": timer, "device": timer}}},
            {"kind": "memory", "steps": sampled, "bytes": sizes},
            {
                "kind": "stacks",
                "rows": [[None, slot, "train.py:9 in main", 0.2] for slot in us][:3],
            },
        ]
    if kind == "plain":
        lines = [line for line in lines if line["kind"] not in ("counts", "timers")]
    device_us = us if kind == "full" else None
    write_run(folder, ranks=ranks, steps=steps, us=us, device_us=device_us, lines=lines)


def run(*args):
    """A child's CPU seconds and peak bytes."""
    child = subprocess.Popen([sys.executable, *map(str, args)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise SystemExit(f"{args} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def measure(ranks, steps, kind):
    """The record's MB, the report's CPU seconds and peak MB, and the page's MB."""
    with tempfile.TemporaryDirectory() as name:
        # In a child: Linux counts a parent's memory in the peak of the children that follow.
        run("-m", "benchmarks.report_scale", name, ranks, steps, kind)
        record_bytes = sum(file.stat().st_size for file in Path(name).iterdir())
        page = Path(name) / "page.html"
        cpu_s, peak_bytes = run("-m", "perfkit", "report", name, "--output", page)
        return record_bytes / 1e6, cpu_s, peak_bytes / 1e6, page.stat().st_size / 1e6


if __name__ == "__main__":
    folder, ranks, steps, kind = sys.argv[1:]
    write_record(Path(folder), int(ranks), int(steps), kind)
