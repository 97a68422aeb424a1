"""Estimates from paired samples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_RESAMPLES = 4_000
_INTERVAL_PERCENTILES = (2.5, 97.5)


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        spec = spec or ".1f"
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def differences(arm: ArrayLike, baseline: ArrayLike) -> Any:
    arm, baseline = np.asarray(arm, float), np.asarray(baseline, float)
    if arm.shape != baseline.shape or not arm.size:
        raise ValueError(f"cannot pair {arm.size} samples with {baseline.size}")
    return arm - baseline


def estimate(statistic: Callable[..., Any], samples: ArrayLike) -> Estimate:
    """`statistic` is `np.median` or `np.mean`. The interval is a seeded bootstrap's."""
    values = np.asarray(samples, float)
    resampled = statistic(values[_resample(len(values))], axis=1)
    return _with_interval(statistic(values), resampled)


def ratio(statistic: Callable[..., Any], ours: ArrayLike, theirs: ArrayLike) -> Estimate:
    """Rounds are resampled whole. A divisor that is not positive gives infinity, never a pass."""
    both = np.array([ours, theirs], float)

    def divide(values: Any) -> Any:
        top, bottom = statistic(values, axis=-1)
        return np.divide(top, bottom, out=np.full_like(top, np.inf), where=bottom > 0)

    return _with_interval(divide(both), divide(both[:, _resample(both.shape[1])]))


def time_lost(ends_s: ArrayLike, start_s: float, end_s: float) -> float:
    """What a disturbance cost a thread that finished equal slices of work at `ends_s`.

    The slices that it overlaps are paired with as many just before it.
    """
    ends = np.asarray(ends_s, float)
    first = np.searchsorted(ends, start_s, side="right") - 1
    last = np.searchsorted(ends, end_s)
    before = 2 * first - last
    if before < 0 or last >= len(ends):
        raise ValueError("too few slices around the disturbance")
    return float((ends[last] - ends[first]) - (ends[first] - ends[before]))


def _resample(n: int) -> Any:
    return np.random.default_rng(0).integers(n, size=(_RESAMPLES, n))


def _with_interval(value: Any, resampled: Any) -> Estimate:
    low, high = np.percentile(resampled, _INTERVAL_PERCENTILES, method="nearest")
    return Estimate(float(value), float(low), float(high))
