"""The report's `workers`. docs/reference/json.md describes each key."""

from __future__ import annotations

from typing_extensions import TypedDict


class WorkerLine(TypedDict):
    where: str
    function: str | None
    part: str
    share: float


class LoaderWorkers(TypedDict):
    dataset: str
    count: int
    batches: int
    batch_ms: float
    busy_share: float
    computing_share: float
    blocked_share: float | None
    queued_share: float | None
    reading_share: float | None
    collating_share: float | None
    handing_over_share: float | None
    slow_worker: int | None
    slow_batches: int
    slowest_batch_ms: float | None
    hot_lines: list[WorkerLine]


class Workers(TypedDict):
    training: LoaderWorkers | None
    validation: LoaderWorkers | None
    private_bytes: int | None
    shared_bytes: int | None
