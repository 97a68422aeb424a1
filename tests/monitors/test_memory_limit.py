from types import SimpleNamespace

import pytest

from perfkit.core import cgroup, memory_errors
from perfkit.core.gauge import JOB_MEMORY
from perfkit.monitors.memory_limit import MemoryLimit

GIB = 1 << 30


def test_a_line_is_written_before_the_limit_is_reached_and_taken_back(monkeypatch):
    lines, used = [], iter([10, 11, 40, 70, 96, 96, 30, 30])
    monkeypatch.setattr(cgroup, "memory", lambda: cgroup.Memory(100, next(used)))
    gauges = {}
    monitor = MemoryLimit(SimpleNamespace(step=3, write=lines.append, set_gauge=gauges.__setitem__))
    for _ in range(8):
        monitor.tick()
    said = [(line["used_bytes"], line["is_near"]) for line in lines]
    assert said == [(70, True), (96, True), (30, False)]
    assert gauges == {JOB_MEMORY: 30}


@pytest.mark.parametrize(
    ("error", "place", "sizes"),
    [
        (
            RuntimeError(
                "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of "
                "80.00 GiB of which 512.00 MiB is free. Of the allocated memory 70.00 GiB is "
                "allocated by PyTorch, and 8.00 GiB is reserved by PyTorch but unallocated."
            ),
            "device",
            {"asked": 2 * GIB, "free": GIB // 2, "allocated": 70 * GIB, "unused": 8 * GIB},
        ),
        (MemoryError("Unable to allocate 1.50 GiB for an array"), "host", {"asked": 3 * GIB // 2}),
        (MemoryError(), "host", {}),
        (ValueError("CUDA out of memory"), None, {}),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), None, {}),
    ],
)
def test_what_an_error_says(error, place, sizes):
    assert (memory_errors.place_of(error), memory_errors.sizes_in(error)) == (place, sizes)
