"""Cuts a thread's time into slices in which nothing begins or ends, and says what is open in each.

The work goes a batch of events at a time, so that its memory does not grow with the trace.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from perfkit.analysis.traces import host_names
from perfkit.analysis.traces.host_events import CALL, FRAME, OPERATOR, RANGE, HostEvents
from perfkit.analysis.traces.intervals import Ints, enclosing, innermost
from perfkit.analysis.traces.model import batches, column
from perfkit.core.phases import PHASES

T = TypeVar("T")
Stack = tuple[str, ...]

# The user's own frames, from the innermost. Further out, every stack is the training loop.
_STACK_DEPTH = 4


@dataclass
class Layer(Generic[T]):
    """For each slice, what the innermost open event of one kind stands for."""

    index: Ints
    #: The last, at index -1, stands for no event.
    values: list[T]

    @classmethod
    def of(cls, events: Ints, values: list[T], nothing: T) -> Layer[T]:
        ids = {value: number for number, value in enumerate(dict.fromkeys(values))}
        index = np.array([*map(ids.__getitem__, values), -1], np.int64)[events]
        return cls(index, [*ids, nothing])


@dataclass
class Slices:
    #: One more than there are slices.
    edges: Ints
    ranges: Layer[str]
    #: Only the ranges that are a phase or a fetch.
    phases: Layer[str]
    #: Each is a name and its input shapes.
    operators: Layer[tuple[str, str]]
    calls: Layer[str]
    frames: Layer[str]
    stacks: Layer[Stack]
    #: The length of the device's work that was launched as each slice began.
    launched_ns: Ints


class HostThreads:
    """Autograd's threads count as the training thread, which waits while they run."""

    def __init__(self, events: HostEvents, launched_ns: Ints | None) -> None:
        self._starts, self._ends = column(events.starts), column(events.ends)
        self._labels = column(events.labels)
        self._in_order: NDArray[Any] = np.argsort(self._starts, kind="stable").astype(np.intc)
        self._launched_ns = launched_ns
        labels = list(events.label_ids)
        self._names = [name for _, _, name, _ in labels]
        self._operators = [(name, shapes) for _, _, name, shapes in labels]
        self._functions = [
            (host_names.users_function(name) or "") if kind == FRAME else ""
            for _, kind, name, _ in labels
        ]
        self._kinds = np.array([kind for _, kind, _, _ in labels], np.int64)
        self._bounds_stack = (self._kinds == FRAME) & np.array(
            [
                bool(function) or host_names.is_trainer(name)
                for function, name in zip(self._functions, self._names, strict=True)
            ],
            bool,
        )
        self._is_phase = (self._kinds == RANGE) & np.array(
            [name in PHASES or host_names.is_fetch(name) for name in self._names], bool
        )
        self.training = training_threads(events)
        self.others = list(
            dict.fromkeys(
                thread
                for thread, kind, _, _ in labels
                if kind in (RANGE, OPERATOR) and thread not in self.training
            )
        )
        self._threads = [thread for thread, _, _, _ in labels]

    def slices(self, threads: set[Hashable], first_ns: int, last_ns: int) -> Iterator[Slices]:
        """They cover these threads' events, and at least the time from `first_ns` to `last_ns`."""
        chosen = np.array([thread in threads for thread in self._threads], bool)
        rows = self._in_order[chosen[self._labels][self._in_order]]
        if len(rows):
            first_ns = min(first_ns, int(self._starts[rows[0]]))
            last_ns = int(self._ends.max(where=chosen[self._labels], initial=last_ns))
        still_open = rows[:0]
        for part in batches(max(len(rows), 1)):
            new, rest = rows[part], rows[part.stop :]
            until_ns = int(self._starts[rest[0]]) if len(rest) else last_ns
            batch = np.concatenate([still_open, new])
            batch = batch[np.lexsort((-self._ends[batch], self._starts[batch]))]
            yield self._cut(batch, new, first_ns, until_ns)
            still_open, first_ns = batch[self._ends[batch] > until_ns], until_ns

    def _cut(self, rows: Ints, new: Ints, first_ns: int, last_ns: int) -> Slices:
        starts, ends, labels = self._starts[rows], self._ends[rows], self._labels[rows]
        times = np.unique(np.clip(np.concatenate([[first_ns], starts, ends]), first_ns, last_ns))
        kinds = self._kinds[labels]

        def layer(chosen: NDArray[np.bool_], by_label: list[T], nothing: T) -> Layer[T]:
            values = [by_label[label] for label in labels[chosen].tolist()]
            return Layer.of(innermost(times, starts[chosen], ends[chosen]), values, nothing)

        users = self._bounds_stack[labels]
        stacks: list[Stack] = []
        for label, outer in zip(labels[users].tolist(), enclosing(ends[users]), strict=True):
            callers = stacks[outer][: _STACK_DEPTH - 1] if outer >= 0 else ()
            function = self._functions[label]
            stacks.append((function, *callers) if function else ())
        launched_ns = np.zeros(len(times), np.int64)
        if self._launched_ns is not None:
            places = np.searchsorted(times, self._starts[new])
            np.add.at(launched_ns, places, self._launched_ns[new])
        return Slices(
            edges=np.append(times, last_ns),
            ranges=layer(kinds == RANGE, self._names, ""),
            phases=layer(self._is_phase[labels], self._names, ""),
            operators=layer(kinds == OPERATOR, self._operators, ("", "")),
            calls=layer(kinds == CALL, self._names, ""),
            frames=layer(kinds == FRAME, self._names, ""),
            stacks=Layer.of(innermost(times, starts[users], ends[users]), stacks, ()),
            launched_ns=launched_ns,
        )


def training_threads(events: HostEvents) -> set[Hashable]:
    """With no step marked, the thread with the most events is taken to train."""
    autograd = {
        thread
        for thread, kind, name, _ in events.label_ids
        if kind == OPERATOR and host_names.is_autograd(name)
    }
    if events.stepping:
        return events.stepping | autograd
    counts = np.bincount(column(events.labels), minlength=len(events.label_ids))
    by_thread: Counter[Hashable] = Counter()
    for (thread, kind, _, _), count in zip(events.label_ids, counts.tolist(), strict=True):
        if kind != FRAME:
            by_thread[thread] += count
    busiest = [thread for thread, _ in by_thread.most_common()]
    # On the CPU, backward runs on the training thread, so that may be among autograd's.
    forward = {
        thread
        for thread, kind, name, _ in events.label_ids
        if kind == RANGE and (name in PHASES or host_names.is_optimizer_step(name))
    }
    main = [t for t in busiest if t in forward] or [t for t in busiest if t not in autograd]
    return {*main[:1], *autograd}
