"""Writes down at once that memory is nearly full, since the kill that may follow leaves no word."""

from __future__ import annotations

import psutil

from perfkit.core import cgroup
from perfkit.core.context import RunContext
from perfkit.core.gauge import JOB_MEMORY
from perfkit.core.monitor import Monitor
from perfkit.runs.out_of_memory_line import MemoryLimitLine

_NEAR_SHARE = 0.9
# It looks often only while memory is on the rise, since each look takes the GIL from training.
_RISING_SHARE = 0.005
_PERIOD_S = {False: 2.0, True: 0.25}
_CHANGE_FOR_A_LINE = 0.02


class MemoryLimit(Monitor):
    name = "the watch on the memory limit"
    gauges = (JOB_MEMORY,)

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._share: float | None = None
        #: The share in the last line, if that said that the limit was near.
        self._written: float | None = None

    def tick(self) -> None:
        if group := cgroup.memory():
            self._context.set_gauge(JOB_MEMORY, group.used_bytes)
        memory = _tightest(group)
        share = memory.used_bytes / memory.limit_bytes
        rise = 0.0 if self._share is None else max(share - self._share, 0.0)
        self.period_s = _PERIOD_S[self._share is None or rise >= _RISING_SHARE]
        self._share = share
        is_near = share + rise >= _NEAR_SHARE  # The next look may come too late.
        if self._written is None and not is_near:
            return
        if self._written is None or not is_near or abs(share - self._written) > _CHANGE_FOR_A_LINE:
            self._written = share if is_near else None
            line = MemoryLimitLine(
                kind="memory_limit",
                step=self._context.step,
                is_near=is_near,
                used_bytes=memory.used_bytes,
                limit_bytes=memory.limit_bytes,
            )
            self._context.write(line)


def _tightest(group: cgroup.Memory | None) -> cgroup.Memory:
    host = psutil.virtual_memory()
    limits = (group, cgroup.Memory(host.total, host.total - host.available))
    return min(filter(None, limits), key=lambda each: each.limit_bytes - each.used_bytes)
