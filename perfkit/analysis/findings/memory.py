"""Memory that grows from step to step, and when it will run out."""

from __future__ import annotations

import numpy as np

from perfkit.analysis.account import Account
from perfkit.analysis.findings.finding import Finding
from perfkit.analysis.words import counted, duration, name_ranks, size
from perfkit.runs.record import RankRecord

# Memory grows if its low point rises in each part of the run, and not just at first as caches fill.
_SETTLING_SHARE = 0.2
_PARTS = 4
_LEAST_SHARE_OF_A_PART = 0.15
# A cache of kernels for each input shape keeps filling for longer, but ever more slowly.
_LEAST_LATER_RATE = 0.6
# An allocator's pools and fragments drift by less than this.
_LEAST_GROWTH_BYTES = 32e6
_LEAST_GROWTH_SHARE = 0.05
# A run of a few seconds has a single sample in some parts, which is no true low point.
_LEAST_SHORT_GROWTH_BYTES = 128e6


def find(account: Account) -> list[Finding]:
    findings = []
    for name, place in (("device_allocated", "device"), ("host", "host")):
        growing = {
            record.rank: (record, rate)
            for record in account.run.ranks
            if (rate := _bytes_a_step(account, record, name))
        }
        if not growing:
            continue
        record, rate = max(growing.values(), key=lambda pair: pair[1])
        ranks = [] if len(growing) == len(account.ranks) else list(growing)
        message = f"{place} memory grows by {size(rate)} a step"
        if ranks:
            message += f" on {name_ranks(ranks)}"
        if (steps_left := _steps_left(record, place, list(growing.values()))) is not None:
            step_s = float(account.over_ranks(account.total_us)[account.steady].mean()) / 1e6
            message += (
                f", and at that rate runs out in {duration(steps_left * step_s)} "
                f"({counted(round(steps_left), 'step')})"
            )
        advice = (
            "Look for tensors that are kept from step to step, such as losses stored without "
            "`.detach()` or `.item()`."
        )
        findings.append(Finding(cause="memory_growth", ranks=ranks, message=message, advice=advice))
    return findings


def _bytes_a_step(account: Account, record: RankRecord, name: str) -> float | None:
    series = record.memory.get(name)
    if series is None:
        return None
    first, last = account.steps[0], account.steps[-1]
    steps, sizes = series
    # Each compiled graph takes memory, and their number is capped.
    compiled = max((line["step"] for line in record.of_kind("compile")), default=-1)
    kept = (
        (steps >= first + _SETTLING_SHARE * (last - first)) & (steps > compiled) & (steps <= last)
    )
    kept &= ~np.isin(steps, account.steps[account.traced])  # A profiler holds its trace in memory.
    if kept.sum() < _PARTS:
        return None
    steps, sizes = steps[kept], sizes[kept]
    lows = [part[sizes[part].argmin()] for part in np.array_split(np.arange(len(sizes)), _PARTS)]
    rises = np.diff(sizes[lows])
    growth = rises.sum()
    least_bytes = _LEAST_GROWTH_BYTES if len(sizes) >= 2 * _PARTS else _LEAST_SHORT_GROWTH_BYTES
    if growth < max(least_bytes, _LEAST_GROWTH_SHARE * sizes[lows[0]]):
        return None
    if rises.min() < _LEAST_SHARE_OF_A_PART * growth:
        return None
    rates = rises / np.maximum(np.diff(steps[lows]), 1)
    if rates[1:].mean() < _LEAST_LATER_RATE * rates[0]:
        return None
    return float(growth / max(steps[lows[-1]] - steps[lows[0]], 1))


def _steps_left(
    record: RankRecord, place: str, growing: list[tuple[RankRecord, float]]
) -> float | None:
    environment = record.header["environment"]
    if place == "device":
        total = environment.get("device_memory_bytes")
        series = record.memory
        peak = series.get("device_peak", series["device_allocated"])[1][-1]
        rate = next(rate for other, rate in growing if other is record)
        return max(total - float(peak), 0) / rate if total else None
    loads = record.of_kind("load")
    host = environment.get("host")
    rate = sum(rate for other, rate in growing if other.header["environment"].get("host") == host)
    return loads[-1]["host_available_bytes"] / rate if loads else None
