"""What the readers make of a trace, whatever its format."""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

import numpy as np

from perfkit.analysis.traces.intervals import Ints, containing

#: Called with the number of bytes of the trace that have been read so far.
OnRead = Callable[[int], None]

COMPUTE, COMM, COPY = range(3)
NO_STEP = -1

_COMM_NAME = re.compile(r"(void )?(nccl|rccl|hcom)", re.IGNORECASE)


def kernel_kind(name: str) -> int:
    return COMM if _COMM_NAME.match(name) else COMPUTE


def to_ns(microseconds: Decimal | int | str) -> int:
    """Exact: at the size of a Unix time in µs, even a float64 is off by 0.25 µs."""
    return int(Decimal(microseconds) * 1000)


class Totals(dict[str, list[int]]):
    """A count and a total of nanoseconds for each name."""

    def add(self, name: str, duration_ns: int, count: int = 1) -> None:
        entry = self.setdefault(name, [0, 0])
        entry[0] += count
        entry[1] += duration_ns

    def merge(self, other: Totals) -> None:
        for name, (count, duration_ns) in other.items():
            self.add(name, duration_ns, count)


@dataclass
class Trace:
    """Device activity in packed columns, since a large trace holds millions of kernels."""

    path: Path
    rank: int | None = None
    #: Ascend's tables of kernels leave copies out.
    lists_copies: bool = False
    #: When the host began and ended each step, where the trace says.
    host_steps: dict[int, tuple[int, int]] = field(default_factory=dict)
    starts: array[int] = field(default_factory=lambda: array("q"))
    ends: array[int] = field(default_factory=lambda: array("q"))
    kinds: array[int] = field(default_factory=lambda: array("q"))
    steps: array[int] = field(default_factory=lambda: array("q"))
    kernels: Totals = field(default_factory=Totals)
    host_ops: Totals = field(default_factory=Totals)
    ranges: Totals = field(default_factory=Totals)
    notes: list[str] = field(default_factory=list)

    def add(self, name: str, kind: int, start_ns: int, end_ns: int) -> None:
        end_ns = max(start_ns, end_ns)
        self.starts.append(start_ns)
        self.ends.append(end_ns)
        self.kinds.append(kind)
        if kind != COPY:
            self.kernels.add(name, end_ns - start_ns)

    def assign_steps(self, launches_ns: Ints) -> None:
        """Give each kernel to the step in which the host launched it."""
        in_order = sorted((*span, step) for step, span in self.host_steps.items())
        starts, ends, numbers = np.array(in_order, dtype=np.int64).reshape(-1, 3).T
        steps = np.append(numbers, NO_STEP)[containing(launches_ns, starts, ends)]
        self.steps = array("q", steps.tobytes())


def column(values: array[int]) -> Ints:
    return np.frombuffer(values, dtype=np.int64)
