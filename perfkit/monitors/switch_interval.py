"""Waking the sampler on time, whatever the training thread is doing.

A thread that wakes gets the GIL only when its holder lets go, or after Python's switch interval of
5 ms. Samples would then land on calls that release the GIL, and never on the Python before them.
So for the last few milliseconds of the sampler's sleep the interval is very short. That costs
nothing while no thread asks for the GIL. Linux lets a timed wait run 50 µs over, which is longer
than most bursts of Python, so the sampler's own thread asks for exact timers too.
"""

from __future__ import annotations

import ctypes
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from sys import getswitchinterval, setswitchinterval
from typing import TypeVar

from perfkit.core import locations
from perfkit.core.locations import Position
from perfkit.core.patches import Function, Patches

T = TypeVar("T")

#: Waking this early leaves time for the usual switch interval to pass.
LEAD_S = 0.006

_LEAST_SLEEP_S, _MOST_LATE_S, _LONGEST_SLEEP_S = 0.002, 0.015, 0.02
_TIMEOUTS_SLACK, _OTHER_WAKES = 1.15, 2
# Under 10 µs a wait for the GIL is over before the thread has left its core. It then spins, and
# where training needs that core, a sample takes 4 ms from it. An odd value is told from the job's.
_SHORT_US = 13
_SHORT_S = _SHORT_US * 1e-6
# Python rounds an interval down to whole microseconds.
_ROUNDING_S = 0.5e-6
_PR_SET_TIMERSLACK = 29

#: The job's own, as it was when ours last took its place.
_jobs_interval_s = 0.0


def hide_from_the_job(patches: Patches) -> None:
    """Code that saves the interval, to put it back later, must never get ours."""
    patches.wrap(sys, "getswitchinterval", _jobs_interval)


def _jobs_interval(get: Function) -> float:
    interval_s: float = get()
    return _jobs_interval_s or interval_s if _is_ours(interval_s) else interval_s


def _is_ours(interval_s: float) -> bool:
    return round(interval_s * 1e6) == _SHORT_US


def put_back() -> None:
    """Unless the job has set another since."""
    if _jobs_interval_s and _is_ours(getswitchinterval()):
        setswitchinterval(_jobs_interval_s + _ROUNDING_S)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=put_back)


def _own_switches() -> int:
    """How often this thread has gone to sleep. Only Linux tells."""
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


class PunctualSleep:
    """For one thread of ours."""

    def __init__(self, is_ignored: Callable[[threading.Thread], bool] = lambda _: False) -> None:
        self._is_ignored = is_ignored
        self._has_exact_timers = False
        self._random = random.Random()  # The global generator belongs to the user.
        self._switches = 0
        self._places: dict[int | None, list[Position]] = {}

    def rest(self) -> None:
        """Call it before the long wait that ends `LEAD_S` before a sample."""
        self._switches = _own_switches()

    def seconds_for(self, due_in_s: float) -> float | None:
        """How long to sleep before a sample, now that the long wait is over. None says not at all.

        A wake comes when the GIL is let go, so a late one needs a random distance from that moment.
        But one that waited for native code finds the line that called it only at once. Such a wait
        wakes once in each switch interval. One that brief releases restart wakes more often.
        """
        if due_in_s >= _LEAST_SLEEP_S:
            return due_in_s
        late_s = LEAD_S - due_in_s
        timeouts = _TIMEOUTS_SLACK * late_s / sys.getswitchinterval() + _OTHER_WAKES
        if due_in_s < -_MOST_LATE_S and _own_switches() - self._switches <= timeouts:
            return None
        return _LEAST_SLEEP_S + self._random.uniform(0, min(late_s, _LONGEST_SLEEP_S))

    def __call__(self, seconds: float, training_thread: int | None, then: Iterable[T]) -> list[T]:
        """`then` is read on waking, with no Python between, where the GIL could be lost again."""
        global _jobs_interval_s
        asleep: Iterator[T] = filter(None, map(time.sleep, [seconds]))
        if not self._has_exact_timers and sys.platform == "linux":
            self._has_exact_timers = True
            ctypes.PyDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1))
        if self._another_thread_is_busy(training_thread) or getswitchinterval() < _SHORT_S:
            return list(chain(asleep, then))
        _jobs_interval_s = getswitchinterval()
        try:
            setswitchinterval(_SHORT_S + _ROUNDING_S)
            return list(chain(asleep, then))
        finally:
            put_back()

    def _another_thread_is_busy(self, training_thread: int | None) -> bool:
        """Two threads of the job's must take turns as they would without us."""
        jobs = (each for each in threading.enumerate() if not each.name.startswith("perfkit"))
        others = {each.ident for each in jobs if not self._is_ignored(each)}
        # One that waits stays where it is.
        places = {thread: locations.positions(thread)[:1] for thread in others - {training_thread}}
        before, self._places = self._places, places
        return places != before
