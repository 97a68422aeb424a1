"""Keeping our threads from using up a job's `ulimit -v`."""

from __future__ import annotations

import ctypes
import os
import sys

_M_ARENA_MAX = -8
# With more room than this, the arenas of a dozen threads are under a tenth of it.
_AMPLE_BYTES = 8 << 30


def spare() -> None:
    """Call it before starting a thread. glibc sets 64 MB of addresses aside for each one that
    allocates, which counts against that limit, unless it is told to have threads share."""
    if sys.platform != "linux" or "MALLOC_ARENA_MAX" in os.environ:
        return
    import resource

    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit_bytes == resource.RLIM_INFINITY:
        return
    import psutil

    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and limit_bytes - psutil.Process().memory_info().vms < _AMPLE_BYTES:
        mallopt(_M_ARENA_MAX, 1)
