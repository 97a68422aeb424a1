"""A figure that is sampled over a run, such as memory in use."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Gauge:
    """A monitor lists it in `gauges`, and gives it values with `RunContext.set_gauge`."""

    #: Its key in the record and the JSON, and after `perfkit/` in the loggers. Gauges that are
    #: named `group/series` share their group's chart.
    name: str
    #: The chart's heading.
    title: str
    #: "bytes" is shown as MB or GB, and any other as it is.
    unit: str = ""


MEMORY_PREFIX = "memory_bytes/"
#: By the place where the memory is held.
MEMORY = {
    place: Gauge(MEMORY_PREFIX + place, "Memory", "bytes")
    for place in ("host", "device_allocated", "device_peak", "device_reserved")
}
#: All that counts against the cgroup's limit.
JOB_MEMORY = Gauge(MEMORY_PREFIX + "job", "Memory", "bytes")
#: What a rank's loader workers hold that no other process shares.
WORKERS_MEMORY = Gauge(MEMORY_PREFIX + "workers", "Memory", "bytes")
#: In /dev/shm, through which workers hand their batches over.
SHARED_MEMORY = Gauge(MEMORY_PREFIX + "shared", "Memory", "bytes")
