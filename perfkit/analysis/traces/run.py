"""The traces of a perfkit run: those that its latest attempt wrote down, wherever they went."""

from __future__ import annotations

from pathlib import Path

from perfkit.analysis.trace_windows import describe_trace_windows
from perfkit.analysis.traces.find import Sources, find_traces
from perfkit.core.errors import PerfKitError
from perfkit.runs.layout import latest_attempt
from perfkit.runs.lines import TraceLine
from perfkit.runs.record import Run


def is_run(path: Path) -> bool:
    """A folder of runs counts: it stands for the newest, as in every other command."""
    return path.is_dir() and any(map(latest_attempt, (path, *filter(Path.is_dir, path.iterdir()))))


def find_in_run(run: Run) -> tuple[list[Sources], list[str]]:
    """The traces, and a note on each that is missing or holds less than was asked for."""
    path = Path(run.path)
    found: list[Sources] = []
    notes = []
    for window in describe_trace_windows(
        {rank.rank: rank.lines_of(TraceLine) for rank in run.ranks}
    ):
        end = window["end"]
        if not window["paths"] or (end and window["steps_captured"] < end - window["start"]):
            ranks = ", ".join(map(str, window["ranks"]))
            notes.append(
                f"trace window at step {window['start']}, rank {ranks}: {window['message']}"
            )
        for name in window["paths"]:
            if (path / name).exists():
                found += find_traces(path / name)
            else:
                notes.append(f"{path / name} is not there: it was moved, or is on another host")
    # Traces that the user's own profiler put in the folder stand in when the run took none.
    if not found and len(run.attempts) == 1:
        found = list(find_traces(path))
    if not found:
        why = notes[0] if notes else "set `trace`, or use `perfkit trace` while the job runs"
        which = f" in attempt {run.attempt}" if len(run.attempts) > 1 else ""
        raise PerfKitError(f"{path} has no trace{which}: {why}")
    return found, notes
