"""What a rank's record says beside its steps: timers, gauges, load, and being stuck."""

from __future__ import annotations

from typing import Literal

import numpy as np

from perfkit.analysis.summary_types import GaugeFigures
from perfkit.runs.durations import TimerFigures, summarise_timer
from perfkit.runs.gauges import gauge_named
from perfkit.runs.lines import BetweenCellsLine, HostPeakLine, LoadLine, MovedLine, StuckLine
from perfkit.runs.record import RankRecord, Run

_LoadTotal = Literal["idle_core_s", "queued_s", "process_cpu_s", "throttled_s"]


def timers(record: RankRecord) -> dict[str, TimerFigures]:
    return {
        name: summarise_timer(clocks) for name, clocks in record.timers.items() if "host" in clocks
    }


def gauges(run: Run) -> dict[str, GaugeFigures]:
    """Over the samples of every rank."""
    figures: dict[str, GaugeFigures] = {}
    for name in {name: None for record in run.ranks for name in record.gauges}:
        records = [record for record in run.ranks if name in record.gauges]
        values = np.concatenate([record.gauges[name].values for record in records])
        gauge = gauge_named(name, records[0].header)
        figures[name] = {
            "title": gauge.title,
            "unit": gauge.unit,
            "mean": float(values.mean()),
            "min": float(values.min()),
            "max": float(values.max()),
        }
    return figures


def peak_memory_bytes(record: RankRecord) -> dict[str, int]:
    peaks = {name: int(sizes.max()) for name, (_, sizes) in record.memory.items()}
    for line in record.lines_of(HostPeakLine):
        peaks["host"] = max(peaks.get("host", 0), line["bytes"])
    return peaks


def host_peak_is_lower_bound(record: RankRecord) -> bool:
    """Whether only samples are known, between which the run may have used more."""
    lines = record.lines_of(HostPeakLine)
    return not lines or lines[-1]["is_lower_bound"]


def between_cells_s(record: RankRecord) -> float:
    return float(sum(line["seconds"] for line in record.lines_of(BetweenCellsLine)))


def load(record: RankRecord, name: _LoadTotal) -> float | None:
    """One of the `load` lines' totals for each second of the run, such as idle cores."""
    lines = [line for line in record.lines_of(LoadLine) if name in line]
    seconds = sum(line["seconds"] for line in lines)
    return sum(line[name] for line in lines) / seconds if seconds else None


def stuck_state(record: RankRecord) -> StuckLine | None:
    """The rank's last line on being stuck, unless it has moved on since."""
    stuck = record.lines_of(StuckLine)
    if not stuck or record.status == "finished":
        return None
    moved = record.lines_of(MovedLine)
    return None if moved and moved[-1]["spell"] >= stuck[-1]["spell"] else stuck[-1]
