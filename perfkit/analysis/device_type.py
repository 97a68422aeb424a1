"""The report's `device`. docs/reference/json.md describes each key."""

from __future__ import annotations

from typing_extensions import TypedDict


class IdleShare(TypedDict):
    low: float
    high: float


class Sync(TypedDict):
    where: str
    phase: str
    kind: str
    setting: str | None
    count: int
    wait_ms: float
    saved_share: float


class DeviceUse(TypedDict):
    idle_share: IdleShare | None
    idle_by_phase: dict[str, IdleShare]
    utilisation: float | None
    host_cpu_share: float | None
    clock_mhz: float | None
    max_clock_mhz: float | None
    throttled_share: dict[str, float] | None
    power_watts: float | None
    energy_joules: float | None
    syncs: list[Sync] | None
