"""The memory that workers hold alone. Their resident size counts what they share with us too."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

IS_OFFERED = sys.platform == "linux"

_FIELDS = re.compile(rb"Private_Dirty:\s*(\d+).*?Anonymous:\s*(\d+)", re.S)
_SHARED = re.compile(rb"Pss_Shmem:\s*(\d+)")
# A reading walks the worker's pages, some 20 ms a gigabyte, and meanwhile the worker cannot map
# memory. So reading takes at most this share of the time, at first and in a long run.
_FIRST_SHARE, _LATER_SHARE, _FIRST_FOR_S = 0.05, 0.002, 10.0
# A worker that has grown by less since its last reading is left alone for several times as long.
_GROWN_BYTES, _BACK_OFF = 8e6, 4
_SHORTEST_PERIOD_S, _SHARE_OF_AGE, _LONGEST_PERIOD_S = 0.4, 0.05, 300.0
_LATEST_FIRST_READING_S = 10.0


@dataclass
class Reading:
    private_bytes: int
    #: All its memory that is no file's, shared or not. A page that is copied does not add to this.
    anonymous_bytes: int


@dataclass
class _Watched:
    started_s: float
    due_s: float
    period_s: float = _SHORTEST_PERIOD_S
    private_bytes: int | None = None


def read(pid: int) -> Reading | None:
    """None if the process has ended."""
    with contextlib.suppress(OSError):
        text = Path(f"/proc/{pid}/smaps_rollup").read_bytes()
        if found := _FIELDS.search(text):
            private, anonymous = map(int, found.groups())
            # A batch that is on its way is in shared memory, though nobody else has mapped it yet.
            in_transit = int(shared[1]) if (shared := _SHARED.search(text)) else 0
            return Reading(1024 * max(private - in_transit, 0), 1024 * anonymous)
    return None


def shared_bytes() -> float:
    with contextlib.suppress(OSError):
        usage = os.statvfs("/dev/shm")
        return (usage.f_blocks - usage.f_bfree) * usage.f_frsize
    return float("nan")


class WorkersMemory:
    def __init__(
        self,
        reader: Callable[[int], Reading | None] = read,
        clock_s: Callable[[], float] = time.monotonic,
    ) -> None:
        self._read, self._clock_s = reader, clock_s
        self._watched: dict[int, _Watched] = {}
        self._started_s = self._rested_s = clock_s()

    def watch(self, pid: int) -> None:
        now_s = self._clock_s()
        first_in_s = min(_SHARE_OF_AGE * (now_s - self._started_s), _LATEST_FIRST_READING_S)
        self._watched.setdefault(
            pid, _Watched(now_s, now_s + max(first_in_s, _SHORTEST_PERIOD_S / 2))
        )

    def forget(self, pid: int) -> None:
        self._watched.pop(pid, None)

    @property
    def total_bytes(self) -> float:
        """One that is yet to be read counts as the mean of the rest. NaN if none is known."""
        known = [w.private_bytes for w in self._watched.values() if w.private_bytes is not None]
        return round(sum(known) * len(self._watched) / len(known)) if known else float("nan")

    def read_next(self) -> tuple[int, Reading] | None:
        """Of the worker that is longest overdue, if any is. With its pid."""
        start_s = self._clock_s()
        pid = min(self._watched, key=lambda pid: self._watched[pid].due_s, default=None)
        if pid is None or start_s < max(self._rested_s, self._watched[pid].due_s):
            return None
        reading, watched = self._read(pid), self._watched[pid]
        now_s = self._clock_s()
        share = max(
            _FIRST_SHARE * min(_FIRST_FOR_S / (now_s - self._started_s or 1), 1), _LATER_SHARE
        )
        self._rested_s = start_s + (now_s - start_s) / share
        if reading is None:
            self.forget(pid)
            return None
        has_grown = reading.private_bytes - (watched.private_bytes or 0) > _GROWN_BYTES
        by_age_s = max(_SHARE_OF_AGE * (now_s - watched.started_s), _SHORTEST_PERIOD_S)
        period_s = by_age_s if has_grown else max(_BACK_OFF * watched.period_s, by_age_s)
        watched.period_s = min(period_s, _LONGEST_PERIOD_S)
        watched.due_s, watched.private_bytes = now_s + watched.period_s, reading.private_bytes
        return pid, reading
