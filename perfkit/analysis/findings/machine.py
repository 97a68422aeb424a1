"""Findings about the machine's resources: cores that are fought over, and memory that runs out."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from perfkit.analysis import readings
from perfkit.analysis.account import Account
from perfkit.analysis.findings.finding import Finding
from perfkit.analysis.words import counted, duration, name_ranks, size
from perfkit.runs.record import RankRecord, Run

# The share of the time that the training thread must have been ready to run with no core for it.
_QUEUED_SHARE = 0.10

# Memory grows if its low point rises in each part of the run, and not just at first as caches fill.
_SETTLING_SHARE = 0.2
_PARTS = 4
_LEAST_SAMPLES = 2 * _PARTS
_LEAST_SHARE_OF_A_PART = 0.15
_LEAST_GROWTH_BYTES = 32e6
_LEAST_GROWTH_SHARE = 0.05


def threads(run: Run) -> list[Finding]:
    by_host: dict[str, list[RankRecord]] = defaultdict(list)
    for record in run.ranks:
        by_host[record.header["environment"].get("host")].append(record)
    crowded = [records for records in by_host.values() if _is_crowded(records)]
    if not crowded:
        return []
    records = crowded[0]
    each, cores = records[0].header["environment"]["threads"], _cores(records)
    return [
        Finding(
            cause="threads",
            ranks=[] if len(crowded) == len(by_host) else [r.rank for c in crowded for r in c],
            message=(
                f"{counted(len(records), 'rank')} with {each} threads "
                f"{'each compete' if len(records) > 1 else 'competes'} for {counted(cores, 'core')}"
            ),
            advice=f"Set OMP_NUM_THREADS={max(cores // len(records), 1)}, or call "
            "`torch.set_num_threads` with that number.",
        )
    ]


def _cores(records: list[RankRecord]) -> int:
    """Ranks that are each pinned to a few cores are taken to have different ones."""
    environments = [record.header["environment"] for record in records]
    usable = sum(environment.get("cores") or 1 for environment in environments)
    return int(min(usable, environments[0].get("host_cores") or usable))


def _is_crowded(records: list[RankRecord]) -> bool:
    counts = [record.header["environment"].get("threads") or 1 for record in records]
    queued = [q for record in records if (q := readings.load(record, "queued_s")) is not None]
    seen = not queued or max(queued) >= _QUEUED_SHARE  # Only Linux tells.
    return seen and max(counts) > 1 and sum(counts) > _cores(records)


def memory_growth(account: Account) -> list[Finding]:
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
    series = readings.memory(record).get(name)
    if series is None:
        return None
    first, last = account.steps[0], account.steps[-1]
    steps, sizes = series
    kept = (steps >= first + _SETTLING_SHARE * (last - first)) & (steps <= last)
    kept &= ~np.isin(steps, account.steps[account.traced])  # A profiler holds its trace in memory.
    if kept.sum() < _LEAST_SAMPLES:
        return None
    steps, sizes = steps[kept], sizes[kept]
    lows = [part[sizes[part].argmin()] for part in np.array_split(np.arange(len(sizes)), _PARTS)]
    rises = np.diff(sizes[lows])
    growth = rises.sum()
    if growth < max(_LEAST_GROWTH_BYTES, _LEAST_GROWTH_SHARE * sizes[lows[0]]):
        return None
    if rises.min() < _LEAST_SHARE_OF_A_PART * growth:
        return None
    return float(growth / max(steps[lows[-1]] - steps[lows[0]], 1))


def _steps_left(
    record: RankRecord, place: str, growing: list[tuple[RankRecord, float]]
) -> float | None:
    environment = record.header["environment"]
    if place == "device":
        total = environment.get("device_memory_bytes")
        series = readings.memory(record)
        peak = series.get("device_peak", series["device_allocated"])[1][-1]
        rate = next(rate for other, rate in growing if other is record)
        return max(total - float(peak), 0) / rate if total else None
    loads = record.of_kind("load")
    host = environment.get("host")
    rate = sum(rate for other, rate in growing if other.header["environment"].get("host") == host)
    return loads[-1]["host_available_bytes"] / rate if loads else None
