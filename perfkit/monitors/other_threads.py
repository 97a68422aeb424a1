"""Other threads that are busy, and how long the training thread may have waited for the GIL.

Nothing tells who holds the GIL, so two things are measured. A thread that waits for it is off the
CPU and wakes twice in each switch interval, which bounds the training thread's wait. And a thread
that goes on running while we hold the GIL does not need it.

A thread that is at work only while the training thread is in backward is taken to run that pass.
"""

from __future__ import annotations

import re
import sys
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from operator import sub
from typing import NamedTuple

from perfkit.core import locations, thread_clocks
from perfkit.core.context import RunContext
from perfkit.core.locations import Frame
from perfkit.core.thread_clocks import Schedstat, Turns
from perfkit.monitors.call_tree import FrameNames
from perfkit.runs.workers_line import GilLine

# A thread is busy, and training waits, from these shares of the time up.
_BUSY_SHARE, _WAITING_SHARE = 0.1, 0.05
# The switch interval alone makes 200 for each second on the CPU.
_FEW_SLEEPS_A_SECOND = 100
# Looks that are closer than this would see too few switch intervals.
_LEAST_APART_S = 0.04
# The first few looks at a busy thread come this soon, so that a short burst gets its line.
_HURRIED_LOOKS = 8
# A short call into C is over after the first of these. What runs in the second needs no GIL.
_SETTLE_S, _HOLD_S = 100e-6, 100e-6
_FIRST_WRITE_S, _RAREST_WRITE_S = 4.0, 60.0
_MOST_THREADS, _MOST_THREAD_ROWS = 4, 20
_WAITS = ("sleep", "wait", "acquire", "select", "poll", "queue.get")
# A rival is at work outside backward in at least this share of the times that it is seen at work.
# One that runs the backward pass may be caught as it tidies up.
_LEAST_OUTSIDE_BACKWARD = 0.1
_AUTOGRAD_FILE, _BACKWARD_CALLS = "torch/autograd/__init__.py", ("backward", "grad")


class _Thread(NamedTuple):
    """The thread itself is the user's object, and is not kept."""

    name: str
    ident: int | None
    native_id: int | None


class _Training(NamedTuple):
    cpu_s: float
    turns: Turns


@dataclass
class _Span:
    first_step: int
    last_step: int
    seconds: float = 0.0
    #: The wait is known for only a part of that time.
    measured_s: float = 0.0
    waited_s: float = 0.0
    looks: int = 0

    def as_row(self) -> tuple[int, int, float, float]:
        waited_s = self.waited_s * self.seconds / self.measured_s if self.measured_s else 0.0
        return self.first_step, self.last_step, round(self.seconds, 3), round(waited_s, 3)


@dataclass
class _Sightings:
    """Of one busy thread."""

    looks: int = 0
    at_work: int = 0
    at_work_outside_backward: int = 0

    def add(self, *, at_work: bool, in_backward: bool) -> None:
        self.looks += 1
        self.at_work += at_work
        self.at_work_outside_backward += at_work and not in_backward

    @property
    def is_a_rival(self) -> bool:
        if not self.at_work:  # One that pauses often lets us look only when it does.
            return self.looks >= _HURRIED_LOOKS
        return self.at_work_outside_backward > _LEAST_OUTSIDE_BACKWARD * self.at_work


