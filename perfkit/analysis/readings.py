"""A rank's timers, counters and memory samples, each brought together from its lines."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perfkit.runs.durations import Durations, summarise_timer
from perfkit.runs.record import RankRecord

Series = tuple[NDArray[np.int64], NDArray[np.float64]]


def timers(record: RankRecord) -> dict[str, dict[str, Any]]:
    merged: dict[str, dict[str, Durations]] = defaultdict(lambda: defaultdict(Durations))
    for line in record.of_kind("timers"):
        for name, clocks in line["timers"].items():
            for clock, durations in clocks.items():
                merged[name][clock].add_record(durations)
    return {name: summarise_timer(clocks) for name, clocks in merged.items() if "host" in clocks}


def counter_totals(record: RankRecord) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(int)
    for line in record.of_kind("counts"):
        totals[line["name"]] += sum(line["values"]) + line["in_validation"]
    return dict(totals)


def counted_in_training(record: RankRecord, name: str) -> Series:
    """Steps, and what was counted in each."""
    lines = [line for line in record.of_kind("counts") if line["name"] == name]
    steps = [step for line in lines for step in line["steps"]]
    values = [value for line in lines for value in line["values"]]
    return np.array(steps, np.int64), np.array(values, np.float64)


def memory(record: RankRecord) -> dict[str, Series]:
    """By "host", "device_allocated" and so on: steps, and the bytes in use at each."""
    samples: dict[str, tuple[list[int], list[int | None]]] = defaultdict(lambda: ([], []))
    for line in record.of_kind("memory"):
        for name, sizes in line["bytes"].items():
            if len(sizes) == len(line["steps"]):
                samples[name][0].extend(line["steps"])
                samples[name][1].extend(sizes)
    result = {}
    for name, (steps, sizes) in samples.items():
        sizes_bytes = np.array(sizes, np.float64)  # A null becomes NaN.
        if (known := ~np.isnan(sizes_bytes)).any():
            result[name] = np.array(steps, np.int64)[known], sizes_bytes[known]
    return result


def load(record: RankRecord, name: str) -> float | None:
    """One of the `load` lines' totals for each second of the run, such as idle cores."""
    lines = [line for line in record.of_kind("load") if name in line]
    seconds = sum(line["seconds"] for line in lines)
    return sum(line[name] for line in lines) / seconds if seconds else None
