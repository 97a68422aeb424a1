"""A rank's timers, counters and memory samples, each brought together from its lines."""

from __future__ import annotations

from collections import defaultdict
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perfkit.runs.durations import Durations, summarise_timer
from perfkit.runs.record import RankRecord

Series = tuple[NDArray[np.int64], NDArray[np.float64]]


def timers(record: RankRecord) -> dict[str, dict[str, Any]]:
    parts: dict[str, dict[str, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for line in record.of_kind("timers"):
        for name, clocks in line["timers"].items():
            for clock, durations in clocks.items():
                parts[name][clock].append(durations)
    return {
        name: summarise_timer({clock: _merged(records) for clock, records in clocks.items()})
        for name, clocks in parts.items()
        if "host" in clocks
    }


def _merged(records: list[dict[str, Any]]) -> Durations:
    """The sum of the records, made without a Python call for each bucket."""
    buckets, counts = (
        np.fromiter(chain.from_iterable(map(itemgetter(key), records)), np.int64)
        for key in ("buckets", "counts")
    )
    distinct, places = np.unique(buckets, return_inverse=True)
    folds: dict[str, Any] = {"count": sum, "total_s": sum, "min_s": min, "max_s": max}
    totals = {key: fold(map(itemgetter(key), records)) for key, fold in folds.items()}
    merged = Durations()
    merged.add_record(
        {**totals, "buckets": distinct.tolist(), "counts": np.bincount(places, counts).tolist()}
    )
    return merged


def counter_totals(record: RankRecord) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(int)
    for line in record.of_kind("counts"):
        totals[line["name"]] += sum(line["values"]) + line["in_validation"]
    return dict(totals)


def counted_in_training(record: RankRecord, name: str) -> Series:
    """Steps, and what was counted in each."""
    lines = [line for line in record.of_kind("counts") if line["name"] == name]
    steps, values = (chain.from_iterable(map(itemgetter(k), lines)) for k in ("steps", "values"))
    return np.fromiter(steps, np.int64), np.fromiter(values, np.float64)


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


def stuck_state(record: RankRecord) -> dict[str, Any] | None:
    """The rank's last word on being stuck, unless it has moved on since."""
    stuck = record.of_kind("stuck")
    if not stuck or record.status == "finished":
        return None
    moved = record.of_kind("moved")
    return None if moved and moved[-1]["spell"] >= stuck[-1]["spell"] else stuck[-1]
