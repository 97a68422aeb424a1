"""All that the training thread does for a run. It only notes; sums and files are the scribe's."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from threading import get_ident
from typing import Any

from torch.compiler import is_dynamo_compiling

from perfkit.devices import Device
from perfkit.guard import Guard
from perfkit.recording import batches, dynamo
from perfkit.recording.device_clock import DeviceClock
from perfkit.recording.ledger import Ledger
from perfkit.recording.meter import Meter
from perfkit.recording.patches import Function
from perfkit.recording.spool import Spool
from perfkit.recording.step_calls import StepCalls
from perfkit.recording.tape import Slots, Tape
from perfkit.recording.watchdog import Progress

LEDGER = "the ledger"
DEVICE_CLOCK = "the device clock"
METER = "timers and counters"

# A step with more segments than this, such as one with a long validation, goes out in pieces.
_LONGEST_TAPE = 2_000
# Where reading events is dear, it waits for this many, or this long.
_BATCH_OF_EVENTS = 4_000
_BATCH_OF_EVENTS_NS = 4_000_000_000
_DEVICE_MEMORY_EVERY_NS = 1_000_000_000
_LAST_POLL_S = 2.0


class Recorder:
    """What adapters talk to. It is idle once the run has stopped.

    Callers of `next_batch` and `moved` must be under the `LEDGER` guard; the rest guards itself.
    """

    def __init__(
        self, device: Device, guard: Guard, clock_ns: Callable[[], int] = time.perf_counter_ns
    ) -> None:
        self.slots = Slots()
        self.ledger = Ledger(self.slots, partial(guard.fail, LEDGER), clock_ns)
        self.meter = Meter(device, clock_ns)
        self.progress = Progress()
        self.timer_listeners: list[Callable[[str], AbstractContextManager[Any]]] = []
        self.step_calls = StepCalls(guard)
        self._device = device
        self._guard = guard
        self.on_accelerator = device.kind != "cpu"
        self._profiling = self.slots.label("profiling")
        self._device_clock: DeviceClock | None = None
        self._read_ns = self._memory_ns = 0
        #: Set by the adapter once the step's update is done; the next batch then ends the step.
        self.step_is_done = False

        self.saw_batch = guard.wrap("batch sizes", self._saw_batch)
        self.count = guard.wrap(METER, self._count)
        self.begin_timer = guard.wrap(METER, self._begin_timer)
        self._end_timer = guard.wrap(METER, self._end_timer_now)
        self._read_meter = guard.wrap(METER, self.meter.read)
        dynamo.never_compile(self.count, Ledger.open, Ledger.close, nor_callees=True)

    def start(self, step: int, spools: dict[str, Spool], sample_memory: Callable[[], Any]) -> None:
        """Start wall time. There is a spool for each clock."""
        self._spool = spools["host"]
        self._sample_memory = sample_memory
        if self._device.has_streams:
            self._guard.run(DEVICE_CLOCK, self._start_device_clock, spools["device"])
        self.ledger.start(step)
        self._read_ns = self.progress.step_ended_ns = self.ledger.tape.times_ns[0]

    def _start_device_clock(self, spool: Spool) -> None:
        clock = DeviceClock(self._device, spool.add)
        clock.start()
        self._device_clock = clock
        self.ledger.stamp = self._guard.wrap(DEVICE_CLOCK, clock.stamp)

    @property
    def has_device_clock(self) -> bool:
        return self._device_clock is not None and DEVICE_CLOCK not in self._guard.off

    @property
    def on_training_thread(self) -> bool:
        return get_ident() == self.ledger.thread

    def open(self, label: int) -> None:
        if not is_dynamo_compiling():
            self.ledger.open(label)

    def close(self, label: int) -> None:
        if not is_dynamo_compiling():
            self.ledger.close(label)

    def booking(self, slot: str) -> Callable[[Function], Function]:
        """For `Patches.wrap`: books each call of the wrapped function to `slot`."""
        label, open_, close = self.slots.label(slot), self.ledger.open, self.ledger.close

        def make_wrapper(function: Function) -> Function:
            def booked(*args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling():
                    return function(*args, **kwargs)
                open_(label)
                try:
                    return function(*args, **kwargs)
                finally:
                    close(label)

            dynamo.never_compile(booked, nor_callees=False)
            return booked

        return make_wrapper

    def begin_phase(self, slot: str) -> Callable[[], None]:
        label = self.slots.label(slot)
        self.open(label)
        return partial(self.close, label)

    def _saw_batch(self, batch: Any) -> None:
        tape = self.ledger.tape
        tape.batches += 1
        tape.samples += batches.count_samples(batch)
        if self.on_accelerator:
            tape.batch_bytes += batches.count_bytes(batch)

    def next_batch(self) -> None:
        """A batch is about to be fetched, which ends the step if its update is done."""
        ledger = self.ledger
        if get_ident() != ledger.thread:
            return
        if self.step_is_done:
            self.step_is_done = False
            tape = ledger.cut(ends_step=True)
            self.progress.step_ended_ns = tape.times_ns[-1]
            window_ended = self._spool.add(tape)
            if self.on_accelerator:
                self._tend_device(tape, window_ended)
            if tape.step + 1 >= self.step_calls.due_step:
                self.step_calls.call(tape.step + 1)
        else:
            self.moved()

    def moved(self) -> None:
        """A batch has gone by, perhaps with no boundary crossed: that is not a hang."""
        self.progress.moved_ns = self.ledger.clock_ns()
        if len(self.ledger.tape.labels) > _LONGEST_TAPE or self.meter.unread > _LONGEST_TAPE:
            tape = self.ledger.cut(ends_step=False)
            self._spool.add(tape)
            if self.on_accelerator:
                self._tend_device(tape, window_ended=False)

    def _tend_device(self, tape: Tape, window_ended: bool) -> None:
        if self._device_clock:
            self._guard.run(DEVICE_CLOCK, self._device_clock.add, tape)
        if self._device.is_capturing():
            return
        now_ns = tape.times_ns[-1]
        if window_ended or now_ns > self._memory_ns + _DEVICE_MEMORY_EVERY_NS:
            self._memory_ns = now_ns
            self._sample_memory()
        if not self._device.reading_is_dear:
            self._read_events()
        elif now_ns > self._read_ns + _BATCH_OF_EVENTS_NS or self._unread() > _BATCH_OF_EVENTS:
            self._read_ns = now_ns
            self.ledger.open(self._profiling)
            self._read_events()
            self.ledger.close(self._profiling)

    def _unread(self) -> int:
        in_ledger = self._device_clock.unread_events if self._device_clock else 0
        return self.meter.unread + in_ledger * self.has_device_clock

    def _read_events(self) -> bool:
        """True if none is left. Counts come first, so that none trails its step."""
        done = [self._read_meter()]
        if self._device_clock:
            done.append(self._guard.run(DEVICE_CLOCK, self._device_clock.read))
        return False not in done

    def stop(self, *, at_last_boundary: bool) -> bool:
        """End wall time. False if some of the device's events did not complete in time."""
        self.ledger.thread = None
        stop = partial(
            self.ledger.stop, ends_step=self.step_is_done, at_last_boundary=at_last_boundary
        )
        if tape := self._guard.run(LEDGER, stop):
            self._spool.add(tape)
            if self._device_clock:
                self._guard.run(DEVICE_CLOCK, self._device_clock.add, tape)
        self._sample_memory()
        deadline_s = time.monotonic() + _LAST_POLL_S
        while not self._read_events():
            if time.monotonic() > deadline_s:
                return False
            time.sleep(0.002)
        return True

    def _count(self, name: str, value: Any) -> None:
        self.meter.count(name, value, self.ledger.position)

    def _begin_timer(self, name: str, stream: Any) -> Callable[[], Any]:
        ranges = None
        if self.timer_listeners:
            ranges = ExitStack()
            for listener in self.timer_listeners:
                if (context := listener(name)) is not None:
                    ranges.enter_context(context)
        return partial(self._end_timer, name, stream, self.meter.mark(stream), ranges)

    def _end_timer_now(self, name: str, stream: Any, start: Any, ranges: ExitStack | None) -> None:
        self.meter.add_interval(name, start, self.meter.mark(stream))
        if ranges:
            ranges.close()
