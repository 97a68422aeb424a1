"""A run as it is held in memory once read."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perfkit.runs.durations import Durations
from perfkit.runs.tallies import Counted, Series

Values = NDArray[np.float32]


@dataclass
class Table:
    """One rank's finished steps on one clock. A column that is absent is all zeros."""

    steps: NDArray[np.int64]
    us: dict[str, Values]
    facts: dict[str, Values]
    #: Microseconds by slot after the last finished step, such as a closing validation.
    tail_us: dict[str, float] = field(default_factory=dict)

    def fact(self, name: str) -> Values:
        return self.facts.get(name, np.zeros(len(self.steps), np.float32))

    @property
    def wall_s(self) -> float:
        total_us = sum(float(column.sum(dtype=np.float64)) for column in self.us.values())
        return (total_us + sum(self.tail_us.values())) / 1e6


@dataclass
class RankRecord:
    rank: int
    header: dict[str, Any]
    host: Table
    #: None where the rank has no device clock. Its last steps may be missing.
    device: Table | None
    #: By name and clock.
    timers: dict[str, dict[str, Durations]]
    counters: dict[str, Counted]
    #: By "host", "device_allocated" and so on: the bytes in use.
    memory: dict[str, Series]
    #: Every other line, by its kind, in the order written.
    lines: dict[str, list[dict[str, Any]]]

    def of_kind(self, kind: str) -> list[dict[str, Any]]:
        return self.lines.get(kind, [])

    @property
    def job_id(self) -> str | None:
        """The id in rank 0's header, if this rank has heard it."""
        lines = [self.header] if self.rank == 0 else self.of_kind("joined")
        return lines[0].get("id") if lines else None

    @property
    def status(self) -> str:
        ends = self.of_kind("end")
        return str(ends[-1]["status"]) if ends else "incomplete"


@dataclass
class Run:
    path: str
    attempt: int
    attempts: list[int]
    #: In order of rank, and never empty. Ranks that left no record are not here.
    ranks: list[RankRecord]
    #: What could not be read.
    notes: list[str] = field(default_factory=list)

    @property
    def header(self) -> dict[str, Any]:
        return self.ranks[0].header

    @property
    def world_size(self) -> int:
        return int(self.header["world_size"])
