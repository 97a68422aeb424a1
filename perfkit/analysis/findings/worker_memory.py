"""Loader workers whose own memory grows: by a leak, or by copying what they share with us."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from perfkit.analysis import cores
from perfkit.analysis.findings import blame, memory, trainer_words
from perfkit.analysis.findings.finding import Advice, Finding
from perfkit.analysis.findings.replay import Replay
from perfkit.analysis.words import name_ranks, size
from perfkit.runs.lines import LoadLine
from perfkit.runs.record import RankRecord
from perfkit.runs.tallies import Series
from perfkit.runs.workers_line import WorkerMemoryLine

# A worker's first batches fill its allocator's pools, and copy the pages that any process touches.
_SETTLING_SHARE = 0.1
_LEAST_GROWTH_BYTES = 64e6
# Copies leave the worker's whole size as it was.
_MOST_NEW_SHARE = 0.5
# Of a worker that lives for one epoch, the latest few say enough.
_MOST_WORKERS_READ = 64


class _Growth(NamedTuple):
    bytes_a_step: float
    is_copying: bool
    #: What the worker still shares, and so may yet copy.
    shared_bytes: float
    private_bytes: float


def growth(replay: Replay) -> list[Finding]:
    times = replay.times
    growing = {row: found for row, each in enumerate(times.run.ranks) if (found := _fastest(each))}
    if not growing:
        return []
    row = max(growing, key=lambda row: growing[row].bytes_a_step)
    record, found = times.run.ranks[row], growing[row]
    loader = blame.slowest_loader(replay, row)
    on_host = (loader.get("num_workers") or 1) * len(cores.on_same_host(times.run, record))
    loads = record.lines_of(LoadLine)
    left_bytes = loads[-1]["host_available_bytes"] / on_host if loads else None
    steps_left = None if left_bytes is None else left_bytes / found.bytes_a_step
    ranks = [] if len(growing) == len(times.ranks) else [times.ranks[each] for each in growing]
    message = f"a loader worker's own memory grows by {size(found.bytes_a_step)} a step"
    message += (
        f", to {size(found.private_bytes)} so far{f' on {name_ranks(ranks)}' if ranks else ''}"
    )
    finding = Finding(
        cause="memory_growth",
        ranks=ranks,
        message=message,
        aside=_outlook(replay, found, steps_left, bool(loader.get("persistent_workers"))),
        advice=_advice(replay, found),
        where=loader.get("where"),
        evidence={
            "place": "worker",
            "bytes_a_step": found.bytes_a_step,
            "steps_left": steps_left,
            "is_copying": found.is_copying,
        },
    )
    return [finding]


def _fastest(record: RankRecord) -> _Growth | None:
    by_pid: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for line in record.lines_of(WorkerMemoryLine):
        for step, pid, private_bytes, anonymous_bytes in line["readings"]:
            by_pid[pid].append((step, private_bytes, anonymous_bytes))
    found = filter(None, map(_growth, list(by_pid.values())[-_MOST_WORKERS_READ:]))
    return max(found, default=None)


def _growth(readings: list[tuple[int, int, int]]) -> _Growth | None:
    steps, private, anonymous = np.array(readings).T
    kept = steps > steps[0] + _SETTLING_SHARE * (steps[-1] - steps[0])
    steps, private, anonymous = steps[kept], private[kept].astype(np.float64), anonymous[kept]
    if not (rate := memory.steady_rate(Series(steps, private), _LEAST_GROWTH_BYTES)):
        return None
    # A leak looks the same until it has filled the free memory that the worker inherited.
    late = len(steps) // 2
    is_copying = anonymous[-1] - anonymous[late] < _MOST_NEW_SHARE * (private[-1] - private[late])
    return _Growth(rate, bool(is_copying), max(anonymous[-1] - private[-1], 0), private[-1])


def _outlook(replay: Replay, found: _Growth, steps_left: float | None, persists: bool) -> str:
    if steps_left is None:
        return ""
    limits = [f"after {size(found.shared_bytes)} more at the most"] * found.is_copying
    limits += ["when the epoch ends"] * (not persists)
    left = memory.time_left(replay.times, steps_left)
    if limits:
        return f"At that rate memory would last {left}, but it stops {', or '.join(limits)}."
    return f"At that rate memory runs out in {left}."


def _advice(replay: Replay, found: _Growth) -> Advice:
    if found.is_copying:
        return Advice(
            "Reading a Python object changes its reference count, so each forked worker copies the "
            "pages that hold the dataset's lists and dictionaries. Keep that data in numpy arrays, "
            "tensors or Arrow, and not in Python objects. If it is kept so already, look for a "
            "cache that grows."
        )
    return Advice(
        "Look in the dataset and `collate_fn` for a cache, a list or open files that grow with "
        f"each sample. Each of the `{trainer_words.name(replay, 'num_workers')}` has its own copy."
    )
