"""Memory in use, on the host and on the device."""

from __future__ import annotations

from perfkit.core.context import RunContext
from perfkit.core.device_gauges import ALLOCATOR_RETRIES
from perfkit.core.gauge import MEMORY
from perfkit.core.monitor import Monitor
from perfkit.monitors.host_memory import HostMemoryReader


class HostMemoryMonitor(Monitor):
    name = "host memory"
    gauges = (MEMORY["host"],)

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._reader = HostMemoryReader()

    def sample(self) -> None:
        self._context.set_gauge(MEMORY["host"], self._reader.read().size_bytes)


class DeviceMemoryMonitor(Monitor):
    name = "device memory"
    gauges = (*(gauge for place, gauge in MEMORY.items() if place != "host"), ALLOCATOR_RETRIES)

    def sample_device(self) -> None:
        """Between steps, so that one sample can be compared with the next."""
        sizes, retries = self._context.device.memory_and_retries()
        for place, size_bytes in sizes.items():
            self._context.set_gauge(MEMORY[place], size_bytes)
        if retries is not None:
            self._context.set_gauge(ALLOCATOR_RETRIES, retries)
