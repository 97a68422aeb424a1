"""A rank's timers, counters and memory samples, each brought together from its many lines."""

from __future__ import annotations

import struct
from collections import defaultdict
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perfkit.runs.durations import Durations

Line = dict[str, Any]
#: Steps, and a figure at each.
Series = tuple[NDArray[np.int64], NDArray[np.float64]]


class Counted:
    """One counter. Its lines are packed as they come, since they hold a value for every step."""

    def __init__(self) -> None:
        #: Validation included.
        self.total: float = 0
        self._steps, self._values = bytearray(), bytearray()

    def add(self, line: Line) -> None:
        values = line["values"]
        self.total += sum(values) + line["in_validation"]
        self._steps += struct.pack(f"{len(values)}q", *line["steps"])
        self._values += struct.pack(f"{len(values)}d", *values)

    @property
    def in_training(self) -> Series:
        return np.frombuffer(self._steps, np.int64), np.frombuffer(self._values, np.float64)


def tally_timers(lines: list[Line]) -> dict[str, dict[str, Durations]]:
    parts: dict[str, dict[str, list[Line]]] = defaultdict(lambda: defaultdict(list))
    for line in lines:
        for name, clocks in line["timers"].items():
            for clock, durations in clocks.items():
                parts[name][clock].append(durations)
    return {
        name: {clock: _merged(records) for clock, records in clocks.items()}
        for name, clocks in parts.items()
    }


def _merged(records: list[Line]) -> Durations:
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


def tally_memory(lines: list[Line]) -> dict[str, Series]:
    samples: dict[str, tuple[list[int], list[int | None]]] = defaultdict(lambda: ([], []))
    for line in lines:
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
