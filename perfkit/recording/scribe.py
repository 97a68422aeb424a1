"""The background half of recording: it adds tapes up and turns everything into lines."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Protocol

from perfkit.guard import Guard
from perfkit.recording.fold import Fold
from perfkit.recording.journal import Journal
from perfkit.recording.meter import Meter
from perfkit.recording.part import Part
from perfkit.recording.recent import RecentSteps
from perfkit.recording.resources import Resources
from perfkit.recording.spool import Spool
from perfkit.recording.tape import IN_VALIDATION, Slots
from perfkit.runs.block import Block
from perfkit.runs.durations import Durations

# Under 5 s, so that with a tick's delay nothing waits longer than that to be written.
_FLUSH_EVERY_S = 4.0
# With long steps, a line of memory samples in every flush would be a third of the record.
_MEMORY_EVERY_S = 30.0
# Very short windows are published a few together, which costs less than one by one. Only a few,
# since the loggers take one a step.
_SEND_EVERY_S = 0.2
_MOST_UNSENT_BLOCKS = 4

_READINGS = "writing timers and counters"
_RESOURCES = "memory and load"


class WindowSink(Protocol):
    def add_block(self, block: Block) -> None: ...
    def add_count(self, name: str, step: int, value: float) -> None: ...
    def send_complete(self, memory_bytes: dict[str, int], last: bool) -> None: ...


class Scribe(Part):
    name = "the record"
    close_within_s = 3.0

    def __init__(
        self,
        *,
        slots: Slots,
        meter: Meter,
        resources: Resources,
        journal: Journal,
        windows: WindowSink,
        guard: Guard,
        every_n: int,
    ) -> None:
        self._meter = meter
        self._resources = resources
        self._journal = journal
        self._guard = guard
        self._add_block = guard.wrap("live windows", windows.add_block)
        self._add_count = guard.wrap("live windows", windows.add_count)
        self._send_windows = guard.wrap("live windows", windows.send_complete)
        self._folds = {clock: Fold(slots, clock) for clock in ("host", "device")}
        self.spools = {
            clock: Spool(
                every_n,
                packs=clock == "host",
                on_window=self._on_window,
                on_drop=partial(self._on_drop, clock),
            )
            for clock in self._folds
        }
        self._blocks_are_due = False
        self._timers: dict[str, dict[str, Durations]] = {}
        self._flushed_s = time.monotonic()
        self._sent_s = self._memory_due_s = 0.0
        self._unsent_blocks = 0
        self._has_steps = False
        #: After the last one written. It lets a reader tell that lines before `end` are missing.
        self._next_step = 0
        self.left_out: set[int] = set()
        self.recent = RecentSteps()
        #: Has the scribe's thread tick now.
        self.wake: Callable[[], None] = lambda: None
        #: Set before `close`: the fields of the last line.
        self.ending: dict[str, str | None] = {}

    def _on_window(self) -> None:
        """On the training thread. A window is written at once."""
        self._blocks_are_due = True
        self.wake()

    def _on_drop(self, clock: str) -> None:
        self._journal.dropped[f"steps on the {clock} clock"] += 1

    def tick(self) -> None:
        self._guard.run(_READINGS, self._meter.move_readings_to, self._timers)
        self._guard.run(_RESOURCES, self._resources.sample)
        now_s = time.monotonic()
        if self._blocks_are_due or now_s > self._flushed_s + _FLUSH_EVERY_S:
            window_ended, self._blocks_are_due = self._blocks_are_due, False
            self._flushed_s = now_s
            self._write_all()
            if window_ended or now_s > self._memory_due_s:
                self._memory_due_s = now_s + _MEMORY_EVERY_S
                self._guard.run(_RESOURCES, self._write_memory)
        if now_s > self._sent_s + _SEND_EVERY_S or self._unsent_blocks >= _MOST_UNSENT_BLOCKS:
            self._sent_s, self._unsent_blocks = now_s, 0
            self._send_windows(self._resources.latest_bytes, False)
        # Last, since the training thread takes the GIL here, and is held up to give it back.
        self._journal.flush(urgent=self._has_steps)

    def close(self) -> None:
        self._guard.run(_READINGS, self._meter.move_readings_to, self._timers)
        self._guard.run(_RESOURCES, self._resources.sample, True)
        self._write_all()
        self._guard.run(_RESOURCES, self._write_memory)
        for clock, fold in self._folds.items():
            if unfinished_us := fold.unfinished_us():
                self._journal.write("tail", clock=clock, us=unfinished_us)
        self._send_windows(self._resources.latest_bytes, True)
        self._journal.write("end", **self.ending, next_step=self._next_step)
        self._journal.flush(last=True)

    def _write_all(self) -> None:
        """Each under a guard of its own, so that the record lives to say what failed."""
        for clock, spool in self.spools.items():
            if spool:
                self._guard.run(f"adding up the {clock} clock", self._write_steps, clock)
        self._guard.run(_READINGS, self._write_readings)

    def _write_steps(self, clock: str) -> None:
        for tapes in self.spools[clock].take():
            if block := self._folds[clock](tapes):
                self._write_block(block)

    def _write_memory(self) -> None:
        if memory := self._resources.take_memory():
            self._journal.write("memory", **memory)

    def _write_readings(self) -> None:
        self._write_counts()
        if self._timers:
            timers, self._timers = self._timers, {}
            records = {
                name: {clock: durations.as_record() for clock, durations in clocks.items()}
                for name, clocks in timers.items()
            }
            self._journal.write("timers", timers=records)
        if dropped := self._meter.dropped:
            self._meter.dropped -= dropped
            self._journal.dropped["timer and counter readings"] += dropped

    def _write_block(self, block: Block) -> None:
        self._has_steps = True
        if self.left_out:
            steps = range(block.first_step, block.first_step + block.n)
            block.facts["left_out"] = [int(step in self.left_out) for step in steps]
        self._journal.write("steps", **block.as_record())
        self._add_block(block)
        self._unsent_blocks += 1
        if block.clock == "host":
            self.recent.add(block)
            self._next_step = block.first_step + block.n

    def _write_counts(self) -> None:
        counts = self._meter.counts
        if not counts:
            return
        by_step: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(int))
        in_validation: dict[str, float] = defaultdict(int)
        for _ in range(len(counts)):
            name, value, (tape, index) = entry = counts.popleft()
            if not tape.closed:  # The batch may yet turn out to be validation.
                counts.append(entry)
            elif not math.isfinite(value):
                self._journal.dropped["counts that were not finite"] += 1
            elif tape.labels[min(index, len(tape.labels) - 1)] & IN_VALIDATION:
                in_validation[name] += value
            else:
                by_step[name][tape.step] += value
        for name in {*by_step, *in_validation}:
            values = by_step[name]
            self._journal.write(
                "counts",
                name=name,
                steps=list(values),
                values=list(values.values()),
                in_validation=in_validation[name],
            )
            for step, value in values.items():
                self._add_count(name, step, value)
