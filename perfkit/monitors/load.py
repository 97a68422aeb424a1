"""How busy the job's cores are, and whether the training thread has to wait for one."""

from __future__ import annotations

import threading
import time
from typing import NamedTuple

import psutil

from perfkit.core import cgroup
from perfkit.core.context import RunContext
from perfkit.core.cores import usable_cores
from perfkit.core.monitor import Monitor
from perfkit.core.thread_clocks import Schedstat, Turns
from perfkit.runs.lines import LoadLine

# Soon at first, so that a report on a job that has just started can give advice.
_FIRST_PERIOD_S, _LONGEST_PERIOD_S = 4.0, 60.0


class _Totals(NamedTuple):
    time_s: float
    process_cpu_s: float
    idle_core_s: float
    turns: Turns | None
    group: cgroup.Cpu | None


class LoadMonitor(Monitor):
    name = "the host's load"
    period_s = _FIRST_PERIOD_S

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._schedstat = Schedstat(threading.get_native_id())
        self._cores = usable_cores()
        self._last: _Totals | None = None

    def tick(self) -> None:
        before, now = self._last, self._read()
        self._last = now
        if before is not None:
            self._context.write(_line(before, now))
            self.period_s = min(2 * self.period_s, _LONGEST_PERIOD_S)

    def close(self) -> None:
        self.tick()
        self._schedstat.close()

    def _read(self) -> _Totals:
        per_core = psutil.cpu_times(percpu=True)
        idle_s = sum(_idle_s(per_core[core]) for core in self._cores if core < len(per_core))
        turns = self._schedstat.read()
        return _Totals(time.monotonic(), time.process_time(), idle_s, turns, cgroup.cpu())


def _idle_s(times: object) -> float:
    """A core whose last thread waits for a disk is free too."""
    return float(sum(getattr(times, name, 0) for name in ("idle", "iowait")))


def _line(before: _Totals, now: _Totals) -> LoadLine:
    seconds, idle_s = now.time_s - before.time_s, now.idle_core_s - before.idle_core_s
    line = LoadLine(
        kind="load",
        seconds=round(seconds, 3),
        host_available_bytes=_available_bytes(),
        process_cpu_s=round(now.process_cpu_s - before.process_cpu_s, 3),
        idle_core_s=round(idle_s, 3),
    )
    if now.turns and before.turns:
        line["queued_s"] = round(now.turns.queued_s - before.turns.queued_s, 3)
    if now.group and before.group:
        line["throttled_s"] = round(now.group.throttled_s - before.group.throttled_s, 3)
        # Where the group does not say what it used, all that ran on its cores counts.
        used_s = len(usable_cores()) * seconds - idle_s
        if now.group.used_s is not None and before.group.used_s is not None:
            used_s = now.group.used_s - before.group.used_s
        unused_s = max(now.group.quota_cores * seconds - used_s, 0)
        line["idle_core_s"] = round(min(idle_s, unused_s), 3)
    return line


def _available_bytes() -> int:
    on_host = psutil.virtual_memory().available
    group = cgroup.memory()
    return min(on_host, max(group.limit_bytes - group.used_bytes, 0)) if group else on_host
