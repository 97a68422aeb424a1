"""The time until the trainer's last step, for a report and for a live window alike."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from perfkit.analysis.step_times import StepTimes

#: These come only now and then, so they are counted and not averaged.
RECURRING = ("validation", "checkpoint")
# The pace is that of the latest steps, since a run may have slowed down.
_LATEST_WINDOWS, _LATEST_STEPS = 20, 1_000
# Restoring the random state, say, is booked as a checkpoint, but is none.
_LEAST_SHARE_OF_THE_LONGEST = 0.05


@dataclass
class _Recurring:
    count: int = 0
    total_s: float = 0.0
    #: How many steps were finished at the first, and at the latest.
    first: int = 0
    latest: int = 0

    def add(self, step: int, seconds: float) -> None:
        if self.total_s < _LEAST_SHARE_OF_THE_LONGEST * seconds * self.count or not self.count:
            self.count, self.total_s, self.first = 0, 0.0, step
        self.count, self.total_s, self.latest = self.count + 1, self.total_s + seconds, step

    def left_s(self, first_step: int, last_step: int, slack_steps: float) -> float:
        if not self.count:
            return 0.0
        apart = (self.latest - self.first) / (self.count - 1) if self.count > 1 else 0
        apart = apart or max(self.first - first_step, 1)
        return (last_step - self.latest + slack_steps) // apart * self.total_s / self.count


class TimeLeft:
    """Validation and checkpoints count once one has been seen, at the spacing seen so far."""

    def __init__(self, first_step: int, last_step: int) -> None:
        self._first_step, self._last_step = first_step, last_step
        self._recurring = {phase: _Recurring() for phase in RECURRING}
        self._latest: deque[tuple[float, float]] = deque(maxlen=_LATEST_WINDOWS)
        self._windows = 0

    def saw(self, phase: str, step: int, seconds: float) -> None:
        self._recurring[phase].add(step, seconds)

    def seconds(self, step: int, step_s: float, slack_steps: float = 0.5) -> float:
        """With `step` steps finished. `step_s` is a step's time without what recurs."""
        if step >= self._last_step:
            return 0.0
        span = self._first_step, self._last_step, slack_steps
        recurring_s = sum(each.left_s(*span) for each in self._recurring.values())
        return (self._last_step - step) * step_s + recurring_s

    def after_window(self, step: int, steps: float, phases_ms: Mapping[str, float]) -> float:
        """`phases_ms` is the window's mean step, by phase."""
        self._windows += 1
        if self._windows == 2:
            self._latest.clear()  # The first has the warm-up.
        for phase in RECURRING:
            if phases_ms[phase]:
                self.saw(phase, step, phases_ms[phase] * steps / 1e3)
        plain_ms = sum(ms for phase, ms in phases_ms.items() if phase not in RECURRING)
        self._latest.append((steps, plain_ms * steps / 1e3))
        all_steps, all_s = map(sum, zip(*self._latest, strict=True))
        return self.seconds(step, all_s / all_steps, steps / 2)


def eta_s(times: StepTimes) -> float | None:
    """From the last step on record. None where the trainer does not know its last step."""
    header = times.run.header
    if (last_step := header.get("last_step")) is None or not times.steady.any():
        return None
    left = TimeLeft(header.get("first_step", 0), last_step)
    plain_us = times.over_ranks(times.total_us).astype(np.float64)
    for phase in RECURRING:
        us = times.over_ranks(times.phase_us[phase])
        plain_us -= us
        for index in np.flatnonzero(us > _LEAST_SHARE_OF_THE_LONGEST * us.max()):
            left.saw(phase, int(times.steps[index]) + 1, float(us[index]) / 1e6)
    step_s = float(plain_us[times.steady][-_LATEST_STEPS:].mean()) / 1e6
    return left.seconds(int(times.steps[-1]) + 1, step_s)
