"""Finds garbage collections in a trace, which does not show them, by their length in the record.

Nothing begins or ends on the training thread during one. So a collection is a gap between its
events, and would otherwise count for whichever range was open.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from perfkit.analysis.traces.host_events import FRAME, RANGE, HostEvents
from perfkit.analysis.traces.host_slices import training_threads
from perfkit.analysis.traces.intervals import Ints
from perfkit.analysis.traces.model import Trace, column
from perfkit.runs.lines import TraceLine
from perfkit.runs.record import Run

#: By a trace's file or folder, and by step: the nanoseconds that collections took.
Collections = Mapping[Path, Mapping[int, int]]

GC = "gc"
# Shorter ones look like any other gap, and do not matter.
_LEAST_US = 1_000
# A gap holds a step's collections if it has most of their length: one usually outweighs the rest.
# Of several such gaps, one is believed only if it is not much longer.
_LEAST_RATIO, _MOST_RATIO = 0.8, 1.5


def recorded(run: Run) -> Collections:
    found = {}
    for record in run.ranks:
        paths = [line["path"] for line in record.lines_of(TraceLine) if "path" in line]
        if paths and (us := record.host.us.get(GC)) is not None:
            long = np.flatnonzero(us >= _LEAST_US)
            by_step = {int(record.host.steps[i]): int(us[i]) * 1000 for i in long}
            found.update({Path(run.path) / path: by_step for path in paths})
    return found


def add_collections(trace: Trace, collections: Collections) -> int:
    """Add a range for each that can be placed, and give the nanoseconds of the others."""
    by_step = next((v for path, v in collections.items() if trace.path.is_relative_to(path)), {})
    steps = [step for step in trace.host_steps if step in by_step]
    if not (steps and trace.host.stepping):
        return 0
    thread, unplaced_ns = next(iter(trace.host.stepping)), 0
    starts, ends = _gaps(trace.host, [ns for span in trace.host_steps.values() for ns in span])
    for step in steps:
        (first_ns, last_ns), pause_ns = trace.host_steps[step], by_step[step]
        within = slice(*np.searchsorted(starts, (first_ns, last_ns)))
        lengths_ns = ends[within] - starts[within]
        if (gap := _gap_that_holds(pause_ns, lengths_ns)) is None:
            unplaced_ns += pause_ns
        else:
            spare_ns = max(int(lengths_ns[gap]) - pause_ns, 0) // 2
            start_ns, end_ns = int(starts[within][gap]), int(ends[within][gap])
            trace.add_host(thread, RANGE, GC, start_ns + spare_ns, end_ns - spare_ns)
    return unplaced_ns


def _gap_that_holds(pause_ns: int, lengths_ns: Ints) -> int | None:
    if not len(fitting := np.flatnonzero(lengths_ns >= _LEAST_RATIO * pause_ns)):
        return None
    nearest = int(fitting[np.abs(lengths_ns[fitting] - pause_ns).argmin()])
    return nearest if len(fitting) == 1 or lengths_ns[nearest] <= _MOST_RATIO * pause_ns else None


def _gaps(events: HostEvents, cuts_ns: list[int]) -> tuple[Ints, Ints]:
    """The starts and ends of those outside operators. Frames do not count: finalizers have some."""
    threads, labels = training_threads(events), column(events.labels)
    counts = np.array([t in threads and kind != FRAME for t, kind, _, _ in events.label_ids], bool)
    is_work = np.array([kind != RANGE for _, kind, _, _ in events.label_ids], np.int8)
    rows = counts[labels]
    opens = is_work[labels[rows]]
    times = np.concatenate([column(events.starts)[rows], column(events.ends)[rows], cuts_ns])
    order = np.argsort(times, kind="stable")
    depths = np.concatenate([opens, -opens, np.zeros(len(cuts_ns), np.int8)])[order].cumsum()
    times, is_free = times[order], depths[:-1] == 0
    return times[:-1][is_free], times[1:][is_free]
