"""The line, or the class, that a phase's lost time is spent in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from perfkit.analysis import hot_lines
from perfkit.analysis.findings.replay import Replay
from perfkit.core.phases import phase_of
from perfkit.runs.lines import Loader, LoaderLine, StacksLine

# Kernels run there, so on an accelerator a sample lands on whichever line happens to sync.
_DEVICE_WORK = ("h2d", "forward", "backward", "optimizer", "validation")
# In other phases the host is responsible unless it spent much longer there than the device did.
_HOST_RESPONSIBLE_RATIO = 1.5
_NO_LINE = ("gc", "comm")
# A function is named if its samples stand for this much of the time. Below it they are strays, and
# the time went in a framework's own code.
_LEAST_SAMPLED_SHARE = 0.2
# Ranks run the same code, so more of them add only reading time.
_MOST_RANKS_READ = 8

# A `Counter`, which adds any numbers, but is typed for whole ones.
_Seconds = Any


def where(
    replay: Replay,
    phase: str,
    rows: Sequence[int],
    lost_us: float,
    steps: Collection[int] | None = None,
) -> str | None:
    """For what the mean one of these ranks (by row) lost, in these steps or in all."""
    slot = phase
    if phase in ("callbacks", "logging"):
        totals_us = slot_totals_us(replay, phase, rows)
        slot = max(totals_us, key=totals_us.__getitem__)
    line = None
    if phase == "data" and (loader := slowest_loader(replay, rows[0])).get("num_workers"):
        if not is_lost_at_epoch_starts(replay, rows):
            line = line_in_workers(replay, "data", rows) or loader.get("where")
    elif phase not in _NO_LINE and _host_is_responsible(replay, phase, rows):
        line = _sampled_line(replay, slot, rows, lost_us / 1e6, steps)
        if line is None and phase == "data" and not is_lost_at_epoch_starts(replay, rows):
            line = loader.get("where")  # Short bursts of Python never let the sampler in.
    owner = slot.partition("/")[2]
    return f"{owner} ({line})" if owner and line else owner or line


def line_in_workers(replay: Replay, slot: str, rows: Sequence[int]) -> str | None:
    """The heaviest line that training waited for in a loader's workers."""
    sampled = [
        each
        for each in replay.samples.of(phase_of(slot))
        if each.worker_part and each.slot == slot and each.row in rows
    ]
    return next(iter(hot_lines.by_line(sampled)), None)


def where_it_grows(replay: Replay, phase: str) -> str | None:
    """The line that has gained the most from the first half of the run to the second."""
    if not _host_is_responsible(replay, phase, [0]):
        return None
    lines = replay.times.run.ranks[0].lines_of(StacksLine)
    half = len(lines) // 2
    early_s, late_s = (_add_up(part, phase) for part in (lines[:half], lines[-half:]))
    return _heaviest(late_s - early_s, 0)


def slot_totals_us(replay: Replay, phase: str, rows: Sequence[int]) -> dict[str, float]:
    times = replay.times
    return {
        slot: float(replay.steady(times.slot_us(slot)[list(rows)]).sum(dtype=np.float64))
        for slot in times.slots
        if phase_of(slot) == phase
    }


def slowest_loader(replay: Replay, row: int) -> Loader:
    """Of several, it is taken to be the one with the fewest workers."""
    lines = replay.times.run.ranks[row].lines_of(LoaderLine)
    loaders: list[Loader] = [line for line in lines if "num_workers" in line]
    return min(loaders, key=lambda loader: loader["num_workers"]) if loaders else {}


def is_lost_at_epoch_starts(replay: Replay, rows: Sequence[int]) -> bool:
    """Whether the first steps of epochs hold most of the wait for data, and more than their due."""
    times = replay.times
    data_us = replay.steady(times.phase_us["data"][list(rows)])
    at_start = replay.steady(times.fact("starts_epoch")[list(rows)]) > 0
    return bool(data_us[at_start].sum() > max(0.5, 1.5 * at_start.mean()) * data_us.sum())


def _host_is_responsible(replay: Replay, phase: str, rows: Sequence[int]) -> bool:
    times, host = replay.times, replay.host
    if times.is_on_cpu or phase in ("data", "compile"):
        return True
    if phase in _DEVICE_WORK or times is host:
        return False
    host_us, device_us = (
        a.phase_us[phase][list(rows)].sum(dtype=np.float64) for a in (host, times)
    )
    return bool(
        device_us / _HOST_RESPONSIBLE_RATIO <= host_us <= device_us * _HOST_RESPONSIBLE_RATIO
    )


def _sampled_line(
    replay: Replay, slot: str, rows: Sequence[int], lost_s: float, steps: Collection[int] | None
) -> str | None:
    times = replay.times
    if steps is not None:
        seconds = _mean_s(replay, slot, rows, only=steps)
        if line := _heaviest(seconds, _LEAST_SAMPLED_SHARE * lost_s):
            return line
        # In a very short run the sampler cannot tell which steps are long. Its samples still name
        # the line if these steps are most of the phase.
        if lost_s < sum(times.slot_s(row, slot) for row in rows) / len(rows) / 2:
            return None
    unsteady = set() if slot == "compile" else set(times.steps[~times.steady].tolist())
    seconds = _mean_s(replay, slot, rows, without=unsteady)
    if peers := sorted(set(range(len(times.ranks))) - set(rows)):
        seconds -= _mean_s(replay, slot, peers, without=unsteady)
    return _heaviest(seconds, _LEAST_SAMPLED_SHARE * lost_s)


def _mean_s(replay: Replay, slot: str, rows: Sequence[int], **steps: Any) -> _Seconds:
    """The mean rank's seconds at each line."""
    records = [replay.times.run.ranks[row] for row in rows[:_MOST_RANKS_READ]]
    lines = [line for record in records for line in record.lines_of(StacksLine)]
    return _add_up(lines, slot, 1 / len(records), **steps)


def _add_up(
    lines: list[StacksLine],
    slot: str,
    weight: float = 1,
    only: Collection[int] | None = None,
    without: Collection[int] = (),
) -> _Seconds:
    seconds: _Seconds = Counter()
    for line in lines:
        for step, sampled_slot, location, sampled_s in line["rows"]:
            if sampled_slot == slot and step not in without and (only is None or step in only):
                seconds[location] += weight * sampled_s
    return seconds


def _heaviest(seconds: _Seconds, least_s: float) -> str | None:
    """The heaviest line of the heaviest function, whose time may be spread over many lines."""
    functions: dict[tuple[str, str], _Seconds] = {}
    named: dict[str, str] = {}
    # A comprehension is a function of its own, `<listcomp>`. It counts with the others on its line.
    for location in sorted(seconds, key=lambda location: location.endswith(">")):
        place, _, function = location.rpartition(" in ")
        function = named.setdefault(place, function)
        lines_s = functions.setdefault((place.rpartition(":")[0], function), Counter())
        lines_s[f"{place} in {function}" if place else location] += seconds[location]
    lines = max(functions.values(), key=lambda lines: lines.total(), default=None)
    return lines.most_common(1)[0][0] if lines and lines.total() >= least_s else None
