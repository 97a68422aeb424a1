"""What a step would take without some of its syncs.

The probed step is a row of stretches. Each takes the host some time, and leaves the device some
work, which is how much further behind the device is at its end. A sync makes the host wait until
the device has caught up. Replaying that with a sync left out gives its price.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from perfkit.analysis.stacks import Stack
from perfkit.core.locations import LIBRARY, USER, Frame
from perfkit.runs.record import RankRecord
from perfkit.runs.syncs_line import (
    BLOCKING_COPY,
    READ,
    SYNCHRONIZE,
    UNPINNED_COPY,
    SyncRow,
    SyncsLine,
)

# An event on an idle device completes up to this late.
_NOISE_S = 30e-6
# A line waited if the device was this far behind, and the host went on just as it caught up.
_LEAST_LAG_S, _LATE_S, _LATE_SHARE = 0.5e-3, 0.8e-3, 0.1
# Tracing a line costs at most this, and recording an event as much as this many lines.
_MOST_S_A_LINE, _LINES_AN_EVENT = 10e-6, 20
_BEHIND_SHARE = 0.02
_BISECTIONS, _LEAST_FACTOR = 12, 0.3
# One of these that takes this much of a step is a finding of its own, and no fault of a sync.
_OVERHEADS, _OVERHEAD_SHARE, _FEW_SYNCS = ("data", "logging", "callbacks", "checkpoint"), 0.08, 2
_TRAINERS_LOOPS = ("_run_epoch", "_inner_training_loop")
_NEARLY_ALL = 0.9
_MOST_ROWS = 12


class Site(NamedTuple):
    kind: str
    stack: Stack


class Stretch(NamedTuple):
    host_s: float
    device_s: float
    #: How many were traced in it, and what else the probe itself took.
    lines: int
    ours_s: float
    phase: str
    site: Site | None


class _Sync(NamedTuple):
    where: str
    phase: str
    kind: str
    setting: str | None


class _Task(NamedTuple):
    host_s: float
    work_s: float
    #: What the call takes beyond its wait, for a sync.
    latency_s: float
    lines: int
    phase: str
    sync: _Sync | None


def describe(step: int, stretches: Sequence[Stretch], usual_s: float) -> SyncsLine:
    """`usual_s` is the length of a step that is not traced."""
    tasks = _tasks(stretches)
    counts = Counter(task.sync for task in tasks if task.sync)
    line = SyncsLine(
        kind="syncs",
        step=step,
        slowdown=round(sum(each.host_s for each in stretches) / usual_s, 2),
        busy_share=round(sum(task.work_s for task in tasks) / usual_s, 3),
        rows=[],
        saved_share=0,
        phases=[],
    )
    if not counts:
        return line
    tasks = _untraced(tasks, usual_s)
    whole_s, waits_s = _replay(tasks, ())
    tasks = _without_overheads(tasks, whole_s)
    now_s = _step_s(tasks, ())
    syncs = [sync for sync, _ in counts.most_common(_MOST_ROWS)]
    needed = _needed(tasks, syncs, now_s)

    def saved_share(removed: Collection[_Sync]) -> float:
        return round(max(now_s - _step_s(tasks, removed), 0) / whole_s, 4)

    rows = [
        SyncRow(
            where=sync.where,
            phase=sync.phase,
            kind=sync.kind,
            setting=sync.setting,
            count=counts[sync],
            wait_s=round(waits_s.get(sync, 0), 6),
            saved_share=saved_share([sync]),
            is_needed=sync in needed,
        )
        for sync in syncs
    ]
    rows.sort(key=lambda row: (not row["is_needed"], -round(row["saved_share"], 2), -row["wait_s"]))
    line["rows"], line["saved_share"] = rows, saved_share(needed)
    line["phases"] = list(dict.fromkeys(task.phase for task in tasks if task.host_s))
    return line


def confirmed(record: RankRecord) -> SyncsLine | None:
    """That of the least disturbed step, with only the syncs that every probed step had."""
    if not (lines := record.lines_of(SyncsLine)):
        return None
    line = min(lines, key=lambda each: each["slowdown"])
    everywhere = set.intersection(*({row["where"] for row in each["rows"]} for each in lines))
    if any(row["is_needed"] and row["where"] not in everywhere for row in line["rows"]):
        line = min(lines, key=lambda each: len(each["rows"]))  # The saving is that of a rare step.
    result = line.copy()
    result["rows"] = [row for row in line["rows"] if row["where"] in everywhere]
    return result


def _tasks(stretches: Sequence[Stretch]) -> list[_Task]:
    # The device is behind by nothing just after a sync, which gives the two clocks their zero.
    behind_s = list(accumulate((s.device_s - s.host_s for s in stretches), initial=0.0))
    least_s = min(behind_s)
    least_s = median(each for each in behind_s if each < least_s + _LEAST_LAG_S / 2)
    tasks: list[_Task] = []
    for each, opening_s, closing_s in zip(stretches, behind_s, behind_s[1:], strict=False):
        opening_s, closing_s = max(opening_s - least_s, 0), max(closing_s - least_s, 0)
        work_s = max(closing_s - max(opening_s - each.host_s, 0), 0)
        work_s *= opening_s > each.host_s or work_s > _NOISE_S
        lines, own_s = each.lines + _LINES_AN_EVENT, max(each.host_s - each.ours_s, 0)
        if each.phase == "backward" and not each.site and _fell_behind(each, closing_s):
            # No line of backward is seen. A device that ends it behind had work all through it.
            tasks.append(
                _Task(0, max(each.device_s - each.host_s + own_s, 0), 0, 0, each.phase, None)
            )
            tasks.append(_Task(own_s, 0, 0, lines, each.phase, None))
            continue
        if not (each.site and _waited(each, each.site, opening_s)):
            tasks.append(_Task(own_s, work_s, 0, lines, each.phase, None))
            continue
        sync = _Sync(_line(each.site.stack), each.phase, each.site.kind, _setting(each.site))
        rest_s = max(own_s - opening_s, 0)
        if sync.kind in (BLOCKING_COPY, UNPINNED_COPY):  # The copy itself stays.
            tasks.append(_Task(0, rest_s, 0, 0, each.phase, sync))
        else:
            tasks.append(_Task(0, 0, rest_s, lines, each.phase, sync))
        tasks.append(_Task(0, work_s, 0, 0, each.phase, None))
    return tasks


def _fell_behind(stretch: Stretch, closing_s: float) -> bool:
    is_long = stretch.host_s - stretch.ours_s > _LEAST_LAG_S
    return is_long and closing_s > max(_LEAST_LAG_S, _BEHIND_SHARE * stretch.host_s)


def _waited(stretch: Stretch, site: Site, lag_s: float) -> bool:
    if site.kind in (READ, BLOCKING_COPY):
        return True
    if site.kind == SYNCHRONIZE:  # Another stream's need not wait for this one.
        return stretch.host_s >= lag_s - max(_LATE_S, _LATE_SHARE * lag_s)
    late_s = stretch.host_s - lag_s
    most_s = float("inf") if site.kind == UNPINNED_COPY else _LATE_S + _LATE_SHARE * lag_s
    return lag_s >= _LEAST_LAG_S and -_NOISE_S <= late_s <= most_s


def _line(stack: Stack) -> str:
    """The user's innermost line, else a library's, else that of the framework around torch."""

    def rank(frame: Frame) -> int:
        if frame.owner in (USER, LIBRARY):
            return frame.owner
        return (
            2 if frame.package.startswith(("lightning", "pytorch_lightning", "accelerate")) else 3
        )

    return min(reversed(stack), key=rank).where if stack else "an unknown line"


def _setting(site: Site) -> str | None:
    if not site.stack:
        return None
    innermost, names = site.stack[-1], {frame.name for frame in site.stack}
    if site.kind in (BLOCKING_COPY, UNPINNED_COPY):
        is_a_batch = names & {"send_to_device", "_prepare_input", "move_data_to_device"}
        return (
            ("non_blocking" if site.kind == BLOCKING_COPY else "pin_memory") if is_a_batch else None
        )
    if innermost.path == "transformers/trainer.py" and innermost.name in _TRAINERS_LOOPS:
        return "logging_nan_inf_filter"
    in_results = any(frame.function == "_ResultCollection.metrics" for frame in site.stack)
    return "prog_bar" if in_results and "convert_tensors_to_scalars" in names else None


def _step_s(tasks: Sequence[_Task], removed: Collection[_Sync]) -> float:
    return _replay(tasks, removed)[0]


def _replay(tasks: Sequence[_Task], removed: Collection[_Sync]) -> tuple[float, dict[_Sync, float]]:
    """The length of the third step in a row, by when their overlap has settled, and its waits."""
    host_s = device_s = 0.0
    for _ in range(3):
        start_s, waits_s = device_s, defaultdict[_Sync, float](float)
        for own_s, work_s, latency_s, _, _, sync in tasks:
            host_s += own_s
            device_s = max(device_s, host_s) + work_s
            if sync and sync not in removed:
                waits_s[sync] += device_s - host_s
                host_s = device_s = device_s + latency_s
    return device_s - start_s, waits_s


def _untraced(tasks: list[_Task], usual_s: float) -> list[_Task]:
    """Each traced line is taken to cost whatever brings the step down to its usual length.

    If that is not enough, something else slowed the host, and all its times are scaled down.
    """

    def shortened(by: float) -> list[_Task]:
        line_s, factor = _MOST_S_A_LINE * min(by, 1), min(2 - by, 1)
        return [
            task._replace(
                host_s=factor * max(task.host_s - line_s * task.lines, 0),
                latency_s=factor * max(task.latency_s - line_s * task.lines, 0),
            )
            for task in tasks
        ]

    low, high = 0.0, 2 - _LEAST_FACTOR
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if _step_s(shortened(middle), ()) > usual_s else (low, middle)
    return shortened(low)


def _without_overheads(tasks: list[_Task], step_s: float) -> list[_Task]:
    for phase in _OVERHEADS:
        within = [task for task in tasks if task.phase == phase]
        is_costly = sum(task.host_s for task in within) >= _OVERHEAD_SHARE * step_s
        if is_costly and sum(bool(task.sync) for task in within) <= _FEW_SYNCS:
            tasks = [task._replace(host_s=0) if task.phase == phase else task for task in tasks]
    return tasks


def _needed(tasks: Sequence[_Task], syncs: Sequence[_Sync], now_s: float) -> list[_Sync]:
    """One sync left behind can undo the removal of all the others. `syncs` has the rarest last."""
    needed = list(syncs)
    most_s = now_s - _step_s(tasks, needed)
    for sync in reversed(syncs):
        fewer = [each for each in needed if each != sync]
        if now_s - _step_s(tasks, fewer) >= _NEARLY_ALL * most_s:
            needed = fewer
    return needed
