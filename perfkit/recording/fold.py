"""Adding tapes up into per-step columns. Runs in the background.

This is plain Python on purpose. NumPy lets go of the GIL in almost every call, and each time it
changes hands costs the training thread more than these sums do.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from operator import add, attrgetter, sub

from perfkit.phases import DISPATCH
from perfkit.recording.tape import COMPILE, DATA, H2D, IN_VALIDATION, Pause, Slots, Tape
from perfkit.runs.block import Block

# The two clocks drift apart by some tens of parts in a million. Draining the estimated queue
# slightly faster than that keeps the drift from building up as a backlog that is not there.
_DRIFT = 1e-4


class Fold:
    """Folds one clock's tapes, in order. It carries an unfinished step over to the next call."""

    def __init__(self, slots: Slots, clock: str) -> None:
        self._slots = slots
        self._clock = clock
        self._in_a_fetch = (DATA, H2D, slots.label(DISPATCH))
        #: Nanoseconds by label, of the step that has not ended yet.
        self._row: list[int] = []
        self._backlog_ns = 0

    def __call__(self, tapes: Sequence[Tape]) -> Block | None:
        """The steps that end in `tapes`, which must follow one another without a gap."""
        width = 2 * len(self._slots.names)
        row = self._row + [0] * (width - len(self._row))
        rows, ended = [], []
        for tape in tapes:
            spent_ns = list(map(sub, tape.times_ns[1:], tape.times_ns))
            backlog_ns = None
            if self._clock == "device":
                host_ns, spent_ns = spent_ns, [round(ms * 1e6) for ms in tape.device_ms]
                backlog_ns = self._backlog(spent_ns, host_ns)
            for label, ns in zip(tape.labels, spent_ns, strict=True):
                row[label] += ns
            if tape.pauses:
                _carve(row, tape, spent_ns, backlog_ns)
            if tape.ends_step:
                rows.append(row)
                ended.append(tape)
                row = [0] * width
        self._row = row
        return self._block(rows, ended) if rows else None

    def _block(self, rows: list[list[int]], tapes: list[Tape]) -> Block:
        us: dict[str, list[int]] = {}
        validating_us = [0] * len(rows)
        for label, column_ns in enumerate(zip(*rows, strict=True)):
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
        return Block(self._clock, tapes[0].step, len(rows), us, facts)

    def unfinished_us(self) -> dict[str, int]:
        """The time since the last step that ended, by slot."""
        by_slot = zip(self._slots.names, map(add, self._row[::2], self._row[1::2]), strict=False)
        return {slot: (ns + 500) // 1000 for slot, ns in by_slot if ns >= 500}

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


def _carve(row: list[int], tape: Tape, spent_ns: list[int], backlog_ns: list[int] | None) -> None:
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
                row[tape.labels[index]] -= taken_ns
                row[label | tape.labels[index] & IN_VALIDATION] += taken_ns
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
