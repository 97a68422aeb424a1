"""How much of the time the accelerator was idle, and what its sensors said.

While the device is behind the host it has work, which is all that the lag proves. With no lag it
may be idle, or just keep up. Only `data` and `gc` are taken to launch nothing.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from perfkit.analysis import sync_replay
from perfkit.analysis.device_type import DeviceUse, IdleShare, Sync
from perfkit.analysis.step_times import StepTimes
from perfkit.core import device_gauges as gauges
from perfkit.core.gauge import Gauge
from perfkit.core.phases import FED_PREFIX, HAS_LAG
from perfkit.runs.lines import SensorsLine
from perfkit.runs.record import RankRecord, Values

_LAUNCH_NOTHING = ("data", "gc")
# A loader that leaves the device behind for this much of its time does launch kernels.
_LAUNCHING_SHARE = 0.05
# NVML's figure is of a part of each second, and this many are good to this much.
_LEAST_READINGS, _UTILISATION_ERROR = 3, 0.05
_LEAST_SHOWN_SHARE = 0.005


class Bounds(NamedTuple):
    """By rank and step."""

    low_us: Values
    high_us: Values


def has_lag(times: StepTimes) -> bool:
    return times.clock == "device" and bool(times.own_fact(HAS_LAG).any())


def fed_us(times: StepTimes, phase: str) -> Values:
    """The time for which the device is proved to have had work."""
    fed: Values = np.minimum(times.own_fact(FED_PREFIX + phase), _whole_us(times, phase))
    return fed


def _whole_us(times: StepTimes, phase: str) -> Values:
    us = times.phase_us
    return us["comm"] + us["wait"] if phase == "comm" else us[phase]


def idle_by_phase(times: StepTimes) -> dict[str, Bounds]:
    """`comm` includes `wait`."""
    result = {}
    for phase in times.phase_us:
        if phase != "wait" and (whole_us := _whole_us(times, phase)).any():
            high_us = whole_us - fed_us(times, phase)
            is_sure = phase in _LAUNCH_NOTHING and (
                high_us.sum() >= (1 - _LAUNCHING_SHARE) * whole_us.sum()
            )
            result[phase] = Bounds(high_us * is_sure, high_us)
    return result


def readings(times: StepTimes, record: RankRecord, gauge: Gauge) -> NDArray[np.float64]:
    """Those of the steady steps."""
    if (series := record.gauges.get(gauge.name)) is None:
        return np.zeros(0)
    return series.values[np.isin(series.steps, times.steps[times.steady])]


def mean_reading(times: StepTimes, records: Iterable[RankRecord], gauge: Gauge) -> float | None:
    means = [each.mean() for r in records if len(each := readings(times, r, gauge))]
    return float(np.mean(means)) if means else None


def utilisation(times: StepTimes, *, of_kernel_time: bool = False) -> float | None:
    """From 0 to 1, over the ranks. None unless there are enough readings to go by."""
    record = times.run.ranks[0]
    sensors = record.last(SensorsLine)
    if sensors is None or (of_kernel_time and not sensors["counts_kernel_time"]):
        return None
    steady_s = float(times.total_us[0, times.steady].sum(dtype=np.float64)) / 1e6
    if min(steady_s, len(readings(times, record, gauges.UTILISATION))) < _LEAST_READINGS:
        return None
    return min((mean_reading(times, times.run.ranks, gauges.UTILISATION) or 0) / 100, 1)


def describe(times: StepTimes) -> DeviceUse | None:
    """None on a CPU."""
    if times.is_on_cpu:
        return None
    records = times.run.ranks
    by_phase = _idle_shares(times) if has_lag(times) and times.steady.any() else None
    busy, host_cpu, clock_mhz, power_watts = (
        mean_reading(times, records, gauge)
        for gauge in (gauges.UTILISATION, gauges.HOST_CPU, gauges.CLOCK, gauges.POWER)
    )
    throttled = {
        reason: percent / 100
        for reason, gauge in gauges.THROTTLED.items()
        if (percent := mean_reading(times, records, gauge)) is not None
    }
    energies = [series.values[-1] for r in records if (series := r.gauges.get(gauges.ENERGY.name))]
    sensors = records[0].last(SensorsLine)
    idle = _narrowed(times, by_phase) if by_phase else None
    return {
        "idle_share": idle,
        "idle_by_phase": {
            p: s for p, s in (by_phase or {}).items() if s["high"] >= _LEAST_SHOWN_SHARE
        },
        "utilisation": None if busy is None else busy / 100,
        "host_cpu_share": None if host_cpu is None else host_cpu / 100,
        "clock_mhz": clock_mhz,
        "max_clock_mhz": sensors["max_clock_mhz"] if sensors else None,
        "throttled_share": throttled or None,
        "power_watts": power_watts,
        "energy_joules": float(sum(energies)) if len(energies) == times.run.world_size else None,
        "syncs": _syncs(records[0], idle["high"] if idle else 1),
    }


def _idle_shares(times: StepTimes) -> dict[str, IdleShare]:
    """Of the whole steady time, the largest first."""

    def total_us(us: Values) -> float:
        return float(us[:, times.steady].sum(dtype=np.float64))

    whole_us = total_us(times.total_us) or 1
    shares = {
        phase: IdleShare(low=total_us(low) / whole_us, high=total_us(high) / whole_us)
        for phase, (low, high) in idle_by_phase(times).items()
    }
    return dict(sorted(shares.items(), key=lambda item: -item[1]["high"]))


def _narrowed(times: StepTimes, by_phase: dict[str, IdleShare]) -> IdleShare:
    low, high = (min(sum(each[end] for each in by_phase.values()), 1) for end in ("low", "high"))
    if (busy := utilisation(times, of_kernel_time=True)) is not None:
        least, most = 1 - busy - _UTILISATION_ERROR, 1 - busy + _UTILISATION_ERROR
        # Another process's kernels count too, so where the two disagree the lag stands.
        if least <= high and most >= low:
            low, high = max(low, least), min(high, most)
    return {"low": low, "high": high}


def _syncs(record: RankRecord, most_idle: float) -> list[Sync] | None:
    if (line := sync_replay.confirmed(record)) is None:
        return None
    return [
        {
            "where": row["where"],
            "phase": row["phase"],
            "kind": row["kind"],
            "setting": row["setting"],
            "count": row["count"],
            "wait_ms": 1e3 * row["wait_s"],
            "saved_share": min(row["saved_share"], most_idle),
        }
        for row in line["rows"]
    ]
