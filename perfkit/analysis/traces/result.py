"""What `perfkit analyze --json` prints."""

from __future__ import annotations

from typing import Literal, TypedDict

#: The keys of a step that hold a time.
StepTime = Literal[
    "compute_us",
    "exposed_comm_us",
    "overlapped_comm_us",
    "exposed_copy_us",
    "idle_us",
    "idle_before_us",
    "host_us",
]

#: What the host was doing. Only a device's idle time can be `queued`.
Cause = Literal[
    "loader", "operator", "python", "gc", "sync", "copy", "allocation", "queued", "unknown"
]


class TracedStep(TypedDict):
    #: None for work that was launched outside every step.
    step: int | None
    compute_us: float | None
    exposed_comm_us: float | None
    overlapped_comm_us: float | None
    exposed_copy_us: float | None
    idle_us: float | None
    idle_before_us: float | None
    host_us: float | None
    trace: str


class NamedTotal(TypedDict):
    name: str
    count: int
    total_us: float


class SelfTime(NamedTotal):
    self_us: float


class Part(TypedDict):
    name: str
    us: float


class StackPart(TypedDict):
    #: Innermost first.
    frames: list[str]
    us: float


class OperatorRow(TypedDict):
    name: str
    count: int
    self_us: float
    shapes: list[Part]
    stacks: list[StackPart]


class CauseRow(TypedDict):
    cause: Cause
    us: float
    #: Of the span.
    share: float
    names: list[Part]
    ranges: list[Part]
    functions: list[Part]


class HostTime(TypedDict):
    span_us: float
    causes: list[CauseRow]


class DeviceIdle(HostTime):
    idle_us: float
    share: float
    includes_copies: bool
    long_gaps: int
    long_gaps_us: float
    exposed_comm_us: float


class TracedRank(TypedDict):
    rank: int | None
    verdict: list[str]
    device_idle: DeviceIdle | None
    host_time: HostTime | None
    steps: list[TracedStep]
    top_kernels: list[NamedTotal]
    top_host_ops: list[NamedTotal]
    top_ranges: list[NamedTotal]
    ranges_by_self_time: list[SelfTime]
    ops_by_self_time: list[OperatorRow]
    ops_by_device_time: list[OperatorRow]
    traces: list[str]
    notes: list[str]


class TraceAnalysis(TypedDict):
    ranks: list[TracedRank]
    notes: list[str]
    #: Each has a `path` and a `reason`.
    skipped: list[dict[str, str]]