class OtherThreads:
    """Made on the training thread, and then used by one of ours."""

    def __init__(self, context: RunContext) -> None:
        self._context, self._names = context, FrameNames()
        self._training_id = threading.get_native_id()
        self._training_ident = threading.get_ident()
        self._seen: dict[str, _Sightings] = defaultdict(_Sightings)
        self._schedstat = Schedstat(self._training_id)
        self._looked_s = self._written_s = time.perf_counter()
        self._write_every_s = _FIRST_WRITE_S
        self._step = context.step
        self._cpu_s = self._read_threads()
        self._training: _Training | None = None
        self._span: _Span | None = None
        self._spans: list[_Span] = []
        self._rows: dict[tuple[str, str | None, str | None], list[float]] = defaultdict(_zeros)

    def look(self) -> float | None:
        """Gives the seconds within which to look again, if that should be soon."""
        now_s = time.perf_counter()
        if (seconds := now_s - self._looked_s) >= _LEAST_APART_S:
            before, self._cpu_s = self._cpu_s, self._read_threads()
            used_s = {each: cpu_s - before.get(each, 0) for each, cpu_s in self._cpu_s.items()}
            if sum(used_s.values()) >= _BUSY_SHARE * seconds:
                self._note_busy(used_s, seconds)
            else:
                self._span = None
                if self._training:  # The next burst may be over before we get the GIL again.
                    self._training = self._read_training()
            self._looked_s, self._step = now_s, self._context.step
            if now_s > self._written_s + self._write_every_s:
                self._write_every_s = min(2 * self._write_every_s, _RAREST_WRITE_S)
                self.write()
        return _LEAST_APART_S if self._span and self._span.looks < _HURRIED_LOOKS else None

    def _read_threads(self) -> dict[_Thread, float]:
        # A dummy is a thread that Python did not start, such as autograd's, which is training too.
        return {
            _Thread(thread.name, thread.ident, thread.native_id): cpu_s
            for thread in threading.enumerate()
            if thread.native_id != self._training_id
            and not thread.name.startswith(("perfkit", "Dummy-"))
            and (cpu_s := thread_clocks.cpu_s(thread.native_id)) is not None
        }

    def _note_busy(self, used_s: dict[_Thread, float], seconds: float) -> None:
        if self._span is None:
            self._spans.append(span := _Span(self._step, self._step))
            self._span = span
        span = self._span
        span.last_step, span.looks = self._context.step, span.looks + 1
        span.seconds += seconds
        if span.waited_s >= _WAITING_SHARE * span.measured_s:
            self._note_lines(used_s, seconds)
        before, now = self._training, self._read_training()
        self._training = now
        if before and now:
            queued_s = now.turns.queued_s - before.turns.queued_s
            off_cpu_s = seconds - (now.cpu_s - before.cpu_s) - queued_s
            most_s = (now.turns.wakes - before.turns.wakes) / 2 * sys.getswitchinterval()
            span.measured_s += seconds
            span.waited_s += max(min(off_cpu_s, most_s, sum(used_s.values())), 0)

    def _read_training(self) -> _Training | None:
        cpu_s, turns = thread_clocks.cpu_s(self._training_id), self._schedstat.read()
        return _Training(cpu_s, turns) if turns and cpu_s is not None else None

    def _note_lines(self, used_s: dict[_Thread, float], seconds: float) -> None:
        busiest = sorted(used_s, key=used_s.__getitem__, reverse=True)[:_MOST_THREADS]
        busiest = [each for each in busiest if used_s[each] >= _BUSY_SHARE * used_s[busiest[0]]]
        in_backward = self._is_in_backward()
        stacks = [self._names.of(locations.positions(each.ident)) for each in busiest]
        in_backward = in_backward or self._is_in_backward()
        for thread, stack, free in zip(
            busiest, stacks, _shares_without_the_gil(busiest), strict=True
        ):
            row = self._rows[(_name(thread), *_place(stack))]
            row[0] += used_s[thread]
            row[1] += seconds * free
            self._seen[_name(thread)].add(at_work=not _is_waiting(stack), in_backward=in_backward)

    def _is_in_backward(self) -> bool:
        stack = self._names.of(locations.positions(self._training_ident))
        return any(f.path == _AUTOGRAD_FILE and f.name in _BACKWARD_CALLS for f in stack)

    def write(self) -> None:
        self._written_s = time.perf_counter()
        spans = [s.as_row() for s in self._spans if s.waited_s > _WAITING_SHARE * s.measured_s]
        rivals = [item for item in self._rows.items() if self._seen[item[0][0]].is_a_rival]
        rows = sorted(rivals, key=lambda item: -item[1][0])[:_MOST_THREAD_ROWS]
        if spans:
            threads = [(*key, round(cpu_s, 3), round(free_s, 3)) for key, (cpu_s, free_s) in rows]
            self._context.write(GilLine(kind="gil", spans=spans, threads=threads))
        self._rows.clear()
        self._spans = []
        if self._span:
            self._span = _Span(self._step, self._step, looks=self._span.looks)
            self._spans.append(self._span)

    def close(self) -> None:
        self.write()
        self._schedstat.close()


def _zeros() -> list[float]:
    return [0.0, 0.0]


def _name(thread: _Thread) -> str:
    """Without its number, so that a new thread for each task counts as one."""
    return re.sub(r"[-_]\d+", "", thread.name)


def _is_waiting(stack: tuple[Frame, ...]) -> bool:
    return not stack or stack[-1].callee.endswith(_WAITS) or stack[-1].name in _WAITS


def _place(stack: tuple[Frame, ...]) -> tuple[str | None, str | None]:
    """The user's innermost line, and the first public function of a library's under it.

    Neither is known of a thread that has done its work, and is now waiting for more.
    """
    if _is_waiting(stack):
        return None, None
    users = [depth for depth, frame in enumerate(stack) if frame.owner == locations.USER]
    under = stack[users[-1] + 1 :] if users else stack
    public = (f for f in under if not (f.is_decorator or f.name.startswith(("_", "<", "run"))))
    if called := next(public, None):
        line = stack[users[-1]] if users else called
        return line.where, f"{called.package}.{called.function}"
    return stack[users[-1] if users else -1].where, stack[-1].callee or None


def _shares_without_the_gil(threads: list[_Thread]) -> list[float]:
    """Nothing here lets go of the GIL."""

    def clocks_s() -> list[float]:
        return [thread_clocks.cpu_s(each.native_id) or 0.0 for each in threads]

    _spin(_SETTLE_S)
    start_s, before_s = time.perf_counter(), clocks_s()
    _spin(_HOLD_S)
    ran_s = map(sub, clocks_s(), before_s)
    held_s = time.perf_counter() - start_s
    shares = (min(max(each_s / held_s, 0), 1) for each_s in ran_s)
    return list(map(max, shares, map(_only_lacks_a_core, threads)))


def _only_lacks_a_core(thread: _Thread) -> float:
    """One that takes turns with the GIL sleeps at each, and one that needs none hardly ever."""
    sleeps = thread_clocks.sleeps_if_runnable(thread.native_id)
    cpu_s = thread_clocks.cpu_s(thread.native_id) or 0
    return float(sleeps is not None and sleeps < _FEW_SLEEPS_A_SECOND * cpu_s)


def _spin(seconds: float) -> None:
    end_s = time.perf_counter() + seconds
    while time.perf_counter() < end_s:
        pass
