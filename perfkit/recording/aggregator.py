"""The background half of recording: it adds timelines up and turns everything into lines."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from functools import partial
from typing import Protocol

from perfkit.core.guard import Guard
from perfkit.core.worker import BackgroundTask, Worker
from perfkit.recording import between_cells
from perfkit.recording.gauge_sampler import GaugeSampler
from perfkit.recording.meter import Meter
from perfkit.recording.recent import RecentSteps
from perfkit.recording.record_writer import RecordWriter
from perfkit.recording.recorder import WORKLOAD
from perfkit.recording.step_totals import StepTotals
from perfkit.recording.timeline import IN_VALIDATION, Slots, Timeline
from perfkit.recording.timeline_queue import Entry, TimelineQueue
from perfkit.recording.untimed_steps import UntimedSteps
from perfkit.recording.workload_totals import WorkloadTotals
from perfkit.runs.block import Block
from perfkit.runs.durations import Durations
from perfkit.runs.fields import Clock
from perfkit.runs.gauges import as_lines
from perfkit.runs.lines import BetweenCellsLine, CountsLine, EndLine, TailLine, TimersLine
from perfkit.runs.workload_line import WorkloadLine

# Under 5 s, so that with a tick's delay nothing waits longer than that to be written.
_FLUSH_EVERY_S = 4.0
# With long steps, a line of gauges in every flush would be a third of the record.
_GAUGES_EVERY_S = 30.0

_READINGS = "writing timers and counters"
_GAUGES = "gauges"
_CLOCKS: tuple[Clock, ...] = ("host", "device")


class WindowSink(Protocol):
    def add_block(self, block: Block) -> None: ...
    def add_count(self, name: str, step: int, value: float) -> None: ...
    def add_workload(self, line: WorkloadLine) -> None: ...
    def send_complete(self, gauges: dict[str, float], last: bool) -> None: ...


class Aggregator(BackgroundTask):
    name = "the record"
    close_within_s = 3.0

    def __init__(
        self,
        *,
        slots: Slots,
        meter: Meter,
        workload: WorkloadTotals,
        untimed_steps: UntimedSteps,
        gauges: GaugeSampler,
        record_writer: RecordWriter,
        windows: WindowSink,
        guard: Guard,
        every_n: int,
    ) -> None:
        self._meter = meter
        self._workload = workload
        self._untimed_steps = untimed_steps
        self._gauges = gauges
        self._record_writer = record_writer
        self._guard = guard
        self._add_block = guard.wrap("logging windows", windows.add_block)
        self._add_count = guard.wrap("logging windows", windows.add_count)
        self._add_workload = guard.wrap("logging windows", windows.add_workload)
        self._send_windows = guard.wrap("logging windows", windows.send_complete)
        self._between_cells = slots.label(between_cells.SLOT)
        self._totals = {clock: StepTotals(slots, clock) for clock in _CLOCKS}
        self.queues = {
            clock: TimelineQueue(
                every_n,
                packs=clock == "host",
                on_window=self._on_window,
                on_drop=partial(self._on_drop, clock),
            )
            for clock in self._totals
        }
        self._blocks_are_due = False
        self._timers: dict[str, dict[str, Durations]] = {}
        self._flushed_s = time.monotonic()
        self._gauges_due_s = 0.0
        self._has_steps = False
        #: After the last one written. It lets a reader tell that lines before `end` are missing.
        self._next_step = 0
        self.left_out: set[int] = set()
        self.recent = RecentSteps()
        self._error_name: str | None = None
        self._worker = Worker(self, guard)

    def start(self) -> None:
        self._worker.start()

    def finish(self, error_name: str | None) -> None:
        """Have the last lines written. `error_name` is the class of what ended the run."""
        self._error_name = error_name
        self._worker.stop()

    def _on_window(self) -> None:
        """On the training thread. The window waits for the next tick.

        A wake would cost training more than the sums do.
        """
        self._blocks_are_due = True

    def _on_drop(self, clock: Clock) -> None:
        self._record_writer.dropped[f"steps on the {clock} clock"] += 1

    def tick(self) -> None:
        self._guard.run(_READINGS, self._meter.move_readings_to, self._timers)
        self._guard.run(_GAUGES, self._gauges.sample)
        now_s = time.monotonic()
        if self._blocks_are_due or now_s > self._flushed_s + _FLUSH_EVERY_S:
            window_ended, self._blocks_are_due = self._blocks_are_due, False
            self._flushed_s = now_s
            self._write_all()
            if window_ended or now_s > self._gauges_due_s:
                self._gauges_due_s = now_s + _GAUGES_EVERY_S
                self._guard.run(_GAUGES, self._write_gauges)
        self._send_windows(self._gauges.latest, False)
        # Last, since the training thread takes the GIL here, and is held up to give it back.
        self._record_writer.flush(urgent=self._has_steps)

    def close(self) -> None:
        self._guard.run(_READINGS, self._meter.move_readings_to, self._timers)
        self._guard.run(_GAUGES, self._gauges.sample, True)
        self._write_all()
        self._guard.run(_GAUGES, self._write_gauges)
        for clock, totals in self._totals.items():
            unfinished_us = totals.unfinished_us()
            unfinished_us.pop(between_cells.SLOT, None)
            if unfinished_us:
                self._record_writer.write(TailLine(kind="tail", clock=clock, us=unfinished_us))
        self._send_windows(self._gauges.latest, True)
        self._record_writer.write(
            EndLine(
                kind="end",
                status="failed" if self._error_name else "finished",
                error=self._error_name,
                next_step=self._next_step,
            )
        )
        self._record_writer.flush(last=True)

    def _write_all(self) -> None:
        """Each under a guard of its own, so that the record lives to say what failed."""
        for clock, queue in self.queues.items():
            if queue:
                self._guard.run(f"adding up the {clock} clock", self._write_steps, clock)
        self._guard.run(_READINGS, self._write_readings)
        if line := self._guard.run(WORKLOAD, self._workload.take):
            self._record_writer.write(line)
            self._add_workload(line)

    def _write_steps(self, clock: Clock) -> None:
        for timelines in self.queues[clock].take():
            self._write_time_between_cells(timelines)
            if block := self._totals[clock](timelines):
                block.us.pop(between_cells.SLOT, None)
                self._untimed_steps.split(block)
                self._write_block(block)

    def _write_time_between_cells(self, entries: list[Entry]) -> None:
        """Both clocks have the same timelines, and the first to come finds the pauses."""
        for timeline in entries:
            if type(timeline) is Timeline and (
                ns := between_cells.book_pauses(timeline, self._between_cells)
            ):
                self._record_writer.write(
                    BetweenCellsLine(
                        kind="between_cells", step=timeline.step, seconds=round(ns / 1e9, 6)
                    )
                )

    def _write_gauges(self) -> None:
        for line in as_lines(self._gauges.take()):
            self._record_writer.write(line)

    def _write_readings(self) -> None:
        self._write_counts()
        if self._timers:
            timers, self._timers = self._timers, {}
            records = {
                name: {clock: durations.as_record() for clock, durations in clocks.items()}
                for name, clocks in timers.items()
            }
            self._record_writer.write(TimersLine(kind="timers", timers=records))
        if dropped := self._meter.dropped:
            self._meter.dropped -= dropped
            self._record_writer.dropped["timer and counter readings"] += dropped

    def _write_block(self, block: Block) -> None:
        self._has_steps = True
        if self.left_out:
            steps = range(block.first_step, block.first_step + block.n)
            block.facts["left_out"] = [int(step in self.left_out) for step in steps]
        self._record_writer.write(block.as_line())
        self._add_block(block)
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
            name, value, (timeline, index) = entry = counts.popleft()
            if not timeline.closed:  # The batch may yet turn out to be validation.
                counts.append(entry)
            elif not math.isfinite(value):
                self._record_writer.dropped["counts that were not finite"] += 1
            elif timeline.labels[min(index, len(timeline.labels) - 1)] & IN_VALIDATION:
                in_validation[name] += value
            else:
                by_step[name][timeline.step] += value
        for name in {*by_step, *in_validation}:
            values = by_step[name]
            self._record_writer.write(
                CountsLine(
                    kind="counts",
                    name=name,
                    steps=list(values),
                    values=list(values.values()),
                    in_validation=in_validation[name],
                )
            )
            for step, value in values.items():
                self._add_count(name, step, value)
