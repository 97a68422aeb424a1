"""Reading a run again and again while it is written."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psutil

from perfkit.runs.layout import RecordName
from perfkit.runs.reader import read_run
from perfkit.runs.record import Run
from perfkit.runs.source import NoRecord, is_url, open_source

_POLL_S = 1.0
# Listing a bucket is a request that may be paid for.
_REMOTE_POLL_S = 5.0
# After an update we rest this many times as long as it took, so following takes a tenth of a core
# and of the disk's time at the most, however large the record.
_REST_RATIO = 9.0
# A live rank writes every 10 s or so even inside a long step, and a stuck one says so within
# `hang_after_s`. A process of this host that is gone needs less proof, but some: the reader may be
# in another container, whose process numbers differ.
_LEAST_SILENCE_S = 120.0
_SILENCE_OF_THE_GONE_S = 15.0
# Once one rank has ended, the others' last lines are moments away, or will never come.
_SILENCE_AFTER_AN_END_S = 15.0


@dataclass
class Update:
    #: None while there is nothing to read.
    run: Run | None
    #: What is waited for, or why following stopped although the run has no end.
    remark: str = ""


def follow(
    path: str,
    attempt: int | None = None,
    *,
    poll_s: float = _POLL_S,
    clock: Callable[[], float] = time.monotonic,
    sleep: Callable[[float], None] = time.sleep,
) -> Iterator[Update]:
    """Yield whenever the records have changed, until the run ends or its processes fall silent."""
    poll_s = max(poll_s, _REMOTE_POLL_S) if is_url(path) else poll_s
    seen: tuple[str, dict[RecordName, int]] | None = None
    run, waiting_for, changed_s = None, "", clock()
    while True:
        began_s = clock()
        try:
            source = open_source(path)
            sizes = {n: size for n, size in source.records.items() if attempt in (None, n.attempt)}
            if (source.path, sizes) != seen:
                run = read_run(source.path, attempt)
                seen, waiting_for, changed_s = (source.path, sizes), "", began_s
                yield Update(run)
        except NoRecord as error:
            if str(error) != waiting_for and run is None:
                waiting_for = str(error)
                yield Update(None, waiting_for)
        if run:
            ended = [record.status != "incomplete" for record in run.ranks]
            if all(ended) and len(ended) == run.world_size:
                return
            silent_s = began_s - changed_s
            if any(ended) and silent_s >= _SILENCE_AFTER_AN_END_S:
                return
            if silent_s >= _patience_s(run):
                yield Update(run, f"Nothing was written for {silent_s:.0f} s: the job seems gone.")
                return
        sleep(max(poll_s, _REST_RATIO * (clock() - began_s)))


def _patience_s(run: Run) -> float:
    here = socket.gethostname()
    environments = (record.header["environment"] for record in run.ranks)
    if all(e.get("host") == here and not psutil.pid_exists(e.get("pid", 1)) for e in environments):
        return _SILENCE_OF_THE_GONE_S
    hang_after_s: float = run.header["settings"].get("hang_after_s") or 0
    return max(1.5 * hang_after_s, _LEAST_SILENCE_S)
