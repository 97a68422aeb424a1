"""An attempt's place in time, and the attempts before it."""

from __future__ import annotations

import socket
import time
from collections.abc import Iterator
from datetime import datetime

import psutil

from perfkit.core.errors import PerfKitError
from perfkit.runs.lines import BetweenCellsLine, StartLine
from perfkit.runs.reader import read_run
from perfkit.runs.record import RankRecord, Run
from perfkit.runs.source import open_source

# A live rank finishes a step, or says that it is stuck, far more often than this.
_SILENCE_OF_THE_GONE_S = 3_600.0


def began_s(record: RankRecord) -> float | None:
    """When wall time began, as a Unix time. An old record knows that only to a second."""
    if (start := record.last(StartLine)) and "at_s" in start:
        return start["at_s"]
    try:
        return datetime.strptime(record.header["started"], "%Y-%m-%dT%H:%M:%S%z").timestamp() + 0.5
    except (KeyError, ValueError):
        return None


def ended_s(record: RankRecord) -> float | None:
    """The last moment that the record has."""
    paused_s = sum(line["seconds"] for line in record.lines_of(BetweenCellsLine))
    began = began_s(record)
    return None if began is None else began + record.host.wall_s + paused_s


def earlier_records(run: Run) -> Iterator[tuple[int, RankRecord]]:
    """Each attempt before this one and its first rank's record, the latest first, on demand."""
    earlier = [attempt for attempt in reversed(run.attempts) if attempt < run.attempt]
    sizes, read_bytes = open_source(run.path).records if earlier else {}, 0
    for attempt in earlier:
        names = [name for name in sizes if name.attempt == attempt]
        if not (first := min(names, key=lambda name: name.rank, default=None)):
            continue
        read_bytes += sizes[first]
        if read_bytes > run.most_earlier_bytes:
            raise PerfKitError("they are too large to read here; `perfkit report` reads them")
        try:
            yield attempt, read_run(run.path, attempt, ranks={first.rank}).ranks[0]
        except PerfKitError:
            continue  # Its time is then a part of the downtime.


def was_killed(run: Run, record: RankRecord) -> bool:
    """Whether a record that has no end will get none."""
    if record.status != "incomplete":
        return False
    environment = record.header["environment"]
    is_here = environment.get("host") == socket.gethostname()
    is_gone = is_here and not psutil.pid_exists(environment.get("pid", 1))
    is_silent = time.time() - (ended_s(record) or time.time()) > _SILENCE_OF_THE_GONE_S
    has_failed = any(other.status == "failed" for other in run.ranks)
    return run.attempt < run.attempts[-1] or is_gone or has_failed or (is_silent and not is_here)
