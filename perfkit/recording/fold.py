"""Adding tapes up into per-step columns. Runs in the background.

This is plain Python on purpose. NumPy lets go of the GIL in almost every call, and each time it
changes hands costs the training thread more than these sums do.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, count, groupby, repeat
from operator import add, attrgetter, sub

from perfkit.phases import DISPATCH
from perfkit.recording.tape import COMPILE, DATA, H2D, IN_VALIDATION, Pause, Slots, Tape
from perfkit.runs.block import Block

# The two clocks drift apart by some tens of parts in a million. Draining the estimated queue
# slightly faster than that keeps the drift from building up as a backlog that is not there.
_DRIFT = 1e-4

_SHAPE = attrgetter("labels", "ends_step")
_ENDS_STEP, _PAUSES, _TIMES_NS = map(attrgetter, ("ends_step", "pauses", "times_ns"))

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

    def __call__(self, tapes: Sequence[Tape]) -> Block | None:
        """The steps that end in `tapes`, which must follow one another without a gap."""
        ended = list(filter(_ENDS_STEP, tapes))
        columns: _Columns = defaultdict(([0] * (len(ended) + 1)).copy)
        for label, ns in self._unfinished.items():
            columns[label][0] = ns
        row = 0
        # Steps mostly cross the same boundaries, and those that do are added up a column at a time.
        for (labels, ends_step), group in groupby(tapes, _SHAPE):
            alike = list(group)
            for batch in [alike] if ends_step else [[tape] for tape in alike]:
                rows = slice(row, row + len(batch))
                spent_ns = self._spent_ns(batch, columns, row)
                for label, column_ns in zip(labels, spent_ns, strict=True):
                    column = columns[label]
                    column[rows] = map(add, column[rows], column_ns)
                row += ends_step * len(batch)
        self._unfinished = {label: ns for label, column in columns.items() if (ns := column.pop())}
        return self._block(columns, ended) if ended else None

    def _spent_ns(self, tapes: list[Tape], columns: _Columns, row: int) -> Iterable[Iterable[int]]:
        """Each segment's length in each of `tapes`. On the way, this books their pauses."""
        if self._clock == "host":
            for index in compress(count(), map(_PAUSES, tapes)):
                _carve(columns, row + index, tapes[index], _host_ns(tapes[index]), None)
            edges = list(zip(*map(_TIMES_NS, tapes), strict=True))
            return map(map, repeat(sub), edges[1:], edges)
        by_tape = [[round(ms * 1e6) for ms in tape.device_ms] for tape in tapes]
        for index, (tape, device_ns) in enumerate(zip(tapes, by_tape, strict=True)):
            backlog_ns = self._backlog(device_ns, _host_ns(tape))
            if tape.pauses:
                _carve(columns, row + index, tape, device_ns.copy(), backlog_ns)
        return zip(*by_tape, strict=True)

    def _block(self, columns: _Columns, tapes: list[Tape]) -> Block:
        us: dict[str, list[int]] = {}
        validating_us = [0] * len(tapes)
        for label, column_ns in sorted(columns.items()):
            if any(column_ns):
                column, slot = [(ns + 500) // 1000 for ns in column_ns], self._slots.name(label)
                us[slot] = list(map(add, us[slot], column)) if slot in us else column
                if label & IN_VALIDATION:
                    validating_us = list(map(add, validating_us, column))
        facts = {"validating_us": validating_us}
        if self._clock == "host":
            facts.update((name, list(map(attrgetter(name), tapes))) for name in Tape.FACTS)
            facts["starts_epoch"] = list(map(int, facts["starts_epoch"]))
            if "data" in us and max(facts["batches"]) > 1:
                longest_us = map(self._longest_fetch_us, tapes)
                facts["longest_fetch_us"] = list(map(min, longest_us, us["data"]))
        return Block(self._clock, tapes[0].step, len(tapes), us, facts)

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


def _host_ns(tape: Tape) -> list[int]:
    return list(map(sub, tape.times_ns[1:], tape.times_ns))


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
