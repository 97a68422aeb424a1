"""How long a thread of this process has run, and waited for a core. Only Linux tells."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import NamedTuple

IS_OFFERED = sys.platform == "linux"

_LONGEST_SCHEDSTAT_BYTES = 100


def cpu_s(native_id: int | None) -> float | None:
    """None once the thread has ended, where `time.pthread_getcpuclockid` could crash."""
    if native_id is None or not IS_OFFERED:
        return None
    try:
        return time.clock_gettime(~native_id << 3 | 6)  # The kernel's number for that clock.
    except OSError:
        return None


def children_cpu_s() -> float:
    """Of the child processes that have ended, such as a decoder that is run for each sample."""
    times = os.times()
    return times.children_user + times.children_system


class Turns(NamedTuple):
    #: The time for which the thread was ready to run and had no core.
    queued_s: float
    #: How often it has been given a core.
    wakes: int


class Schedstat:
    def __init__(self, native_id: int) -> None:
        self._file: int | None = None
        with contextlib.suppress(OSError):
            self._file = os.open(f"/proc/self/task/{native_id}/schedstat", os.O_RDONLY)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)

    __del__ = close

    def read(self) -> Turns | None:
        if self._file is None:
            return None
        try:
            _, queued_ns, wakes = os.pread(self._file, _LONGEST_SCHEDSTAT_BYTES, 0).split()
        except OSError:  # The thread has ended.
            return None
        # A kernel that keeps no such counts gives zeros.
        return Turns(int(queued_ns) / 1e9, int(wakes)) if wakes != b"0" else None
