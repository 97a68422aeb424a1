"""The phase ledger: every moment of the training thread's time has exactly one label."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import Any

from perfkit.recording.tape import (
    DATA,
    FORWARD,
    IN_VALIDATION,
    OTHER,
    VALIDATION,
    Pause,
    Slots,
    Tape,
)

# Reached only when no tape is cut for hours, as in a long job that follows training.
_MOST_PAUSES = 100_000

#: A segment, as its tape and its index there.
Position = tuple[Tape, int]
# An open phase: its label, the label to go back to, and the open phase around it.
_Open = tuple[int, int, "_Open | None"]


class Ledger:
    """A stack of open phases that notes each change of the innermost one on a tape.

    It adds nothing up: a boundary costs two appends, and the sums are made in the background.
    Calls from any thread but the one that started it are ignored, except for `mark`.
    """

    def __init__(
        self,
        slots: Slots,
        fail: Callable[[Exception], None],
        clock_ns: Callable[[], int] = time.perf_counter_ns,
    ) -> None:
        self.slots = slots
        self._fail = fail
        self.clock_ns = clock_ns
        self.thread: int | None = None
        #: Records a device event at a boundary. Given an event, it records that one again.
        self.stamp: Callable[..., Any] | None = None
        self.phase_listeners: list[Callable[[str], None]] = []
        #: Appended to from any thread, and carved out of the segments later.
        self.pauses: deque[Pause] = deque(maxlen=_MOST_PAUSES)
        self.tape = Tape(0, OTHER, 0)
        #: The label of the segment under way.
        self.label = OTHER
        self._innermost: _Open | None = None
        self._mark: tuple[int, Any] | None = None

    def start(self, step: int) -> None:
        self.tape = Tape(step, OTHER, self.clock_ns())
        self.thread = get_ident()

    @property
    def position(self) -> Position:
        """The segment under way."""
        return self.tape, len(self.tape.labels) - 1

    def open(self, label: int) -> bool:
        """True on the training thread, outside validation."""
        if get_ident() != self.thread:
            return False
        outer = self.label
        self._innermost = (label, outer, self._innermost)
        if outer & IN_VALIDATION:
            if label > FORWARD and label | IN_VALIDATION != outer:
                self.cross(label | IN_VALIDATION)
            return False
        if label != outer:
            # `cross`, spelt out here and in `close`, since a step pays for a dozen of these.
            tape, clock_ns = self.tape, self.clock_ns
            tape.times_ns.append(clock_ns())
            tape.labels.append(label)
            self.label = label
            if self.stamp or self.phase_listeners:
                self._announce()
        return True

    def close(self, label: int) -> None:
        """End the innermost phase with this label, and any left open inside it."""
        if get_ident() != self.thread:
            return
        innermost: _Open | None = self._innermost
        while innermost:
            opened, outer, innermost = innermost
            if opened == label:
                break
        else:
            return
        self._innermost = innermost
        if outer != self.label:
            tape, clock_ns = self.tape, self.clock_ns
            tape.times_ns.append(clock_ns())
            tape.labels.append(outer)
            self.label = outer
            if self.stamp or self.phase_listeners:
                self._announce()

    def cross(self, label: int) -> None:
        """Begin a new segment. With the current label, what came before can be rebooked alone."""
        self.tape.times_ns.append(self.clock_ns())
        self.tape.labels.append(label)
        self.label = label
        self._announce()

    def _announce(self) -> None:
        """Tell the device and the listeners of the boundary that was just crossed."""
        try:
            if self.stamp:
                self.tape.events.append(self.stamp())
            if self.phase_listeners:
                phase = self.slots.phase(self.label)
                for listener in self.phase_listeners:
                    listener(phase)
        except Exception as error:  # noqa: BLE001
            self._fail(error)

    def mark(self) -> None:
        """From any thread: note this moment, in place of any earlier mark."""
        earlier_event = self._mark[1] if self._mark else None
        self._mark = (self.clock_ns(), self.stamp(earlier_event) if self.stamp else None)

    @property
    def is_marked(self) -> bool:
        return self._mark is not None

    def book_since_mark(self, label: int | None) -> None:
        """Just before a `close`: give `label` the time since the mark. None forgets the mark."""
        if get_ident() != self.thread:
            return
        mark, self._mark = self._mark, None
        tape = self.tape
        if mark and label is not None and mark[0] >= tape.times_ns[-1]:
            tape.times_ns.append(mark[0])
            tape.labels.append(label | self.label & IN_VALIDATION)
            if self.stamp:
                tape.events.append(mark[1])

    def book_as_validation(self, start: Position, end: Position) -> None:
        """Rebook the segments from `start` up to `end`, as far as they are still on this tape."""
        labels = self.tape.labels
        for index in range(*(at if tape is self.tape else 0 for tape, at in (start, end))):
            label = labels[index]
            absorbed = label <= FORWARD or label == OTHER
            labels[index] = VALIDATION if absorbed else label | IN_VALIDATION

    def book_other_since_fetch(self, label: int) -> None:
        """Rebook the `other` between the last `data` and the segment under way."""
        labels = self.tape.labels
        for index in reversed(range(len(labels) - 1)):
            if labels[index] == DATA:
                break
            if labels[index] == OTHER:
                labels[index] = label

    def cut(self, *, ends_step: bool) -> Tape:
        """Close the tape at this moment and go on with a new one."""
        tape = self.tape
        now_ns = self.clock_ns()
        tape.times_ns.append(now_ns)
        if self.stamp:
            tape.events.append(self.stamp())
        self.tape = Tape(tape.step + ends_step, self.label, now_ns)
        if not ends_step:
            for fact in Tape.FACTS:
                setattr(self.tape, fact, getattr(tape, fact))
        if self.pauses:
            self._take_pauses(tape)
        tape.ends_step, tape.closed = ends_step, True
        return tape

    def stop(self, *, ends_step: bool, at_last_boundary: bool) -> Tape:
        """Close the last tape, now or where the last phase ended."""
        self.thread = None
        tape = self.tape
        # A KeyboardInterrupt may have landed between the appends of one boundary.
        del tape.times_ns[len(tape.labels) :]
        if self.stamp:
            tape.events = [*tape.events, None][: len(tape.labels) - 1]
        if at_last_boundary and tape.labels[-1] == OTHER and len(tape.labels) > 1:
            del tape.labels[-1]
        else:
            idle = at_last_boundary and tape.labels[-1] == OTHER
            tape.times_ns.append(tape.times_ns[-1] if idle else self.clock_ns())
            if self.stamp:
                tape.events.append(None if idle else self.stamp())
        self._take_pauses(tape)
        tape.ends_step, tape.closed = ends_step, True
        return tape

    def _take_pauses(self, tape: Tape) -> None:
        taken: list[Pause] = []
        while self.pauses and self.pauses[0][0] < tape.times_ns[-1]:
            taken.append(self.pauses.popleft())
        tape.pauses = taken
