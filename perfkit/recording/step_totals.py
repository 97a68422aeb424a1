"""Adding timelines up into per-step columns. Runs in the background.

Single timelines are added up in plain Python on purpose. NumPy lets go of the GIL in many calls,
and each time it changes hands costs the training thread more than such a sum does.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import add, sub
from typing import Any, TypeVar, cast

from perfkit.core.phases import DISPATCH, FED_PREFIX, HAS_LAG
from perfkit.recording.repeats import Pattern, Repeat
from perfkit.recording.timeline import COMPILE, DATA, H2D, IN_VALIDATION, Pause, Slots, Timeline
from perfkit.recording.timeline_queue import Entry
from perfkit.runs.block import Block
from perfkit.runs.fields import Clock

# The two clocks drift apart by some tens of parts in a million. Draining the estimated queue
# slightly faster than that keeps the drift from building up as a backlog that is not there.
_DRIFT = 1e-4

# Less than this of a phase is left out of the record, which only widens the bounds on idle time.
_LEAST_FED_US = 50

_LONGEST = "longest_fetch_us"

K = TypeVar("K")
_Columns = dict[K, list[int]]
# The first row, and for each row from there a repeat or the pattern's blank.
_Stretch = tuple[int, Pattern, list[Repeat]]


class StepTotals:
    """Adds up one clock's timelines, in order. An unfinished step carries over to the next call."""

    def __init__(self, slots: Slots, clock: Clock) -> None:
        self._slots = slots
        self._clock: Clock = clock
        self._in_a_fetch = (DATA, H2D, slots.label(DISPATCH))
        #: The step that has not ended yet, and its nanoseconds by label.
        self._step = 0
        self._unfinished: dict[int, int] = defaultdict(int)
        self._backlog_ns = 0
        self._fed_ns: dict[int, int] = defaultdict(int)
        self._pattern = Pattern([])

    def __call__(self, entries: Sequence[Entry]) -> Block | None:
        """The steps that end in `entries`, which must follow one another without a gap."""
        stretches, timelines, n = self._sort(entries)
        us: _Columns[int] = defaultdict(([0] * n).copy)
        facts: _Columns[str] = defaultdict(([0] * n).copy)
        if self._clock == "host":
            facts["batches"] = [1] * n
        for row, pattern, repeats in stretches:
            if any(map(any, repeats)):
                rows = slice(row, row + len(repeats))
                facts["samples"][rows], facts["batch_bytes"][rows], sums = pattern.add_up(repeats)
                for label, column in sums.items():
                    us[label][rows] = column
        for row, timeline in timelines:
            self._add_timeline(timeline)
            if timeline.ends_step:
                self._end_step(timeline, row, us, facts)
        return self._block(n, us, facts) if n else None

    def _sort(
        self, entries: Sequence[Entry]
    ) -> tuple[list[_Stretch], list[tuple[int, Timeline]], int]:
        """Into each pattern's repeats, the timelines with their rows, and the number of rows."""
        start = 0
        repeats: list[Repeat] = []
        stretches, timelines = [(start, self._pattern, repeats)], []
        for kind, group in groupby(cast(list[Any], entries), type):
            if kind is tuple:
                repeats += group
            elif kind is Timeline:
                for timeline in group:
                    timelines.append((row := start + len(repeats), timeline))
                    self._step = timeline.step - row
                    repeats += [self._pattern.blank] * timeline.ends_step
            else:
                start, self._pattern, repeats = start + len(repeats), next(group), []
                stretches.append((start, self._pattern, repeats))
        self._step += (n := start + len(repeats))
        return stretches, timelines, n

    def _add_timeline(self, timeline: Timeline) -> None:
        times_ns = timeline.times_ns
        spent_ns = list(map(sub, times_ns[1:], times_ns))
        backlog_ns = None
        if self._clock == "device":
            host_ns, spent_ns = spent_ns, [round(ms * 1e6) for ms in timeline.device_ms]
            backlog_ns = self._backlog(spent_ns, host_ns)
            # It can have idled only after working off its backlog, and before the host was done.
            segments = zip(timeline.labels, spent_ns, host_ns, backlog_ns, strict=True)
            for label, on_device, on_host, behind in segments:
                self._fed_ns[label] += max(on_device - max(on_host - behind, 0), 0)
        step_ns = self._unfinished
        for label, ns in zip(timeline.labels, spent_ns, strict=True):
            step_ns[label] += ns
        if timeline.pauses:
            _carve(step_ns, timeline, spent_ns, backlog_ns)

    def _end_step(
        self, timeline: Timeline, row: int, us: _Columns[int], facts: _Columns[str]
    ) -> None:
        for label, ns in self._unfinished.items():
            us[label][row] = (ns + 500) // 1000
        self._unfinished.clear()
        if self._clock == "host":
            for name in Timeline.FACTS:
                facts[name][row] = int(getattr(timeline, name))
            if timeline.batches > 1:
                facts[_LONGEST][row] = self._longest_fetch_us(timeline)
        else:
            facts[HAS_LAG][row] = 1
            for label, ns in self._fed_ns.items():
                if ns >= 1000 * _LEAST_FED_US:
                    facts[FED_PREFIX + self._slots.phase(label)][row] += ns // 1000
            self._fed_ns.clear()

    def _block(self, n: int, by_label: _Columns[int], facts: _Columns[str]) -> Block:
        us: _Columns[str] = {}
        for label, column in sorted(by_label.items()):
            if any(column):
                slot = self._slots.name(label)
                us[slot] = list(map(add, us[slot], column)) if slot in us else column
                if label & IN_VALIDATION:
                    facts["validating_us"] = list(map(add, facts["validating_us"], column))
        if (longest_us := facts.pop(_LONGEST, None)) and "data" in us:
            # The longest fetch of a step with one batch is all of its `data`.
            steps = zip(facts["batches"], longest_us, us["data"], strict=True)
            facts[_LONGEST] = [min(one, all_) if count > 1 else all_ for count, one, all_ in steps]
        facts = {name: column for name, column in facts.items() if any(column)}
        return Block(self._clock, self._step - n, n, us, facts)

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

    def _longest_fetch_us(self, timeline: Timeline) -> int:
        """A fetch is the `data` in one unbroken run of fetching, copying and dispatching."""
        longest_ns = fetch_ns = 0
        for label, start_ns, end_ns in zip(
            timeline.labels, timeline.times_ns, timeline.times_ns[1:], strict=False
        ):
            if label == DATA:
                fetch_ns += end_ns - start_ns
                longest_ns = max(longest_ns, fetch_ns)
            elif label not in self._in_a_fetch:
                fetch_ns = 0
        return (longest_ns + 500) // 1000


def _carve(
    step_ns: dict[int, int], timeline: Timeline, spent_ns: list[int], backlog_ns: list[int] | None
) -> None:
    """Move each pause's time from the segments that it overlaps to its own label.

    On the device clock a pause costs nothing while the device still works off its backlog.
    """
    times_ns, labels = timeline.times_ns, timeline.labels
    for start_ns, end_ns, label in _disjoint(timeline.pauses):
        index = max(bisect_right(times_ns, start_ns) - 1, 0)
        while index < len(spent_ns) and times_ns[index] < end_ns:
            idle_from_ns = times_ns[index] + (backlog_ns[index] if backlog_ns else 0)
            overlap_ns = min(end_ns, times_ns[index + 1]) - max(start_ns, idle_from_ns)
            if (taken_ns := min(overlap_ns, spent_ns[index])) > 0:
                spent_ns[index] -= taken_ns
                step_ns[labels[index]] -= taken_ns
                step_ns[label | labels[index] & IN_VALIDATION] += taken_ns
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
