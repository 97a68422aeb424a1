"""The memory of all the job's processes together, where a cgroup limits it."""

from __future__ import annotations

from perfkit.core import cgroup
from perfkit.core.context import RunContext
from perfkit.core.gauge import JOB_MEMORY
from perfkit.core.monitor import Monitor


class JobMemory(Monitor):
    name = "the job's memory"
    gauges = (JOB_MEMORY,)
    period_s = 2.0

    @classmethod
    def is_wanted(cls, context: RunContext) -> bool:
        return cgroup.memory() is not None

    def tick(self) -> None:
        if memory := cgroup.memory():
            self._context.set_gauge(JOB_MEMORY, memory.used_bytes)
