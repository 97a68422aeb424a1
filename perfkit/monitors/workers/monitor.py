"""Collects what the workers send, and reads their memory."""

from __future__ import annotations

import time
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import psutil
from torch.utils.data import DataLoader

from perfkit.core.context import RunContext
from perfkit.core.gauge import SHARED_MEMORY, WORKERS_MEMORY
from perfkit.core.monitor import Monitor
from perfkit.monitors.call_tree import CallTree
from perfkit.monitors.workers import hook, memory
from perfkit.monitors.workers.hook import Hold, Started
from perfkit.monitors.workers.probe import Message, Totals
from perfkit.monitors.workers.totals import LoaderTotals
from perfkit.recording.timeline import DATA
from perfkit.runs.lines import RANKS_WITH_CALLS
from perfkit.runs.workers_line import WorkerMemoryLine

_BUSY_PERIOD_S, _IDLE_PERIOD_S, _LONGEST_PERIOD_S = 0.25, 1.0, 2.0
# Workers are looked at more rarely as they age, but before many of their messages wait.
_SHARE_OF_AGE, _MESSAGES_A_TICK = 0.05, 8
# Soon at first, so that a report on a job that has just started has them.
_FIRST_WRITE_S, _RAREST_WRITE_S = 4.0, 60.0
_MOST_TRAINING_LOADERS, _MOST_HELD_MESSAGES = 64, 200


@dataclass
class _Process:
    started: Started
    #: Its number in the loader.
    worker: int
    first_step: int
    seen_s: float = field(default_factory=time.monotonic)
    totals: Totals = field(default_factory=Totals)
    #: Held back until it is known whether the loader is for training.
    messages: deque[Message] = field(default_factory=lambda: deque(maxlen=_MOST_HELD_MESSAGES))


def period_for(ages_s: list[float]) -> float:
    """The seconds until the next look at workers of these ages."""
    if not ages_s:
        return _IDLE_PERIOD_S
    period_s = min(_SHARE_OF_AGE * min(ages_s), _MESSAGES_A_TICK / len(ages_s))
    return min(max(period_s, _BUSY_PERIOD_S), _LONGEST_PERIOD_S)


class Workers(Monitor):
    name = hook.FEATURE
    gauges = (WORKERS_MEMORY, SHARED_MEMORY)
    period_s = _BUSY_PERIOD_S

    @classmethod
    def is_wanted(cls, context: RunContext) -> bool:
        return hook.IS_OFFERED

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._training_loaders: deque[object] = deque(maxlen=_MOST_TRAINING_LOADERS)
        context.loader_listeners.append(context.guarded(self.name, self._saw_training_loader))
        self._processes: dict[int, _Process] = {}
        self._loaders: dict[tuple[bool, str, int], LoaderTotals] = {}
        self._tree = CallTree() if context.rank < RANKS_WITH_CALLS else None
        self._memory = memory.WorkersMemory()
        self._readings: list[tuple[int, int, int, int]] = []
        self._write_every_s = _FIRST_WRITE_S
        self._written_s = time.monotonic()
        self._hold = Hold(self._on_start)

    def _on_start(self, started: Started) -> None:
        """In a loop of the user's, a fetch is `data` until it turns out to be validation."""
        context = self._context
        is_fetching = context.recorder.ledger.label == DATA
        if context.recorder.on_training_thread and (is_fetching or context.in_validation):
            started.trains = is_fetching and not context.job.user_owns_loop
        else:
            started.trains = None

    def _saw_training_loader(self, loader: Any) -> None:
        """An object has one plain weak reference, which tells it apart even once it is freed."""
        if isinstance(loader, DataLoader):
            inside_accelerates = vars(loader).get("base_dataloader", loader)
            self._training_loaders.append(weakref.ref(inside_accelerates))

    def tick(self) -> None:
        self._collect(last=False)
        now_s = time.monotonic()
        self.period_s = period_for([now_s - each.seen_s for each in self._processes.values()])
        if self._processes and memory.IS_OFFERED:
            self._read_memory()
        if now_s > self._written_s + self._write_every_s:
            self._write_every_s = min(2 * self._write_every_s, _RAREST_WRITE_S)
            self._write()

    def close(self) -> None:
        self._collect(last=True)
        self._write()
        self._hold.close()

    def release(self) -> None:
        self._hold.release()

    def _collect(self, *, last: bool) -> None:
        # One that has ended by now has sent all that it will.
        ended = [pid for pid in self._processes if not psutil.pid_exists(pid)]
        messages = list(self._hold.receive())
        while self._hold.starts:
            started = self._hold.starts.popleft()
            for worker, pid in enumerate(started.pids):
                self._processes.setdefault(pid, _Process(started, worker, self._context.step))
                self._memory.watch(pid)
        for message in messages:
            if message.fault:
                self._context.note(f"A loader worker could not be looked into: {message.fault}.")
            elif process := self._processes.get(message.pid):
                process.messages.append(message)
        for pid, process in list(self._processes.items()):
            self._add_up(process, is_over=last or pid in ended)
        for pid in ended:
            del self._processes[pid]
            self._memory.forget(pid)
        self._context.set_gauge(WORKERS_MEMORY, self._memory.total_bytes)

    def _add_up(self, process: _Process, *, is_over: bool) -> None:
        started = process.started
        if any(started.loader is each for each in list(self._training_loaders)):
            started.trains = True
        is_known = is_over or started.trains or self._context.step > process.first_step
        if not is_known:
            return
        messages, process.messages = process.messages, deque(maxlen=_MOST_HELD_MESSAGES)
        if started.trains is not None:
            key = started.trains, started.dataset, len(started.pids)
            totals = self._loaders.setdefault(key, LoaderTotals(len(started.pids), self._tree))
            for message in messages:
                totals.add(process.worker, message, process.totals)
                process.totals = message.totals

    def _read_memory(self) -> None:
        if found := self._memory.read_next():
            pid, reading = found
            sizes = reading.private_bytes, reading.anonymous_bytes
            self._readings.append((self._context.step, pid, *sizes))
            self._context.set_gauge(WORKERS_MEMORY, self._memory.total_bytes)
        self._context.set_gauge(SHARED_MEMORY, memory.shared_bytes())

    def _write(self) -> None:
        self._written_s = time.monotonic()
        for (trains, dataset, _), totals in self._loaders.items():
            if line := totals.take_line(dataset, trains=trains):
                self._context.write(line)
        if self._readings:
            self._context.write(WorkerMemoryLine(kind="worker_memory", readings=self._readings))
            self._readings = []
