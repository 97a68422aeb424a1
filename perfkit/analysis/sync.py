"""Telling communication from waiting."""

from __future__ import annotations

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

F = TypeVar("F", np.float32, np.float64)


def waiting(at_sync_point: NDArray[F]) -> NDArray[F]:
    """Each rank's time at a sync point beyond the least that any rank spent there.

    The first axis is the rank. A step that a rank did not take is NaN, and gives 0.
    """
    excess: NDArray[F] = at_sync_point - np.fmin.reduce(at_sync_point, axis=0)
    np.fmax(excess, 0, out=excess)
    return excess
