"""The sampled stacks of a run's steady steps, scaled to the time that was booked."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from perfkit.analysis import workers
from perfkit.analysis.stacks import Stack, add_nodes
from perfkit.analysis.step_times import StepTimes
from perfkit.analysis.workers import LoaderWork, WorkerSampled
from perfkit.core.locations import USER, Frame
from perfkit.core.phases import phase_of
from perfkit.runs.lines import RANKS_WITH_CALLS, CallsLine, StacksLine
from perfkit.runs.record import RankRecord

K = TypeVar("K", bound=Hashable)

_FETCHING = {"data": True, "validation/data": False}  # With whether it is for training.
_BUSY_SHARE = 0.6
# Under torch's `_try_get_data`, any other function is at work on a batch that has come.
_WAITING = ("poll", "_poll", "wait", "select", "get", "_try_get_data")


class Sampled(NamedTuple):
    """The samples of one rank that had the same stack."""

    row: int
    #: Known only for a step that was longer than usual.
    step: int | None
    slot: str
    stack: Stack
    seconds: float
    samples: int
    #: For a sample from a loader's worker: what that was doing.
    worker_part: str | None = None

    @classmethod
    def of_worker(cls, row: int, slot: str, each: WorkerSampled) -> Sampled:
        return cls(row, None, slot, each.stack, each.seconds, each.samples, each.part)


class Samples:
    """Of the first few ranks. Samples share out a slot's time, and the host clock gives its sum."""

    def __init__(self, host: StepTimes, *, into_workers: bool = True) -> None:
        """Unless `into_workers`, a wait for a loader's workers stays where training waited."""
        unsteady = host.steps[~host.steady]
        #: The rows of the ranks that have samples.
        self.rows: list[int] = []
        self._by_phase: dict[str, list[Sampled]] = defaultdict(list)
        for row, record in enumerate(host.run.ranks[:RANKS_WITH_CALLS]):
            if scaled := _scaled(record, list(_read(row, record)), unsteady.tolist(), into_workers):
                self.rows.append(row)
                for each in scaled:
                    self._by_phase[phase_of(each.slot)].append(each)

    def of(self, phase: str) -> list[Sampled]:
        return self._by_phase.get(phase, [])


def total_s(sampled: Iterable[Sampled]) -> float:
    return sum(each.seconds for each in sampled)


def grouped(sampled: Iterable[Sampled], key: Callable[[Sampled], K]) -> dict[K, list[Sampled]]:
    """The heaviest group first."""
    groups: dict[K, list[Sampled]] = defaultdict(list)
    for each in sampled:
        groups[key(each)].append(each)
    return dict(sorted(groups.items(), key=lambda item: -total_s(item[1])))


def _read(row: int, record: RankRecord) -> Iterator[Sampled]:
    stacks: dict[int | None, Stack] = {None: ()}
    lines = record.lines_of(CallsLine)
    for line in lines:
        add_nodes(stacks, line["first"], line["nodes"])
        for step, slot, node, seconds, samples in line["rows"]:
            if node in stacks:
                yield Sampled(row, step, slot, stacks[node], seconds, samples)
    if not lines:
        yield from _read_lines_alone(row, record)


def _read_lines_alone(row: int, record: RankRecord) -> Iterator[Sampled]:
    """A record with no `calls` has each sample's line, but not what lay under it."""
    for line in record.lines_of(StacksLine):
        for step, slot, where, seconds in line["rows"]:
            place, _, function = where.rpartition(" in ")
            path, _, number = place.rpartition(":")
            if number.isdecimal() and len(number) < 10:
                frame = Frame(path, int(number), function, "", USER)
                yield Sampled(row, step, slot, (frame,), seconds, 1)


def _scaled(
    record: RankRecord, sampled: list[Sampled], unsteady: list[int], into_workers: bool
) -> list[Sampled]:
    table, left_out = record.host, set(unsteady)
    is_steady = ~np.isin(table.steps, unsteady)
    steady = (each for each in sampled if each.step not in left_out and each.seconds)
    scaled = []
    for slot, group in grouped(steady, _booked_slot).items():
        us = float(table.us[slot][is_steady].sum(dtype=np.float64)) if slot in table.us else 0.0
        if (factor := (us + table.tail_us.get(slot, 0)) / 1e6 / total_s(group)) > 0:
            group = _times(group, factor)
            is_followed = into_workers and slot in _FETCHING
            work = workers.busiest([record], trains=_FETCHING[slot]) if is_followed else None
            scaled += _with_workers(group, work) if work and work.scaled else group
    return scaled


def _times(sampled: Iterable[Sampled], factor: float) -> list[Sampled]:
    return [each._replace(seconds=each.seconds * factor) for each in sampled if factor > 0]


def is_waiting_for_a_worker(sampled: Sampled) -> bool:
    names = [frame.name for frame in sampled.stack]
    if "_try_get_data" not in names or sampled.stack[-1].callee.endswith("loads"):
        return False
    return all(name in _WAITING for name in names[names.index("_try_get_data") :])


def _waits_for_its_gil(sampled: Sampled) -> bool:
    """The shared memory of each tensor is handed over by a thread of the worker's."""
    return any(frame.path == "multiprocessing/resource_sharer.py" for frame in sampled.stack)


def _with_workers(fetching: list[Sampled], work: LoaderWork) -> list[Sampled]:
    """The wait for workers goes to the lines that they were on, and first to slow batches.

    Training cannot have waited longer for a worker than that worked. The rest is their starting.
    """
    is_busy = work.busy_share * (1 - work.states["blocked"]) >= _BUSY_SHARE

    def is_waiting(each: Sampled) -> bool:
        return is_waiting_for_a_worker(each) or (is_busy and _waits_for_its_gil(each))

    waiting = list(filter(is_waiting, fetching))
    left_s = min(total_s(waiting), max(each.busy_s for each in work.by_worker))
    result = [each for each in fetching if not is_waiting(each)]
    result += _times(waiting, 1 - left_s / total_s(waiting)) if waiting else []
    row, slot = fetching[0].row, fetching[0].slot
    slow = [each for each in work.scaled if each.in_slow_batch]
    for group, most_s in ((slow, work.totals.slow_s), (work.scaled, left_s)):
        if sampled := [Sampled.of_worker(row, slot, each) for each in group if each.seconds]:
            given_s = min(most_s, left_s)
            result += _times(sampled, given_s / total_s(sampled))
            left_s -= given_s
    return result


def _booked_slot(sampled: Sampled) -> str:
    return "gc" if phase_of(sampled.slot) == "gc" else sampled.slot
