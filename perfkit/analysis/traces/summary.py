"""From a trace's columns to figures for each step. Pure functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from perfkit.analysis.traces.intervals import Ints, covered_ns
from perfkit.analysis.traces.model import COMM, COMPUTE, COPY, NO_STEP, Totals, Trace, column

# As many names as fit on a screen under the table of steps.
TOP_COUNT = 10

_BUSY_KEYS = ("compute_us", "exposed_comm_us", "overlapped_comm_us", "exposed_copy_us")


def summarize_steps(trace: Trace) -> list[dict[str, Any]]:
    """One row a step. Work launched outside every step gets a last row, whose step is None."""
    starts, ends, kinds, steps = map(column, (trace.starts, trace.ends, trace.kinds, trace.steps))
    order = np.argsort(steps, kind="stable")
    numbers, firsts = np.unique(steps[order], return_index=True)
    members = dict(zip(numbers.tolist(), np.split(order, firsts[1:]), strict=False))
    rows = []
    free_since_ns: int | None = None
    for step in sorted({*members, *trace.host_steps}, key=lambda n: (n == NO_STEP, n)):
        host = trace.host_steps.get(step)
        row: dict[str, Any] = {
            "step": None if step == NO_STEP else step,
            # With no device activity anywhere, the device was not traced: unknown, not zero.
            **dict.fromkeys(_BUSY_KEYS, 0.0 if members else None),
            "idle_us": None,
            "idle_before_us": None,
            "host_us": (host[1] - host[0]) / 1000 if host else None,
            "trace": str(trace.path),
        }
        if (own := members.get(step)) is not None:
            row.update(_divide(starts[own], ends[own], kinds[own]))
            if free_since_ns is None and host:
                free_since_ns = host[0]
            if free_since_ns is not None and step != NO_STEP:
                row["idle_before_us"] = max(int(starts[own].min()) - free_since_ns, 0) / 1000
            free_since_ns = int(ends[own].max())
        if not trace.lists_copies:
            row["exposed_copy_us"] = None
        rows.append(row)
    return rows


def _divide(starts: Ints, ends: Ints, kinds: Ints) -> dict[str, float]:
    """Compute, exposed communication, exposed copies and idle time add up to the span."""

    def union_ns(chosen: Any) -> int:
        return covered_ns(starts[chosen], ends[chosen])

    compute = union_ns(kinds == COMPUTE)
    comm = union_ns(kinds == COMM)
    kernels = union_ns(kinds != COPY)
    busy = covered_ns(starts, ends)
    return {
        "compute_us": compute / 1000,
        "exposed_comm_us": (kernels - compute) / 1000,
        "overlapped_comm_us": (compute + comm - kernels) / 1000,
        "exposed_copy_us": (busy - kernels) / 1000,
        "idle_us": (int(ends.max() - starts.min()) - busy) / 1000,
    }


def top(totals: Totals) -> list[dict[str, Any]]:
    longest = sorted(totals.items(), key=lambda item: (-item[1][1], item[0]))[:TOP_COUNT]
    return [{"name": name, "count": n, "total_us": ns / 1000} for name, (n, ns) in longest]
