"""A device whose clock is held down by heat or by its power supply."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from perfkit.analysis import device
from perfkit.analysis.findings.finding import Advice, Finding
from perfkit.analysis.findings.limits import COMPUTE
from perfkit.analysis.findings.replay import Replay
from perfkit.analysis.step_times import StepTimes
from perfkit.analysis.words import name_ranks
from perfkit.core.device_gauges import CLOCK, THROTTLED
from perfkit.runs.lines import SensorsLine
from perfkit.runs.record import RankRecord

_LEAST_THROTTLED_SHARE, _LEAST_READINGS = 0.25, 3
_SLOWED_CLOCK, _LOWERED_LIMIT = 0.9, 0.9
_LEAST_SHARE = 0.08
_PHASES = (*COMPUTE, "optimizer")
_WORDS = {
    "heat": ("heat", "Check the cooling of {}, or move the job to another device."),
    "hardware": (
        "a slowdown in the hardware",
        "Check the power supply and the cooling of {}, or move the job to another device.",
    ),
    "power_cap": (
        "its power limit",
        "See whether the power limit of {} can be raised (`nvidia-smi -q -d POWER`).",
    ),
}


class _Slowed(NamedTuple):
    reason: str
    throttled_share: float
    clock_mhz: float
    usual_mhz: float


def throttled_devices(replay: Replay) -> list[Finding]:
    times, records = replay.times, replay.times.run.ranks
    if times.clock != "device":
        return []
    clocks = [device.mean_reading(times, [record], CLOCK) for record in records]
    typical_mhz = float(np.percentile([each for each in clocks if each] or [0], 75))
    slowed = {row: s for row, r in enumerate(records) if (s := _slowed(times, r, typical_mhz))}
    if not slowed:
        return []
    shares = np.zeros((len(records), 1), np.float32)
    for row, each in slowed.items():
        shares[row] = 1 - each.clock_mhz / each.usual_mhz
    # Only the time in kernels stretches with the clock.
    shares *= device.utilisation(times, of_kernel_time=True) or 1
    removed = {p: replay.work_us[p] * shares for p in _PHASES if p in replay.work_us}
    gains_us = replay.gains_us(sum(removed.values(), np.zeros_like(replay.comm_us)))
    if not replay.matters(gains_us, _LEAST_SHARE):
        return []
    row = int(shares.argmax())
    worst, environment = slowed[row], records[row].header["environment"]
    ranks = [] if len(slowed) == len(records) else [times.ranks[each] for each in slowed]
    cause, remedy = _WORDS[worst.reason]
    finding = Finding(
        cause="throttling",
        ranks=ranks,
        message=(
            f"the device{f' of {name_ranks(ranks)}' if ranks else ''} is throttled by {cause} "
            f"{worst.throttled_share:.0%} of the time, and runs at {worst.clock_mhz:,.0f} MHz in "
            f"place of {worst.usual_mhz:,.0f}"
        ),
        advice=Advice(remedy.format(f"{environment.get('device')} on {environment.get('host')}")),
        evidence=worst._asdict(),
        explains=removed,
        symptoms=COMPUTE,
    )
    return [replay.priced(gains_us, finding)]


def _slowed(times: StepTimes, record: RankRecord, typical_mhz: float) -> _Slowed | None:
    """`typical_mhz` is that of the faster ranks."""
    sensors, clocks_mhz = record.last(SensorsLine), device.readings(times, record, CLOCK)
    if sensors is None or len(clocks_mhz) < _LEAST_READINGS:
        return None
    shares = {r: (device.mean_reading(times, [record], g) or 0) / 100 for r, g in THROTTLED.items()}
    # NVML gives a slowdown in the hardware beside heat, where that is its cause.
    reason = next((each for each in _WORDS if shares[each] >= _LEAST_THROTTLED_SHARE), None)
    clock_mhz, usual_mhz = float(clocks_mhz.mean()), typical_mhz
    limit, usual_limit = sensors["power_limit_watts"], sensors["usual_power_limit_watts"]
    # A busy device always runs at its power limit, and under its highest clock.
    is_fault = reason != "power_cap" or (limit and limit < _LOWERED_LIMIT * (usual_limit or 0))
    if clock_mhz >= _SLOWED_CLOCK * usual_mhz and is_fault:
        usual_mhz = float(clocks_mhz.max())
        if clock_mhz >= _SLOWED_CLOCK * usual_mhz:
            usual_mhz = sensors["max_clock_mhz"] or 0
    if reason is None or clock_mhz >= _SLOWED_CLOCK * usual_mhz:
        return None
    return _Slowed(reason, shares[reason], clock_mhz, usual_mhz)
