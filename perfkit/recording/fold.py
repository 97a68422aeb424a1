"""Adding tapes up into per-step columns. Runs in the background.

This is plain Python on purpose. NumPy lets go of the GIL in almost every call, and each time it
changes hands costs the training thread more than these sums do.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import add, sub
from typing import cast

from perfkit.phases import DISPATCH
from perfkit.recording.spool import Repeat, unpack_repeats
from perfkit.recording.tape import COMPILE, DATA, H2D, IN_VALIDATION, Pause, Slots, Tape
from perfkit.runs.block import Block

# The two clocks drift apart by some tens of parts in a million. Draining the estimated queue
# slightly faster than that keeps the drift from building up as a backlog that is not there.
_DRIFT = 1e-4

_LONGEST = "longest_fetch_us"
# The longest fetch of a step with one batch is all of its `data`, to which this is cut down.
_WHOLE = 1 << 60

# By label, the nanoseconds of each step, and last of the one that has not ended.
_Columns = dict[int, list[int]]


class Fold:
    """Folds one clock's tapes, in order. It carries an unfinished step over to the next call."""

    def __init__(self, slots: Slots, clock: str) -> None:
        self._slots = slots
        self._clock = clock
        self._in_a_fetch = (DATA, H2D, slots.label(DISPATCH))
        #: Nanoseconds by label, of the step that has not ended yet.
        self._unfinished: dict[int, int] = {}
        self._backlog_ns = 0
        #: The step that has not ended yet, and the labels of the last tape.
        self._step = 0
        self._labels: list[int] = []

    def __call__(self, tapes: Sequence[Tape | Repeat]) -> Block | None:
        """The steps that end in `tapes`, which must follow one another without a gap."""
        columns: _Columns = defaultdict(([0] * (len(tapes) + 1)).copy)
        for label, ns in self._unfinished.items():
            columns[label][0] = ns
        facts: dict[str, list[int]] = defaultdict(list)
        n = 0
        for kind, group in groupby(tapes, type):
            if kind is Tape:
                for tape in cast(Iterator[Tape], group):
                    n += self._add_tape(tape, columns, n, facts)
            else:
                n += self._add_repeats(cast(Iterator[Repeat], group), columns, n, facts)
        self._unfinished = {label: column[n] for label, column in columns.items() if column[n]}
        return self._block(columns, n, facts) if n else None

    def _add_tape(
        self, tape: Tape, columns: _Columns, row: int, facts: dict[str, list[int]]
    ) -> bool:
        """True if it ends a step."""
        spent_ns = list(map(sub, tape.times_ns[1:], tape.times_ns))
        backlog_ns = None
        if self._clock == "device":
            host_ns, spent_ns = spent_ns, [round(ms * 1e6) for ms in tape.device_ms]
            backlog_ns = self._backlog(spent_ns, host_ns)
        for label, ns in zip(tape.labels, spent_ns, strict=True):
            columns[label][row] += ns
        if tape.pauses:
            _carve(columns, row, tape, spent_ns, backlog_ns)
        if tape.ends_step and self._clock == "host":
            for name in Tape.FACTS:
                facts[name].append(int(getattr(tape, name)))
            facts[_LONGEST].append(self._longest_fetch_us(tape) if tape.batches > 1 else _WHOLE)
        self._step, self._labels = tape.step + tape.ends_step, tape.labels
        return tape.ends_step

    def _add_repeats(
        self, repeats: Iterable[Repeat], columns: _Columns, row: int, facts: dict[str, list[int]]
    ) -> int:
        """A column at a time, since they all cross the same boundaries. Gives their number."""
        samples, batch_bytes, *edges_ns = unpack_repeats(repeats, len(self._labels))
        n = len(samples)
        rows = slice(row, row + n)
        for label, starts_ns, ends_ns in zip(self._labels, edges_ns, edges_ns[1:], strict=False):
            column = columns[label]
            column[rows] = map(add, column[rows], map(sub, ends_ns, starts_ns))
        facts["batches"] += [1] * n
        facts["samples"] += samples
        facts["batch_bytes"] += batch_bytes
        facts["starts_epoch"] += [0] * n
        facts[_LONGEST] += [_WHOLE] * n
        self._step += n
        return n

    def _block(self, columns: _Columns, n: int, facts: dict[str, list[int]]) -> Block:
        us: dict[str, list[int]] = {}
        validating_us = [0] * n
        for label, column_ns in sorted(columns.items()):
            del column_ns[n:]
            if any(column_ns):
                column, slot = [(ns + 500) // 1000 for ns in column_ns], self._slots.name(label)
                us[slot] = list(map(add, us[slot], column)) if slot in us else column
                if label & IN_VALIDATION:
                    validating_us = list(map(add, validating_us, column))
        longest_us = facts.pop(_LONGEST, None)
        if longest_us and "data" in us and max(facts["batches"]) > 1:
            facts[_LONGEST] = list(map(min, longest_us, us["data"]))
        return Block(self._clock, self._step - n, n, us, {"validating_us": validating_us, **facts})

    def unfinished_us(self) -> dict[str, int]:
        """The time since the last step that ended, by slot."""
        by_slot: dict[str, int] = defaultdict(int)
        for label, ns in sorted(self._unfinished.items()):
            by_slot[self._slots.name(label)] += ns
        return {slot: (ns + 500) // 1000 for slot, ns in by_slot.items() if ns >= 500}

    def _backlog(self, device_ns: list[int], host_ns: list[int]) -> list[int]:
        """How far the device is behind the host as each segment starts."""
        backlog_ns = []
        for on_device, on_host in zip(device_ns, host_ns, strict=True):
            backlog_ns.append(self._backlog_ns)
            self._backlog_ns = max(self._backlog_ns + on_device - int(on_host * (1 + _DRIFT)), 0)
        return backlog_ns

    def _longest_fetch_us(self, tape: Tape) -> int:
        """A fetch is the `data` in one unbroken run of fetching, copying and dispatching."""
        longest_ns = fetch_ns = 0
        for label, start_ns, end_ns in zip(
            tape.labels, tape.times_ns, tape.times_ns[1:], strict=False
        ):
            if label == DATA:
                fetch_ns += end_ns - start_ns
                longest_ns = max(longest_ns, fetch_ns)
            elif label not in self._in_a_fetch:
                fetch_ns = 0
        return (longest_ns + 500) // 1000


def _carve(
    columns: _Columns, row: int, tape: Tape, spent_ns: list[int], backlog_ns: list[int] | None
) -> None:
    """Move each pause's time from the segments that it overlaps to its own label.

    On the device clock a pause costs nothing while the device still works off its backlog.
    """
    times_ns = tape.times_ns
    for start_ns, end_ns, label in _disjoint(tape.pauses):
        index = max(bisect_right(times_ns, start_ns) - 1, 0)
        while index < len(spent_ns) and times_ns[index] < end_ns:
            idle_from_ns = times_ns[index] + (backlog_ns[index] if backlog_ns else 0)
            overlap_ns = min(end_ns, times_ns[index + 1]) - max(start_ns, idle_from_ns)
            if (taken_ns := min(overlap_ns, spent_ns[index])) > 0:
                spent_ns[index] -= taken_ns
                columns[tape.labels[index]][row] -= taken_ns
                columns[label | tape.labels[index] & IN_VALIDATION][row] += taken_ns
            index += 1


def _disjoint(pauses: Sequence[Pause]) -> Iterator[Pause]:
    """A collection inside a compilation splits it, since the innermost phase gets the time."""
    compile_from = compile_until = 0
    for start_ns, end_ns, label in sorted(pauses):
        if compile_from < min(compile_until, start_ns):
            yield compile_from, min(compile_until, start_ns), COMPILE
        if label == COMPILE:
            compile_from, compile_until = max(compile_from, start_ns), end_ns
        else:
            compile_from = end_ns
            yield start_ns, end_ns, label
    if compile_from < compile_until:
        yield compile_from, compile_until, COMPILE
