"""A summary of traces, for the terminal."""

from __future__ import annotations

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from perfkit.text import printable

_STEP_COLUMNS = {
    "compute_us": "Compute",
    "exposed_comm_us": "Exposed\ncomm",
    "overlapped_comm_us": "Overlapped\ncomm",
    "exposed_copy_us": "Exposed\ncopies",
    "idle_us": "Idle",
    "idle_before_us": "Idle\nbefore",
    "host_us": "Host",
}
# A window that runs to the end of training may hold thousands of steps.
_MAX_STEP_ROWS = 40
# The width of a table of names, less the names.
_FIGURES_WIDTH = 26


def print_traces(summary: dict[str, Any], console: Console) -> None:
    for note in summary["notes"]:
        console.print(printable(note), style="yellow", soft_wrap=True)
    for rank in summary["ranks"]:
        title = "Rank not stated" if rank["rank"] is None else f"Rank {rank['rank']}"
        console.print(title, style="bold")
        for path in rank["traces"]:
            console.print(printable(path), style="dim", soft_wrap=True)
        for note in rank["notes"]:
            console.print(printable(note), style="yellow", soft_wrap=True)
        if rank["steps"]:
            console.print(_steps_table(rank["steps"]))
        lists = {"Top kernels": rank["top_kernels"]}
        if not rank["top_kernels"]:
            lists = {
                "Named ranges, with their children": rank["top_ranges"],
                "Top host operators, with their children": rank["top_host_ops"],
            }
        for heading, entries in lists.items():
            if entries:
                console.print(_names_table(heading, entries, console.width - _FIGURES_WIDTH))


def _steps_table(steps: list[dict[str, Any]]) -> Table:
    keys = [key for key in _STEP_COLUMNS if any(row[key] is not None for row in steps)]
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True)
    table.add_column("Step (ms)")
    for key in keys:
        table.add_column(_STEP_COLUMNS[key], justify="right", overflow="fold")
    for row in steps[:_MAX_STEP_ROWS]:
        label = "no step" if row["step"] is None else str(row["step"])
        table.add_row(label, *(_milliseconds(row[key]) for key in keys))
    if len(steps) > _MAX_STEP_ROWS:
        table.caption = f"{len(steps) - _MAX_STEP_ROWS} more in --json"
    return table


def _names_table(heading: str, entries: list[dict[str, Any]], name_width: int) -> Table:
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True)
    table.add_column(heading, no_wrap=True, max_width=max(name_width, 10))
    table.add_column("Calls", justify="right")
    table.add_column("Total ms", justify="right")
    for entry in entries:
        name = printable(entry["name"].removeprefix("void "))
        table.add_row(name, f"{entry['count']:,}", _milliseconds(entry["total_us"]))
    return table


def _milliseconds(microseconds: float | None) -> str:
    return "-" if microseconds is None else f"{microseconds / 1000:,.3f}"
