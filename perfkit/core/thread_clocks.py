"""How long a thread of this process has run, and waited for a core. Only Linux tells."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
import time
from typing import NamedTuple

IS_OFFERED = sys.platform == "linux"

_LONGEST_SCHEDSTAT_BYTES = 100
_LONGEST_STATUS_BYTES = 16_384
_RUNNABLE = re.compile(rb"\nState:\sR.*\nvoluntary_ctxt_switches:\s(\d+)", re.S)


def cpu_s(native_id: int | None) -> float | None:
    """None once the thread has ended, where `time.pthread_getcpuclockid` could crash."""
    if native_id is None or not IS_OFFERED:
        return None
    try:
        return time.clock_gettime(~native_id << 3 | 6)  # The kernel's number for that clock.
    except OSError:
        return None


def sleeps_if_runnable(native_id: int | None) -> int | None:
    """How often it has gone to sleep, if it now runs or waits for a core.

    Unlike Python's own reading of a file, this keeps the GIL.
    """
    libc, text = ctypes.PyDLL(None), ctypes.create_string_buffer(_LONGEST_STATUS_BYTES)
    file = libc.open(f"/proc/self/task/{native_id}/status".encode(), os.O_RDONLY | os.O_CLOEXEC)
    if file < 0:
        return None
    libc.read(file, text, ctypes.c_size_t(_LONGEST_STATUS_BYTES - 1))
    libc.close(file)
    found = _RUNNABLE.search(text.value)
    return int(found[1]) if found else None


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
