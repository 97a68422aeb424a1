"""A worker's time in its batches: on the clock, on the CPU, and waiting for a core."""

from __future__ import annotations

import threading
import time
from collections import deque
from operator import add, sub

from perfkit.core.thread_clocks import Schedstat, children_cpu_s

# The CPU's clocks take 20 µs to read, so they are read around the gap between two batches only
# this often. They then give the totals, and those gaps say how much of that was in gaps.
_READ_EVERY_S = 0.05
# With this, a message always fits the socket.
_MOST_LENGTHS = 500

#: CPU seconds of the process with its children, and of the worker's thread; its wait for a core.
_Clocks = tuple[float, ...]


class Batch:
    #: None until it is done. The first has 0: it pays for whatever is set up lazily.
    length_s: float | None = None


class BatchClock:
    """Another thread may read `batch` and `sums`, and call `take_lengths_s`."""

    def __init__(self) -> None:
        self._schedstat = Schedstat(threading.get_native_id())
        self.batch: Batch | None = None
        #: The batches up to the last reading, their seconds, and the clocks in them.
        self.sums: tuple[int, float, float, float, float] = (0, 0.0, 0.0, 0.0, 0.0)
        self._lengths_s: deque[float] = deque(maxlen=_MOST_LENGTHS)
        self._batches = self._gaps_read = 0
        self._start_s = self._busy_s = self._due_s = 0.0
        self._first: _Clocks = ()
        self._gap_start: _Clocks = ()
        self._in_gaps: _Clocks = (0.0, 0.0, 0.0)

    def start_batch(self) -> None:
        if self._gap_start:
            gap = map(sub, self._read(), self._gap_start)
            self._in_gaps, self._gap_start = tuple(map(add, self._in_gaps, gap)), ()
            self._gaps_read += 1
        elif not self._first:
            self._first = self._read()
        self._start_s, self.batch = time.perf_counter(), Batch()

    def end_batch(self) -> None:
        if (batch := self.batch) is None:
            return
        now_s, self.batch = time.perf_counter(), None
        length_s = now_s - self._start_s
        batch.length_s = length_s if self._batches else 0.0
        self._lengths_s.append(batch.length_s)
        self._batches += 1
        self._busy_s += length_s
        if now_s >= self._due_s:
            self._due_s = now_s + _READ_EVERY_S
            self._add_up()

    def finish(self) -> None:
        if self._batches > self.sums[0]:
            self._add_up()

    def _add_up(self) -> None:
        self._gap_start = now = self._read()
        each_gap = (self._batches - 1) / max(self._gaps_read, 1)
        cpu_s, own_cpu_s, queued_s = (
            reading - first - each_gap * in_gaps
            for reading, first, in_gaps in zip(now, self._first, self._in_gaps, strict=True)
        )
        self.sums = self._batches, self._busy_s, cpu_s, own_cpu_s, queued_s

    def _read(self) -> _Clocks:
        turns = self._schedstat.read()
        cpu_s = time.process_time() + children_cpu_s()
        return cpu_s, time.thread_time(), turns.queued_s if turns else 0.0

    def take_lengths_s(self) -> list[float]:
        taken = (self._lengths_s.popleft() for _ in range(len(self._lengths_s)))
        return list(filter(None, taken))
