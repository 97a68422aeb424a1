"""Adding tapes up into per-step columns. Runs in the background."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from perfkit.phases import DISPATCH
from perfkit.recording.tape import COMPILE, DATA, H2D, IN_VALIDATION, Pause, Slots, Tape
from perfkit.runs.block import Block, Column

Floats = NDArray[np.float64]

# The two clocks drift apart by some tens of parts in a million. Draining the estimated queue
# slightly faster than that keeps the drift from building up as a backlog that is not there.
_DRIFT = 1e-4


class Fold:
    """Folds one clock's tapes, in order. It carries an unfinished step over to the next call."""

    def __init__(self, slots: Slots, clock: str) -> None:
        self._slots = slots
        self._clock = clock
        self._dispatch = slots.label(DISPATCH)
        self._carry_us: Floats = np.zeros(0)
        self._backlog_us = 0.0

    def __call__(self, tapes: Sequence[Tape]) -> Block | None:
        """The steps that end in `tapes`, which must follow one another without a gap."""
        width = 2 * len(self._slots.names)
        sizes = [len(tape.labels) for tape in tapes]
        labels = np.array(list(chain.from_iterable(tape.labels for tape in tapes)))
        times_ns = list(chain.from_iterable(tape.times_ns[:-1] for tape in tapes))
        times_ns.append(tapes[-1].times_ns[-1])
        host_us = np.diff(np.array(times_ns) // 1000).astype(np.float64)
        if self._clock == "host":
            spent_us, backlog_us = host_us, None
        else:
            spent_us = np.array(list(chain.from_iterable(tape.device_ms for tape in tapes))) * 1e3
            backlog_us = self._backlog(spent_us, host_us)

        first_step = tapes[0].step
        ended = [tape for tape in tapes if tape.ends_step]
        n = len(ended)
        rows = np.repeat([tape.step - first_step for tape in tapes], sizes)
        sums_us = np.bincount(rows * width + labels, spent_us, (n + 1) * width)
        table: Floats = np.asarray(sums_us, np.float64).reshape(-1, width)
        pauses = list(chain.from_iterable(tape.pauses for tape in tapes))
        for index, label, taken_us in _carve(pauses, times_ns, spent_us, backlog_us):
            table[rows[index], labels[index]] -= taken_us
            table[rows[index], label | labels[index] & IN_VALIDATION] += taken_us
        table[0, : len(self._carry_us)] += self._carry_us
        self._carry_us = table[n]
        if not n:
            return None

        by_label = np.rint(table[:n]).astype(np.int64)
        by_slot = by_label[:, ::2] + by_label[:, 1::2]
        us = {self._slots.names[slot]: by_slot[:, slot] for slot in np.flatnonzero(by_slot.any(0))}
        facts = {"validating_us": by_label[:, 1::2].sum(1)}
        if self._clock == "host":
            known = [(t.batches, t.samples, t.batch_bytes, t.starts_epoch) for t in ended]
            facts.update(zip(Tape.FACTS, np.array(known, np.int64).T, strict=True))
            if "data" in us and facts["batches"].max() > 1:
                longest_us = self._longest_fetch_us(labels, spent_us, rows, n)
                facts["longest_fetch_us"] = np.minimum(longest_us, us["data"])
        return Block(self._clock, first_step, n, us, facts)

    def unfinished_us(self) -> dict[str, int]:
        """The time since the last step that ended, by slot."""
        by_slot = np.rint(self._carry_us[::2] + self._carry_us[1::2])
        return {self._slots.names[slot]: int(by_slot[slot]) for slot in np.flatnonzero(by_slot)}

    def _backlog(self, device_us: Floats, host_us: Floats) -> Floats:
        """How far the device is behind the host as each segment starts."""
        gained = np.cumsum(np.append(self._backlog_us, device_us - host_us * (1 + _DRIFT)))
        backlog: Floats = gained - np.minimum.accumulate(np.minimum(gained, 0))
        self._backlog_us = float(backlog[-1])
        return backlog

    def _longest_fetch_us(self, labels: Column, spent_us: Floats, rows: Column, n: int) -> Column:
        """A fetch is the `data` in one unbroken run of fetching, copying and dispatching."""
        is_data = labels == DATA
        fetches = np.cumsum(~(is_data | (labels == H2D) | (labels == self._dispatch)))
        fetch_us = np.bincount(fetches, spent_us * is_data)
        longest = np.zeros(n + 1)
        np.maximum.at(longest, rows[is_data], fetch_us[fetches[is_data]])
        return longest[:n].astype(np.int64)


def _carve(
    pauses: list[Pause], times_ns: list[int], spent_us: Floats, backlog_us: Floats | None
) -> Iterator[tuple[int, int, float]]:
    """Yield `(segment, the pause's label, microseconds)` for each overlap of the two.

    On the device clock a pause costs nothing while the device still works off its backlog.
    """
    left_us: dict[int, float] = {}
    for start_ns, end_ns, label in _disjoint(pauses):
        index = max(bisect_right(times_ns, start_ns) - 1, 0)
        while index < len(spent_us) and times_ns[index] < end_ns:
            hidden_ns = 0 if backlog_us is None else int(backlog_us[index] * 1000)
            overlap_ns = min(end_ns, times_ns[index + 1]) - max(
                start_ns, times_ns[index] + hidden_ns
            )
            available_us = left_us.get(index, spent_us[index])
            taken_us = min(overlap_ns // 1000, available_us)
            if taken_us > 0:
                left_us[index] = available_us - taken_us
                yield index, label, taken_us
            index += 1


def _disjoint(pauses: list[Pause]) -> Iterator[Pause]:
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
