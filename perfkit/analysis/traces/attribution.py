"""Books each moment of a trace to what the host was doing, whether or not the device idled."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from perfkit.analysis.traces import host_names
from perfkit.analysis.traces.closures import add_closures
from perfkit.analysis.traces.device_gaps import find_gaps
from perfkit.analysis.traces.garbage import GC
from perfkit.analysis.traces.host_events import FRAME, OPERATOR
from perfkit.analysis.traces.host_slices import HostThreads, Layer, Slices, Stack
from perfkit.analysis.traces.intervals import Coverage, Ints
from perfkit.analysis.traces.model import NO_STEP, Totals, Trace, column
from perfkit.analysis.traces.result import Cause


@dataclass
class CauseTime:
    """Nanoseconds, and their split by each thing that was open meanwhile."""

    total_ns: int = 0
    names: Counter[str] = field(default_factory=Counter)
    ranges: Counter[str] = field(default_factory=Counter)
    functions: Counter[str] = field(default_factory=Counter)


@dataclass
class Breakdown:
    span_ns: int = 0
    causes: dict[Cause, CauseTime] = field(default_factory=lambda: defaultdict(CauseTime))


@dataclass
class OperatorTime:
    """Nanoseconds, without those of the operators that it called."""

    total_ns: int = 0
    shapes: Counter[str] = field(default_factory=Counter)
    stacks: Counter[Stack] = field(default_factory=Counter)


class Attribution:
    """The sums over one rank's traces."""

    def __init__(self) -> None:
        self.host, self.idle = Breakdown(), Breakdown()
        self.exposed_comm_ns = self.long_gaps = self.long_gaps_ns = 0
        self.lists_copies = True
        #: Counts and totals, with those of the ranges and operators that only this class knows.
        self.ranges, self.operators = Totals(), Totals()
        self.range_self_ns: Counter[str] = Counter()
        self.on_host: dict[str, OperatorTime] = defaultdict(OperatorTime)
        self.on_device: dict[str, OperatorTime] = defaultdict(OperatorTime)

    def add(self, trace: Trace) -> None:
        if (span := _span_ns(trace)) is None:
            return
        self.ranges.merge(trace.ranges)
        self.ranges.merge(add_closures(trace.host))
        self.operators.merge(trace.host_ops)
        self._add_device_ops(trace)
        first_ns, last_ns = span
        threads = HostThreads(trace.host, _launched_ns(trace))
        starved = self._add_device(trace, first_ns, last_ns) if trace.starts else None
        # Where operators were not recorded, time outside them says nothing.
        has_operators = any(kind == OPERATOR for _, kind, _, _ in trace.host.label_ids)
        otherwise: Cause = "python" if has_operators else "unknown"
        if trace.host:
            self.host.span_ns += last_ns - first_ns
        for slices in threads.slices(threads.training, first_ns, last_ns):
            self._add_self_times(slices)
            if trace.host:
                edges: Ints = np.clip(slices.edges, first_ns, last_ns)
                _book(self.host, slices, edges[1:] - edges[:-1], otherwise)
            if starved:
                _book(self.idle, slices, starved.between(slices.edges), otherwise)
        for thread in threads.others:
            for slices in threads.slices({thread}, first_ns, last_ns):
                self._add_self_times(slices)

    def _add_device(self, trace: Trace, first_ns: int, last_ns: int) -> Coverage:
        gaps = find_gaps(trace, first_ns, last_ns)
        self.idle.span_ns += last_ns - first_ns
        self.idle.causes["queued"].total_ns += gaps.queued_ns
        self.exposed_comm_ns += gaps.exposed_comm_ns
        self.long_gaps += len(gaps.long_ns)
        self.long_gaps_ns += int(gaps.long_ns.sum())
        self.lists_copies &= trace.lists_copies
        return gaps.starved

    def _add_device_ops(self, trace: Trace) -> None:
        for shapes, totals in trace.device_ops.items():
            self.operators.merge(totals)
            for name, (_, ns) in totals.items():
                self.on_device[name].total_ns += ns
                self.on_device[name].shapes[shapes] += ns

    def _add_self_times(self, slices: Slices) -> None:
        lengths_ns = np.diff(slices.edges)
        for (name,), ns in _sums(lengths_ns, slices.ranges):
            if name:
                self.range_self_ns[name] += ns
        for times, weights_ns in ((self.on_host, lengths_ns), (self.on_device, slices.launched_ns)):
            for ((name, shapes), stack), ns in _sums(weights_ns, slices.operators, slices.stacks):
                if name:
                    times[name].total_ns += ns
                    times[name].shapes[shapes] += ns
                    times[name].stacks[stack] += ns


def _span_ns(trace: Trace) -> tuple[int, int] | None:
    """From the first step to the end of the last one's work. With no steps, all that happened."""
    if trace.host_steps:
        starts, ends = zip(*trace.host_steps.values(), strict=True)
        in_steps = column(trace.steps) != NO_STEP
        return min(starts), int(column(trace.ends).max(where=in_steps, initial=max(ends)))
    # Python's frames are left out: they also cover the profiler's own start and stop.
    is_work = np.array([kind != FRAME for _, kind, _, _ in trace.host.label_ids], bool)
    work = is_work[column(trace.host.labels)]
    starts_ns = np.append(column(trace.starts), column(trace.host.starts)[work])
    ends_ns = np.append(column(trace.ends), column(trace.host.ends)[work])
    return (int(starts_ns.min()), int(ends_ns.max())) if len(starts_ns) else None


def _launched_ns(trace: Trace) -> Ints | None:
    """For each host event, the length of the device's work that it launched."""
    if not (trace.launchers and trace.host_ops):
        return None
    # The last place takes the work whose launch is not in the trace.
    launched_ns = np.zeros(len(trace.host) + 1, np.int64)
    np.add.at(launched_ns, column(trace.launchers), column(trace.ends) - column(trace.starts))
    return launched_ns


def _book(breakdown: Breakdown, slices: Slices, weights_ns: Ints, otherwise: Cause) -> None:
    layers = slices.calls, slices.operators, slices.frames, slices.phases, slices.ranges
    for state, ns in _sums(weights_ns, *layers, slices.stacks):
        call, (operator, _), frame, phase, range_name, stack = state
        cause = host_names.cause_of_call(call) if call else "operator" if operator else otherwise
        if cause in ("operator", otherwise) and host_names.is_fetch(phase):
            cause = "loader"
        elif phase == GC:
            cause = "gc"
        time = breakdown.causes[cause]
        time.total_ns += ns
        time.names[operator or call or host_names.place_of(frame)] += ns
        time.ranges[range_name] += ns
        time.functions[stack[0] if stack else ""] += ns


def _sums(weights_ns: Ints, *layers: Layer[Any]) -> Iterator[tuple[list[Any], int]]:
    """Each combination of the layers' values that has any weight, and its sum."""
    weighty = np.flatnonzero(weights_ns)
    if not len(weighty):
        return
    states = np.stack([layer.index[weighty] for layer in layers])
    order = np.lexsort(states)
    states = states[:, order]
    firsts = np.flatnonzero(np.append(True, np.diff(states).any(0)))
    sums_ns = np.add.reduceat(weights_ns[weighty[order]], firsts)
    for state, ns in zip(states[:, firsts].T.tolist(), sums_ns.tolist(), strict=True):
        yield [layer.values[index] for layer, index in zip(layers, state, strict=True)], ns
