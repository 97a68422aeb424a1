"""Arithmetic on intervals, given as arrays of starts and ends in whole nanoseconds."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def covered_ns(starts: Ints, ends: Ints) -> int:
    """The length of the intervals' union."""
    if not len(starts):
        return 0
    order = np.argsort(starts, kind="stable")
    starts, reach = starts[order], np.maximum.accumulate(ends[order])
    gaps = np.maximum(starts[1:] - reach[:-1], 0)
    return int(reach[-1] - starts[0] - gaps.sum())


def containing(times: Ints, starts: Ints, ends: Ints) -> Ints:
    """For each time, the index of the interval that holds it, or -1. Intervals are in order."""
    if not len(starts):
        return np.full(len(times), -1, dtype=np.int64)
    index = np.searchsorted(starts, times, side="right") - 1
    return np.where((index >= 0) & (times <= ends[index]), index, -1).astype(np.int64)
