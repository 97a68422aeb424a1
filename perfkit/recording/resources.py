"""Samples of memory, and of how busy the host's cores are."""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from perfkit.recording.part import Host

# Soon at first, so that a report on a job that has just started can give advice.
_FIRST_LOAD_S, _LOAD_EVERY_S = 4.0, 60.0
# Windows shorter than this share a sample. It grows with the run, as a short one needs them close.
_LEAST_APART_S, _MOST_APART_S, _APART_SHARE = 0.05, 2.0, 0.02


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


class _HostMemory:
    """Without mapped files, or reading a memory-mapped dataset would look like a leak."""

    def __init__(self) -> None:
        # psutil reads the same file in five calls, and each takes the GIL from training.
        self._statm: int | None = None
        with contextlib.suppress(OSError):
            self._statm = os.open("/proc/self/statm", os.O_RDONLY)

    def close(self) -> None:
        statm, self._statm = self._statm, None
        if statm is not None:
            os.close(statm)

    __del__ = close

    def size_bytes(self) -> int:
        if self._statm is None:
            memory = psutil.Process().memory_info()
            return int(memory.rss - getattr(memory, "shared", 0))
        _, resident, shared, _ = os.pread(self._statm, 256, 0).split(maxsplit=3)
        return (int(resident) - int(shared)) * mmap.PAGESIZE


class Resources:
    """Made on the training thread, which also calls `sample_device`; the rest is background."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._host_memory = _HostMemory()
        self._schedstat = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
        self._cores = usable_cores()
        self._device_bytes: dict[str, int] = {}
        self._samples: list[tuple[int, dict[str, int]]] = []
        self._sampled_step: int | None = None
        self._started_s, self._due_s, self._load_every_s = time.monotonic(), 0.0, _FIRST_LOAD_S
        self._load: tuple[float, dict[str, float]] | None = None
        self.latest_bytes: dict[str, int] = {}

    def sample_device(self) -> None:
        """Between steps, so that one sample can be compared with the next."""
        self._device_bytes = self._host.device.memory_bytes()

    def sample(self, last: bool = False) -> None:
        step = self._host.step
        now_s = time.monotonic()
        if last or (step != self._sampled_step and now_s > self._due_s):
            apart_s = _LEAST_APART_S + _APART_SHARE * (now_s - self._started_s)
            self._sampled_step, self._due_s = step, now_s + min(apart_s, _MOST_APART_S)
            self.latest_bytes = {"host": self._host_memory.size_bytes(), **self._device_bytes}
            self._samples.append((step, self.latest_bytes))
        if last:
            self._host_memory.close()
        if last or self._load is None or now_s > self._load[0] + self._load_every_s:
            self._sample_load()

    def take_memory(self) -> dict[str, Any] | None:
        samples, self._samples = self._samples, []
        if not samples:
            return None
        return {
            "steps": [step for step, _ in samples],
            "bytes": {name: [sizes.get(name) for _, sizes in samples] for name in samples[-1][1]},
        }

    def _sample_load(self) -> None:
        per_core = psutil.cpu_times(percpu=True)
        totals = {
            "process_cpu_s": time.process_time(),
            "idle_core_s": sum(per_core[core].idle for core in self._cores if core < len(per_core)),
        }
        if self._schedstat.exists():
            # The time that the training thread was ready to run and had no core.
            totals["queued_s"] = int(self._schedstat.read_text().split()[1]) / 1e9
        now_s = time.monotonic()
        if self._load:
            then_s, before = self._load
            spent = {k: round(v - before[k], 3) for k, v in totals.items() if k in before}
            self._host.write(
                "load",
                seconds=round(now_s - then_s, 3),
                host_available_bytes=psutil.virtual_memory().available,
                **spent,
            )
            self._load_every_s = min(2 * self._load_every_s, _LOAD_EVERY_S)
        self._load = (now_s, totals)
