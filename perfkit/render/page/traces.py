"""Summaries of a run's traces, for the page. Reading one can take minutes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from perfkit.analysis.summary_types import Summary
from perfkit.analysis.traces import analyze_traces, garbage
from perfkit.analysis.traces.result import (
    TracedRank,
)
from perfkit.analysis.words import counted
from perfkit.core.text import printable
from perfkit.render.page.tables import Table
from perfkit.render.page.trace_tables import trace_tables
from perfkit.runs.record import Run
from perfkit.runs.source import is_url

# A job that traces every rank may hold a thousand of them, and nobody reads that many here.
_MOST_TRACES = 8


@dataclass
class TraceSection:
    title: str
    notes: list[str]
    #: None if the trace was not read.
    figures: TracedRank | None = None

    @property
    def tables(self) -> list[Table]:
        return trace_tables(self.figures) if self.figures else []


def summarise_traces(
    summary: Summary, run: Run, progress: Callable[[float, float], None]
) -> list[TraceSection]:
    windows = summary["traces"]
    # The first rank of each window comes before the second of any.
    places = [(i, name) for window in windows for i, name in enumerate(window["paths"])]
    names = [name for _, name in sorted(places, key=lambda place: place[0])]
    if names and is_url(summary["path"]):
        return [_left_out(names, "Traces are read only from a disk: copy the folder first.")]
    entries: list[TraceSection] = []
    collections = garbage.recorded(run)
    for name in names[:_MOST_TRACES]:
        entries += _summarise(Path(summary["path"]), name, collections, progress)
    if rest := names[_MOST_TRACES:]:
        entries.append(_left_out(rest, "`perfkit analyze` reads them all."))
    return entries


def _summarise(
    run: Path, name: str, collections: garbage.Collections, progress: Callable[[float, float], None]
) -> list[TraceSection]:
    try:
        result = analyze_traces(run / name, progress, collections=collections)
    except ValueError as error:  # A PerfKitError, or a path with a null byte in it.
        return [_skipped(name, str(error))]
    ranks = [
        TraceSection(name, [printable(" ".join(entry["verdict"])), *entry["notes"]], entry)
        for entry in result["ranks"][:_MOST_TRACES]
    ]
    return ranks + [_skipped(Path(e["path"]).name, e["reason"]) for e in result["skipped"]]


def _skipped(name: str, why: str) -> TraceSection:
    return TraceSection(printable(f"{name} (skipped)"), [printable(f"Not summarised: {why}.")])


def _left_out(names: list[str], why: str) -> TraceSection:
    return TraceSection(f"{counted(len(names), 'trace')} not summarised", [why])
