"""Chooses the step in which to look for syncs, and records what it shows."""

from __future__ import annotations

import os
import sys
import time
import weakref
from collections import deque
from itertools import pairwise
from statistics import median
from typing import Any

from perfkit.analysis import sync_replay
from perfkit.core import dynamo, locations
from perfkit.core.context import RunContext
from perfkit.core.monitor import NEVER, Monitor
from perfkit.inspection.follower import another_is_tracing
from perfkit.inspection.uncompiled import hide_from_dynamo
from perfkit.monitors import inspection
from perfkit.monitors.syncs.probe import StepProbe

# The steps after the inspected one, from which the probe learns how long a usual step is.
_STEPS_TIMED = 5
_STEPS_TO_NEXT_TRY = (7, 23, 101)
# A saving of this share, or a step that took this many times the usual, gets a second look.
_WORTH_CHECKING, _DISTURBED = 0.04, 1.5

_under_way: weakref.WeakSet[StepProbe] = weakref.WeakSet()


def _before_fork() -> None:
    """A child must not touch the device, nor free an event."""
    for probe in _under_way:
        probe.stop("the process forked")
        probe.failure = "the process forked"
        probe.marks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)


class HiddenSyncs(Monitor):
    name = "the search for syncs"

    @classmethod
    def is_wanted(cls, context: RunContext) -> bool:
        return context.settings.inspect and context.device.has_streams

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        frames = () if context.job.user_owns_loop else locations.frames(sys._getframe())
        self._callers = locations.users_among(frames)
        self._due_step = context.job.first_step + inspection.STEPS_BEFORE + 1 + _STEPS_TIMED
        self._waits = list(_STEPS_TO_NEXT_TRY)
        self._starts_s: deque[float] = deque(maxlen=_STEPS_TIMED + 1)
        self._probe: StepProbe | None = None
        self._probed_step = 0
        self._failure: str | None = None
        self._has_line = False
        hide_from_dynamo(HiddenSyncs, _before_fork)

    def between_steps(self, step: int) -> int:
        if self._probe:
            self._conclude(self._probe, step)
            return step + 1
        if step < self._due_step - _STEPS_TIMED:
            return self._due_step - _STEPS_TIMED if self._due_step != NEVER else NEVER
        if not self._has_line:  # A second look keeps the first one's usual step.
            self._starts_s.append(time.perf_counter())
        if step >= self._due_step and len(self._starts_s) > 1:
            self._begin_try(step)
        return step + 1

    def _begin_try(self, step: int) -> None:
        context = self._context
        if context.is_left_out(step):
            return
        if another_is_tracing():
            self._put_off(step, "a debugger, coverage or a profiler of Python was in use")
            return
        context.leave_out(step)
        self._probed_step = step
        self._probe = probe = StepProbe(context, self._callers, self._usual_s())
        _under_way.add(probe)
        dynamo.watch_compiles(self._on_compile, _nothing)
        probe.start()

    def _usual_s(self) -> float:
        return median(end_s - start_s for start_s, end_s in pairwise(self._starts_s))

    def _on_compile(self, *_: Any) -> None:
        if self._probe:
            self._probe.stop("the model was being compiled")

    def _conclude(self, probe: StepProbe, step: int) -> None:
        """Its events are read as soon as they are complete, in a step that is left out too."""
        probe.stop()
        dynamo.unwatch_compiles(self._on_compile, _nothing)
        if failure := probe.failure:
            self.release()
            if isinstance(failure, Exception):
                raise failure
            self._put_off(step, failure)
        elif not self._context.device.is_capturing() and probe.marks[-1].event.query():
            self._context.leave_out(step)
            with self._context.booked_to("profiling"):
                self._report(probe)

    def _report(self, probe: StepProbe) -> None:
        slots = self._context.recorder.slots
        stretches = [
            sync_replay.Stretch(
                host_s=(end.time_ns - start.time_ns) / 1e9,
                device_s=start.event.elapsed_time(end.event) / 1e3,
                lines=end.lines,
                ours_s=end.ours_ns / 1e9,
                phase=slots.phase(end.label),
                site=end.site,
            )
            for start, end in pairwise(probe.marks)
        ]
        line = sync_replay.describe(self._probed_step, stretches, self._usual_s())
        self._context.write(line)
        self.release()
        is_in_doubt = line["saved_share"] >= _WORTH_CHECKING or line["slowdown"] > _DISTURBED
        self._due_step = self._context.step + 1 if is_in_doubt and not self._has_line else NEVER
        self._failure, self._has_line = None, True

    def _put_off(self, step: int, reason: str) -> None:
        if not self._has_line:
            self._failure = reason
            self._starts_s.clear()
        self._due_step = step + self._waits.pop(0) if self._waits else NEVER

    def end(self) -> None:
        probe = self._probe
        if probe and self._context.step > self._probed_step:
            self._conclude(probe, self._context.step)
        if self._failure and self._context.rank == 0:
            self._context.note(f"Syncs were not looked for, since {self._failure}.")

    def release(self) -> None:
        probe, self._probe = self._probe, None
        if probe:
            probe.stop("the run ended")
            probe.marks.clear()
            _under_way.discard(probe)
            dynamo.unwatch_compiles(self._on_compile, _nothing)


def _nothing(*_: Any) -> None:
    pass
