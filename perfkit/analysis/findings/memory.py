"""Memory that grows from step to step, and when it will run out."""

from __future__ import annotations

from dataclasses import replace
from math import inf, nextafter

import numpy as np

from perfkit.analysis.findings.finding import Advice, Finding
from perfkit.analysis.findings.replay import Replay
from perfkit.analysis.step_times import StepTimes
from perfkit.analysis.summary_types import Evidence
from perfkit.analysis.words import counted, duration, name_ranks, size
from perfkit.runs.holder_line import HolderLine
from perfkit.runs.lines import CompileLine, LoadLine
from perfkit.runs.record import RankRecord
from perfkit.runs.tallies import Series

# Memory grows if its low point rises in each part of the run, and not just at first as caches fill.
_SETTLING_SHARE = 0.2
_PARTS = 4
_LEAST_RATE_OF_A_PART = 0.45
# A cache of kernels for each input shape keeps filling for longer, but ever more slowly.
_LEAST_LATER_RATE = 0.6
# An allocator's pools and fragments drift by less than this.
_LEAST_GROWTH_BYTES = 32e6
_LEAST_GROWTH_SHARE = 0.05
# In a run of a few seconds the pools still settle, and a part's few samples miss its low point.
_SHORT_RUN_SAMPLES = 5 * _PARTS
_LEAST_SHORT_GROWTH_BYTES = 128e6
# A leak fills freed memory first, so it may show only in the second half, after a far flatter one.
_LEAST_LATE_RATE = 4
# A container is named if it takes in this much of the growth.
_HELD_SHARE = 0.25
_ADVICE = Advice(
    "Look for tensors that are kept from step to step, such as losses stored without `.detach()` "
    "or `.item()`."
)


def growth(replay: Replay) -> list[Finding]:
    times, findings = replay.times, []
    for name, place in (("device_allocated", "device"), ("host", "host")):
        growing = {
            record.rank: (record, rate)
            for record in times.run.ranks
            if (rate := _bytes_a_step(times, record, name))
        }
        if not growing:
            continue
        record, rate = max(growing.values(), key=lambda pair: pair[1])
        ranks = [] if len(growing) == len(times.ranks) else list(growing)
        message = f"{place} memory grows by {size(rate)} a step"
        if ranks:
            message += f" on {name_ranks(ranks)}"
        if (steps_left := _steps_left(record, place, list(growing.values()))) is not None:
            message += f", and at that rate runs out in {time_left(times, steps_left)}"
        evidence: Evidence = {"place": place, "bytes_a_step": rate, "steps_left": steps_left}
        findings.append(
            Finding(
                cause="memory_growth",
                ranks=ranks,
                message=message,
                advice=_for_holder(record.last(HolderLine), rate),
                evidence=evidence,
            )
        )
    return findings


def ahead_of_its_symptoms(found: list[Finding]) -> list[Finding]:
    """A phase that slows down while memory grows most likely does so for that reason."""
    slowed_s = sum(each.lost_s or 0 for each in found if "first_ms" in each.evidence)
    return [
        replace(each, weight_s=nextafter(slowed_s, inf))
        if slowed_s and each.cause == "memory_growth"
        else each
        for each in found
    ]


def _for_holder(holder: HolderLine | None, rate: float) -> Advice:
    if holder and holder["bytes_a_step"] >= _HELD_SHARE * rate:
        what = f"takes in {size(holder['bytes_a_step'])} a step"
        text = "Keep only the figures that you need from each step, or empty it now and then."
        if holder["name"] == "itertools.cycle":
            text = "It keeps every batch. Loop with `while True: yield from loader`."
    elif holder and holder["keeps_graphs"]:
        what = "keeps the autograd graph of every step"
        text = "Use `.detach()` or `.item()` on what goes into it."
    else:
        return _ADVICE
    kind = holder["type"].lower()
    who = f"The {kind} in `{holder['name']}`" if holder["name"] else f"A function's own {kind}"
    at = f", at {' or '.join(holder['lines'])}" * bool(holder["lines"])
    return Advice(text, evidence={"holder": holder["name"]}, aside=f"{who} {what}{at}.")


def time_left(times: StepTimes, steps_left: float) -> str:
    step_s = float(times.over_ranks(times.total_us)[times.steady].mean()) / 1e6
    return f"{duration(steps_left * step_s)} ({counted(round(steps_left), 'step')})"


def _bytes_a_step(times: StepTimes, record: RankRecord, name: str) -> float | None:
    series = record.memory.get(name)
    if series is None:
        return None
    first, last = times.steps[0], times.steps[-1]
    steps, sizes = series
    # Each compiled graph takes memory, and their number is capped.
    compiled = max((line["step"] for line in record.lines_of(CompileLine)), default=-1)
    kept = (
        (steps >= first + _SETTLING_SHARE * (last - first)) & (steps > compiled) & (steps <= last)
    )
    kept &= ~np.isin(steps, times.steps[times.traced])  # A profiler holds its trace in memory.
    series = Series(steps[kept], sizes[kept])
    is_short = kept.sum() < _SHORT_RUN_SAMPLES
    least_bytes = _LEAST_SHORT_GROWTH_BYTES if is_short else _LEAST_GROWTH_BYTES
    return steady_rate(series, least_bytes) or _late_rate(series, (first + last) / 2)


def _late_rate(series: Series, middle: float) -> float | None:
    steps, sizes = series
    late = steps >= middle
    rate = steady_rate(Series(steps[late], sizes[late]), _LEAST_SHORT_GROWTH_BYTES)
    if rate is None or late.all():
        return None
    early_rate = np.ptp(sizes[~late]) / (steps[late][0] - steps[0])
    return rate if rate >= _LEAST_LATE_RATE * early_rate else None


def steady_rate(series: Series, least_bytes: float) -> float | None:
    steps, sizes = series
    if len(sizes) < _PARTS:
        return None
    parts = np.array_split(np.arange(len(sizes)), _PARTS)
    lows = [part[sizes[part].argmin()] for part in parts]
    rises = np.diff(sizes[lows])
    grown_bytes = rises.sum()
    if grown_bytes < max(least_bytes, _LEAST_GROWTH_SHARE * sizes[lows[0]]):
        return None
    # Samples are taken by the clock, so a part with slow steps in it has fewer of them.
    lengths = np.maximum(np.diff([steps[part[0]] for part in parts]), 1)
    if (rises / lengths).min() < _LEAST_RATE_OF_A_PART * grown_bytes / lengths.sum():
        return None
    rates = rises / np.maximum(np.diff(steps[lows]), 1)
    if rates[1:].mean() < _LEAST_LATER_RATE * rates[0]:
        return None
    return float(grown_bytes / max(steps[lows[-1]] - steps[lows[0]], 1))


def _steps_left(
    record: RankRecord, place: str, growing: list[tuple[RankRecord, float]]
) -> float | None:
    environment = record.header["environment"]
    if place == "device":
        total = environment.get("device_memory_bytes")
        series = record.memory
        peak = series.get("device_peak", series["device_allocated"]).values[-1]
        rate = next(rate for other, rate in growing if other is record)
        return max(total - float(peak), 0) / rate if total else None
    loads = record.lines_of(LoadLine)
    host = environment.get("host")
    rate = sum(rate for other, rate in growing if other.header["environment"].get("host") == host)
    return loads[-1]["host_available_bytes"] / rate if loads else None
