"""Summaries of profiler traces, made with neither torch nor CANN."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from perfkit.analysis.traces import breakdowns, garbage
from perfkit.analysis.traces.attribution import Attribution
from perfkit.analysis.traces.find import Sources, find_traces
from perfkit.analysis.traces.model import Totals, Trace
from perfkit.analysis.traces.reading import Progress, read_each
from perfkit.analysis.traces.result import TraceAnalysis, TracedRank, TracedStep
from perfkit.analysis.traces.run import find_in_run, is_run
from perfkit.analysis.traces.summary import summarize_steps, top
from perfkit.analysis.traces.verdict import verdict
from perfkit.core.errors import PerfKitError
from perfkit.runs.reader import read_run

__all__ = ["analyze_traces"]

# As many files as one line of error can name.
_MOST_NAMED = 3


def analyze_traces(
    path: str | Path,
    progress: Progress | None = None,
    *,
    attempt: int | None = None,
    collections: garbage.Collections | None = None,
) -> TraceAnalysis:
    """Summarize the traces at `path`, for each rank and step.

    `progress` is called with the bytes read so far and the bytes to read in all. Of a run
    folder, the latest attempt is read unless `attempt` names another. A file that cannot be
    read, or repeats another, is listed under `skipped`; it is an error only if none is left.
    `collections` are for a path that is no run folder, and so has no record of them.
    """
    try:
        found, notes, recorded = _locate(Path(path).expanduser(), attempt)
    except OSError as error:
        raise PerfKitError(f"cannot read {error.filename or path}: {error.strerror}") from error
    # Traces that state no rank may come from different processes, so they are kept apart.
    ranks: dict[int | Path, _Rank] = {}

    def take(trace: Trace) -> None:
        key = trace.path if trace.rank is None else trace.rank
        ranks.setdefault(key, _Rank(trace.rank)).add(trace, collections or recorded)

    skipped = read_each(found, take, progress or (lambda done, total: None))
    if not ranks:
        raise PerfKitError(_describe_failure(path, skipped))
    in_order = sorted(ranks.values(), key=lambda entry: (entry.rank is None, entry.rank or 0))
    return {"ranks": [entry.as_dict() for entry in in_order], "notes": notes, "skipped": skipped}


def _locate(
    path: Path, attempt: int | None
) -> tuple[list[Sources], list[str], garbage.Collections]:
    if is_run(path):
        run = read_run(path, attempt)
        return *find_in_run(run), garbage.recorded(run)
    if attempt is not None:
        raise PerfKitError(f"{path} is not a run folder, so it has no attempt {attempt}")
    if found := list(find_traces(path)):
        return found, [], {}
    raise PerfKitError(
        f"no trace in {path}: expected Kineto .json or .json.gz files, or Ascend output folders"
    )


def _describe_failure(path: str | Path, skipped: list[dict[str, str]]) -> str:
    # Hidden files come last: they are seldom the ones that the user meant.
    in_order = sorted(skipped, key=lambda entry: Path(entry["path"]).name.startswith("."))
    causes = [f"{entry['path']}: {entry['reason']}" for entry in in_order]
    if len(causes) == 1:
        return causes[0]
    rest = [f"and {len(causes) - _MOST_NAMED} more"] if len(causes) > _MOST_NAMED else []
    return f"no trace in {path} can be read: " + "; ".join(causes[:_MOST_NAMED] + rest)


@dataclass
class _Rank:
    rank: int | None
    traces: list[str] = field(default_factory=list)
    steps: list[TracedStep] = field(default_factory=list)
    kernels: Totals = field(default_factory=Totals)
    host_ops: Totals = field(default_factory=Totals)
    ranges: Totals = field(default_factory=Totals)
    times: Attribution = field(default_factory=Attribution)
    notes: list[str] = field(default_factory=list)
    unplaced_gc_ns: int = 0

    def add(self, trace: Trace, collections: garbage.Collections) -> None:
        self.unplaced_gc_ns += garbage.add_collections(trace, collections)
        self.traces.append(str(trace.path))
        self.steps += summarize_steps(trace)
        self.times.add(trace)
        self.kernels.merge(trace.kernels)
        self.host_ops.merge(trace.host_ops)
        self.ranges.merge(trace.ranges)
        notes = trace.notes if trace.notes or trace.kernels else ["no kernels in this trace"]
        self.notes += [f"{trace.path.name}: {note}" for note in notes]

    def as_dict(self) -> TracedRank:
        idle, host = breakdowns.device_idle(self.times), breakdowns.host_time(self.times)
        return {
            "rank": self.rank,
            "verdict": verdict(idle, host, self.unplaced_gc_ns / 1000),
            "device_idle": idle,
            "host_time": host,
            "steps": sorted(self.steps, key=lambda row: (row["step"] is None, row["step"] or 0)),
            "top_kernels": top(self.kernels),
            "top_host_ops": top(self.host_ops),
            "top_ranges": top(self.ranges),
            "ranges_by_self_time": breakdowns.ranges(self.times.range_self_ns, self.times.ranges),
            "ops_by_self_time": breakdowns.operators(self.times.on_host, self.times.operators),
            "ops_by_device_time": breakdowns.operators(self.times.on_device, self.times.operators),
            "traces": self.traces,
            "notes": self.notes,
        }
