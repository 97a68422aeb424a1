"""Phases and user timers as named ranges, in a trace or for an outside profiler."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from perfkit.devices.ranges import OpenRange
from perfkit.recording.part import Host


def recorded_range(name: str) -> Callable[[], object]:
    """Open a range that `torch.profiler` and `torch_npu.profiler` record."""
    scope = torch.autograd.profiler.record_function(name)
    scope.__enter__()
    return lambda: scope.__exit__(None, None, None)


class NamedRanges:
    """Listens to the run from `attach` to `detach`. No range outlives `detach`."""

    def __init__(self, host: Host, part: str, open_range: OpenRange) -> None:
        self._host, self._open = host, open_range
        self._on_phase = host.guarded(part, self._follow)
        self._open_timer = host.guarded(part, open_range)
        self._close_timer = host.guarded(part, lambda close: close())
        self._phases: dict[str, Callable[[], object]] = {}
        self._timers: dict[object, Callable[[], object]] = {}

    def attach(self) -> None:
        self._host.phase_listeners.append(self._on_phase)
        self._host.timer_listeners.append(self._timer)

    def detach(self) -> None:
        if self._on_phase in self._host.phase_listeners:
            self._host.phase_listeners.remove(self._on_phase)
            self._host.timer_listeners.remove(self._timer)
        # A recorded range that ends during a later session writes into the freed earlier one.
        for key in reversed(list(self._timers)):
            if close := self._timers.pop(key, None):
                close()
        self._close_phases()

    @contextmanager
    def interrupted(self) -> Iterator[None]:
        """Split the open phases' ranges here, so that a step's marker can enclose them."""
        phases = list(self._phases)
        self._close_phases()
        yield
        self._phases = {phase: self._open(phase) for phase in phases}

    def _close_phases(self, down_to: str | None = None) -> None:
        while self._phases and next(reversed(self._phases)) != down_to:
            self._phases.popitem()[1]()

    def _follow(self, phase: str) -> None:
        """Ranges nest as phases do: trace viewers drop one that half overlaps another."""
        if phase in self._phases or phase == "other":
            self._close_phases(down_to=phase)
        elif phase != "profiling":
            self._phases[phase] = self._open(phase)

    @contextmanager
    def _timer(self, name: str) -> Iterator[None]:
        key = object()
        self._timers[key] = self._open_timer(name)
        try:
            yield
        finally:
            if close := self._timers.pop(key, None):
                self._close_timer(close)
