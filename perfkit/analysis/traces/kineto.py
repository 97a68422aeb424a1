"""Reads a Kineto trace (`torch.profiler`'s JSON, plain or gzipped) one event at a time."""

from __future__ import annotations

import gzip
import re
import zlib
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ijson
import numpy as np

from perfkit.analysis.traces.intervals import Ints
from perfkit.analysis.traces.model import COPY, OnRead, Trace, column, kernel_kind, to_ns
from perfkit.errors import PerfKitError

# Categories in lower case. The second of each pair is the spelling before torch 1.13.
_COPIES = {"gpu_memcpy", "memcpy", "gpu_memset", "memset"}
_HOST_OPS = {"cpu_op", "operator"}
_LAUNCHES = {"cuda_runtime", "runtime", "cuda_driver", "xpu_runtime", "xpu_driver"}
_STEP_NAME = re.compile(r"ProfilerStep ?#(\d+)")
_RANK_KEY = b'"distributedInfo"'
_GZIP_MAGIC = b"\x1f\x8b"
# The keys before `traceEvents` describe devices and process groups, and fit in this with ease.
_HEAD_BYTES = 1 << 20


def looks_like_trace(path: Path) -> bool:
    """Tells a trace from the other JSON files in a folder."""
    if ".trace.json" in path.name:
        return True
    with _opened(path, lambda _: None) as source:
        return b'"traceEvents"' in source.read(_HEAD_BYTES)


def read_kineto(path: Path, on_read: OnRead) -> Trace:
    events = _Events(Trace(path, lists_copies=True))
    with _opened(path, on_read) as source:
        count = 0
        for event in ijson.items(source, "traceEvents.item"):
            count += 1
            try:
                events.take(event)
            except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
                raise PerfKitError(f"{path}: event {count} is not a valid trace event") from error
    if not count:
        raise PerfKitError(f"{path} is not a Kineto trace: it has no traceEvents")
    trace = events.finish()
    if source.states_rank:
        # The key is nearly always at the top, so this second reading ends at once.
        with _opened(path, lambda _: None) as source:
            rank = next(ijson.items(source, "distributedInfo.rank"), None)
        trace.rank = rank if isinstance(rank, int) else None
    return trace


class _Events:
    """Keeps the few numbers of each event that the summary needs."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._kernel_ids = array("q")
        self._launch_ids = array("q")
        self._launches_ns = array("q")
        self._devices: set[Any] = set()

    def take(self, event: dict[str, Any]) -> None:
        if event.get("ph") != "X":
            return
        category, name = event.get("cat", "").lower(), str(event.get("name", ""))
        trace = self._trace
        if category == "kernel" or category in _COPIES:
            start_ns = to_ns(event["ts"])
            kind = kernel_kind(name) if category == "kernel" else COPY
            trace.add(name, kind, start_ns, start_ns + to_ns(event["dur"]))
            self._kernel_ids.append(event.get("args", {}).get("correlation", -1))
            if kind != COPY:
                self._devices.add(event.get("pid"))
        elif category in _LAUNCHES:
            if (launch_id := event.get("args", {}).get("correlation")) is not None:
                self._launch_ids.append(launch_id)
                self._launches_ns.append(to_ns(event["ts"]))
        elif category == "user_annotation" or category in _HOST_OPS:
            duration_ns = to_ns(event["dur"])
            if step := _STEP_NAME.fullmatch(name):
                start_ns = to_ns(event["ts"])
                trace.host_steps[int(step[1])] = (start_ns, start_ns + duration_ns)
            else:
                (trace.host_ops if category in _HOST_OPS else trace.ranges).add(name, duration_ns)

    def finish(self) -> Trace:
        self._trace.assign_steps(self._launch_times_ns())
        if len(self._devices) > 1:
            self._trace.notes.append(
                f"kernels ran on {len(self._devices)} devices, which are counted as one"
            )
        return self._trace

    def _launch_times_ns(self) -> Ints:
        """A kernel whose launch is not in the trace counts as launched when it started."""
        starts, wanted = column(self._trace.starts), column(self._kernel_ids)
        if not self._launch_ids:
            return starts
        ids = column(self._launch_ids)
        order = np.argsort(ids, kind="stable")
        nearest = order[np.minimum(np.searchsorted(ids[order], wanted), len(ids) - 1)]
        return np.where(ids[nearest] == wanted, column(self._launches_ns)[nearest], starts)


class _Source:
    """The JSON text of a file. Reports progress, and notices whether a rank is stated."""

    def __init__(self, file: Any, on_read: OnRead) -> None:
        self._file, self._on_read = file, on_read
        self._text = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file
        self._tail = b""
        self.states_rank = False

    def read(self, size: int) -> bytes:
        chunk: bytes = self._text.read(size)
        if not self.states_rank:
            self.states_rank = _RANK_KEY in self._tail + chunk
            self._tail = chunk[-len(_RANK_KEY) :]
        self._on_read(self._file.tell())
        return chunk


@contextmanager
def _opened(path: Path, on_read: OnRead) -> Iterator[_Source]:
    try:
        with path.open("rb") as file:
            yield _Source(file, on_read)
    except (ijson.JSONError, EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        detail = error.args[0] if isinstance(error.args[0], str) else "invalid text"
        raise PerfKitError(
            f"{path} is truncated or is not a JSON trace ({detail.splitlines()[0].strip()})"
        ) from error
