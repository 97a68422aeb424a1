"""Summaries of a run's traces, for the page. Reading one can take minutes."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from perfkit.analysis.traces import analyze_traces
from perfkit.analysis.words import counted
from perfkit.output.rows import Summary
from perfkit.runs.source import is_url

# A job that traces every rank may hold a thousand of them, and nobody reads that many here.
_MOST_TRACES = 8


def summarise_traces(
    summary: Summary, progress: Callable[[float, float], None]
) -> list[dict[str, Any]]:
    """Entries of `analyze_traces` with a title, or only a title and notes if there is none."""
    windows = summary["traces"]
    # The first rank of each window comes before the second of any.
    places = [(i, name) for window in windows for i, name in enumerate(window["paths"])]
    names = [name for _, name in sorted(places, key=lambda place: place[0])]
    if names and is_url(summary["path"]):
        return [_left_out(names, "Traces are read only from a disk: copy the folder first.")]
    entries: list[dict[str, Any]] = []
    for name in names[:_MOST_TRACES]:
        try:
            ranks = analyze_traces(Path(summary["path"]) / name, progress)["ranks"]
        except ValueError as error:  # A PerfKitError, or a path with a null byte in it.
            ranks = [{"notes": [f"Not summarised: {error}."]}]
        entries += [{**entry, "title": name} for entry in ranks[:_MOST_TRACES]]
    if rest := names[_MOST_TRACES:]:
        entries.append(_left_out(rest, "`perfkit analyze` reads them all."))
    return entries


def _left_out(names: list[str], why: str) -> dict[str, Any]:
    return {"title": f"{counted(len(names), 'trace')} not summarised", "notes": [why]}
