"""What a rank's record says beside its steps: timers, load, and being stuck."""

from __future__ import annotations

from typing import Any

from perfkit.runs.durations import summarise_timer
from perfkit.runs.record import RankRecord


def timers(record: RankRecord) -> dict[str, dict[str, Any]]:
    return {
        name: summarise_timer(clocks) for name, clocks in record.timers.items() if "host" in clocks
    }


def load(record: RankRecord, name: str) -> float | None:
    """One of the `load` lines' totals for each second of the run, such as idle cores."""
    lines = [line for line in record.of_kind("load") if name in line]
    seconds = sum(line["seconds"] for line in lines)
    return sum(line[name] for line in lines) / seconds if seconds else None


def stuck_state(record: RankRecord) -> dict[str, Any] | None:
    """The rank's last word on being stuck, unless it has moved on since."""
    stuck = record.of_kind("stuck")
    if not stuck or record.status == "finished":
        return None
    moved = record.of_kind("moved")
    return None if moved and moved[-1]["spell"] >= stuck[-1]["spell"] else stuck[-1]
