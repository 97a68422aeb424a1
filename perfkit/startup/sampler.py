"""Samples one thread's stack until training starts, and says so if it stays in one place."""

from __future__ import annotations

import _thread
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

from perfkit.core import locations, stages
from perfkit.core.guard import Guard
from perfkit.core.streams import print_or_drop
from perfkit.core.text import printable
from perfkit.startup.places import Place, never_trains, place_of

# A sample costs about 0.2 ms. They thin out after a minute, for a process that never trains.
_SHORTEST_PERIOD_S, _SHARE_OF_AGE, _LONGEST_PERIOD_S = 0.02, 1 / 3_000, 1.0
_MOST_PLACES = 2_000
_MOST_COMPLAINTS = 3
_STOP_WITHIN_S = 1.0


class StartupSampler:
    """Each sample stands for the time since the last, so a call that holds the GIL counts whole.

    Its thread is not one of `threading`'s, since a script may join all of those.
    """

    def __init__(
        self,
        is_wanted: Callable[[], bool],
        hang_after_s: float,
        earlier_s: Mapping[Place, float],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.hang_after_s = hang_after_s
        self.seconds: dict[Place, float] = defaultdict(float, earlier_s)
        self.thread = _thread.get_ident()
        self.is_running = False
        self._is_wanted, self._clock = is_wanted, clock
        self._began_s = self._sampled_s = self._arrived_s = clock()
        self._place: Place | None = None
        self._complaints: set[str] = set()
        self._asleep, self._busy = _thread.allocate_lock(), _thread.allocate_lock()

    def start(self) -> None:
        self._asleep.acquire()
        self._busy.acquire()
        _thread.start_new_thread(Guard().run, ("watching start-up", self._run))
        self.is_running = True

    def stop(self) -> None:
        if self._asleep.locked():
            self._asleep.release()
            self._busy.acquire(True, _STOP_WITHIN_S)

    def _run(self) -> None:
        try:
            while not self._asleep.acquire(True, self._period_s()) and self._is_wanted():
                stack = locations.positions(self.thread)
                if not stack or never_trains(stack):
                    break
                self.add(place_of(stack))
        finally:
            self.is_running = False
            self._busy.release()

    def _period_s(self) -> float:
        age_s = self._sampled_s - self._began_s
        return min(max(age_s * _SHARE_OF_AGE, _SHORTEST_PERIOD_S), _LONGEST_PERIOD_S)

    def add(self, place: Place) -> None:
        now_s = self._clock()
        if place in self.seconds or len(self.seconds) < _MOST_PLACES:
            self.seconds[place] += now_s - self._sampled_s
        if self._place is None or place.where != self._place.where:
            self._arrived_s = self._sampled_s
        self._place, self._sampled_s = place, now_s
        if now_s - self._arrived_s >= self.hang_after_s and place.stage != stages.UNSEEN:
            self._complain(place, now_s - self._arrived_s)

    def _complain(self, place: Place, seconds: float) -> None:
        if place.where in self._complaints or len(self._complaints) >= _MOST_COMPLAINTS:
            return
        self._complaints.add(place.where)
        rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK")
        doing = f"importing {place.where}" if place.kind == "imports" else f"at {place.where}"
        detail = place.stage or place.function
        line = (
            f"perfkit: {f'rank {rank}' if rank else 'the job'} has not reached its first step, and "
            f"has been {doing}{f' ({detail})' if detail else ''} for {seconds:.0f} s."
        )
        print_or_drop(sys.stderr, lambda: sys.stderr.write(printable(line) + "\n"))
