"""Summaries of profiler traces, made with neither torch nor CANN."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perfkit.analysis.traces.find import find_traces, read_trace
from perfkit.analysis.traces.model import Totals, Trace
from perfkit.analysis.traces.run import find_in_run, is_run
from perfkit.analysis.traces.summary import summarize_steps, top
from perfkit.errors import PerfKitError

__all__ = ["analyze_traces"]

Progress = Callable[[float, float], None]


def analyze_traces(
    path: str | Path, progress: Progress | None = None, *, attempt: int | None = None
) -> dict[str, Any]:
    """Summarize the traces at `path`, for each rank and step.

    `progress` is called with the bytes read so far and the bytes to read in all. Of a run
    folder, the latest attempt is read unless `attempt` names another.
    """
    try:
        paths, notes = _locate(Path(path).expanduser(), attempt)
        return {"ranks": _analyze(paths, progress or (lambda done, total: None)), "notes": notes}
    except OSError as error:
        raise PerfKitError(f"cannot read {error.filename or path}: {error.strerror}") from error


def _locate(path: Path, attempt: int | None) -> tuple[list[Path], list[str]]:
    if is_run(path):
        return find_in_run(path, attempt)
    if attempt is not None:
        raise PerfKitError(f"{path} is not a run folder, so it has no attempt {attempt}")
    if found := list(find_traces(path)):
        return found, []
    raise PerfKitError(
        f"no trace in {path}: expected Kineto .json or .json.gz files, or Ascend output folders"
    )


def _analyze(paths: list[Path], progress: Progress) -> list[dict[str, Any]]:
    sizes = [path.stat().st_size for path in paths]
    done_bytes, total_bytes = 0, sum(sizes)

    def on_read(read_bytes: int) -> None:
        progress(done_bytes + read_bytes, total_bytes)

    # Traces that state no rank may come from different processes, so they are kept apart.
    ranks: dict[int | Path, _Rank] = {}
    for path, size_bytes in zip(paths, sizes, strict=True):
        trace = read_trace(path, on_read)
        ranks.setdefault(path if trace.rank is None else trace.rank, _Rank(trace.rank)).add(trace)
        del trace  # Only one trace's columns are in memory at a time.
        done_bytes += size_bytes
        on_read(0)
    in_order = sorted(ranks.values(), key=lambda entry: (entry.rank is None, entry.rank or 0))
    return [entry.as_dict() for entry in in_order]


@dataclass
class _Rank:
    rank: int | None
    traces: list[str] = field(default_factory=list)
    steps: list[dict[str, Any]] = field(default_factory=list)
    kernels: Totals = field(default_factory=Totals)
    host_ops: Totals = field(default_factory=Totals)
    ranges: Totals = field(default_factory=Totals)
    notes: list[str] = field(default_factory=list)

    def add(self, trace: Trace) -> None:
        self.traces.append(str(trace.path))
        self.steps += summarize_steps(trace)
        self.kernels.merge(trace.kernels)
        self.host_ops.merge(trace.host_ops)
        self.ranges.merge(trace.ranges)
        notes = trace.notes if trace.notes or trace.kernels else ["no kernels in this trace"]
        self.notes += [f"{trace.path.name}: {note}" for note in notes]

    def as_dict(self) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "steps": sorted(self.steps, key=lambda row: (row["step"] is None, row["step"] or 0)),
            "top_kernels": top(self.kernels),
            "top_host_ops": top(self.host_ops),
            "top_ranges": top(self.ranges),
            "traces": self.traces,
            "notes": self.notes,
        }
