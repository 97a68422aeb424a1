"""A summary of traces, for the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from perfkit.analysis.traces.result import (
    Cause,
    CauseRow,
    OperatorRow,
    StepTime,
    TraceAnalysis,
    TracedRank,
    TracedStep,
)
from perfkit.analysis.traces.verdict import leading_places
from perfkit.render.screen import Tidy, encodable, table, text

STEP_COLUMNS: dict[StepTime, str] = {
    "compute_us": "compute",
    "exposed_comm_us": "exposed comm",
    "overlapped_comm_us": "overlapped comm",
    "exposed_copy_us": "exposed copies",
    "idle_us": "idle",
    "idle_before_us": "idle before",
    "host_us": "host",
}
CAUSE_TITLES: dict[Cause, str] = {
    "loader": "host fetching a batch",
    "operator": "host in operators",
    "python": "host between operators",
    "gc": "host collecting garbage",
    "sync": "host in a sync",
    "copy": "host in a copy",
    "allocation": "host allocating",
    "queued": "next kernel queued",
    "unknown": "host not traced",
}
# With this many names in each table, the verdict is still near the end of the output.
_BRIEF_ROWS = 4
# A host's devices, or the steps of a usual trace window.
_BRIEF_RANKS = _BRIEF_STEPS = 8
# A window that runs to the end of training may hold thousands of steps.
_FULL_ROWS = 40
# A cause with less would be shown as 0%.
LEAST_CAUSE_SHARE = 0.005
# The width of a table of names, less the names.
_FIGURES_WIDTH = 30


def print_traces(summary: TraceAnalysis, console: Console, *, full: bool = False) -> None:
    """Unless `full`, only the rank whose device idled most is shown in detail."""
    summary = encodable(summary, console)
    ranks = sorted(summary["ranks"], key=_worst_first)
    shown = summary["ranks"] if full else ranks[:1]
    most_rows = _FULL_ROWS if full else _BRIEF_ROWS
    for rank in shown:
        sections = list(_sections(rank, most_rows, console.width - _FIGURES_WIDTH))
        if len(ranks) > len(shown):
            sections.insert(1, _ranks_table(ranks))
        console.print(Tidy(Group(*(item for section in sections for item in (section, Text())))))
        for path in rank["traces"]:
            console.print(text(path, "dim"), soft_wrap=True)
        if rank is not shown[-1]:
            console.print()
    notes = [
        *summary["notes"],
        *(note for rank in summary["ranks"] for note in rank["notes"]),
        *(f"Skipped {entry['path']}: {entry['reason']}" for entry in summary["skipped"]),
    ]
    for note in notes:
        console.print(text(note, "yellow"), soft_wrap=True)
    if not full:
        console.print(text("--full shows every rank, and more rows, shapes and stacks.", "dim"))


def _sections(rank: TracedRank, most_rows: int, name_width: int) -> Iterator[RenderableType]:
    headline, *reasons = rank["verdict"]
    yield Group(text(f"{_title(rank)}: {headline}", "bold"), *map(text, reasons))
    if idle := rank["device_idle"]:
        if idle["share"] >= LEAST_CAUSE_SHARE:
            yield _causes_table("device idle, while", idle["causes"])
    elif rank["host_time"]:
        yield _causes_table("time", rank["host_time"]["causes"])
    if rank["steps"]:
        yield _steps_table(rank["steps"], max(most_rows, _BRIEF_STEPS))
    if rank["top_kernels"]:
        rows = _names_table("kernel", name_width, "total ms")
        for kernel in rank["top_kernels"][:most_rows]:
            name = text(kernel["name"].removeprefix("void "))
            rows.add_row(name, f"{kernel['count']:,}", _milliseconds(kernel["total_us"]))
        yield rows
    is_full = most_rows == _FULL_ROWS
    if rank["ranges_by_self_time"]:
        rows = _names_table("range", name_width, "self ms", "total ms")
        for entry in rank["ranges_by_self_time"][:most_rows]:
            times = _milliseconds(entry["self_us"]), _milliseconds(entry["total_us"])
            rows.add_row(text(entry["name"]), f"{entry['count']:,}", *times)
        yield rows
    lists = {
        "self ms on device": rank["ops_by_device_time"],
        "self ms on host": rank["ops_by_self_time"],
    }
    for heading, operators in lists.items():
        if operators:
            yield _operators_table(heading, operators[:most_rows], name_width, is_full)


def _title(rank: TracedRank) -> str:
    return "Rank not stated" if rank["rank"] is None else f"Rank {rank['rank']}"


def _worst_first(rank: TracedRank) -> tuple[float, float]:
    """By idle time, or with no device, by the time that fetching took."""
    idle, host = rank["device_idle"], rank["host_time"]
    fetching = [
        row["share"] for row in (host["causes"] if host else []) if row["cause"] == "loader"
    ]
    return -idle["share"] if idle else 1.0, -sum(fetching)


def _ranks_table(ranks: list[TracedRank]) -> Table:
    rows = table("rank", "device idle", "largest part")
    for rank in ranks[:_BRIEF_RANKS]:
        idle = rank["device_idle"]
        time = idle or rank["host_time"]
        largest = CAUSE_TITLES[time["causes"][0]["cause"]] if time and time["causes"] else "-"
        name = Path(rank["traces"][0]).name if rank["rank"] is None else str(rank["rank"])
        rows.add_row(text(name), f"{idle['share']:.0%}" if idle else "-", largest)
    _count_the_rest(rows, ranks, _BRIEF_RANKS)
    return rows


def _causes_table(heading: str, causes: list[CauseRow]) -> Table:
    rows = table(heading, "ms", "of trace")
    rows.columns[0].no_wrap = True
    rows.add_column("of which", overflow="fold")
    for row in causes:
        if row["share"] >= LEAST_CAUSE_SHARE:
            figures = _milliseconds(row["us"]), f"{row['share']:.0%}"
            rows.add_row(
                CAUSE_TITLES[row["cause"]], *figures, text("".join(leading_places(row)[:1]))
            )
    return rows


def _steps_table(steps: list[TracedStep], most_rows: int) -> Table:
    keys = [key for key in STEP_COLUMNS if any(row[key] is not None for row in steps)]
    rows = table("step (ms)")
    for key in keys:
        rows.add_column(STEP_COLUMNS[key].replace(" ", "\n"), justify="right", overflow="fold")
    for row in steps[:most_rows]:
        label = "no step" if row["step"] is None else str(row["step"])
        rows.add_row(label, *(_milliseconds(row[key]) for key in keys))
    _count_the_rest(rows, steps, most_rows)
    return rows


def _count_the_rest(rows: Table, entries: Sequence[object], most_rows: int) -> None:
    if len(entries) > most_rows:
        rows.add_row(f"{len(entries) - most_rows:,} more", style="dim")


def _names_table(heading: str, name_width: int, *figures: str) -> Table:
    rows = table(heading, "calls", *figures)
    names = rows.columns[0]
    names.no_wrap, names.overflow, names.max_width = True, "ellipsis", max(name_width, 10)
    return rows


def _operators_table(
    heading: str, operators: list[OperatorRow], name_width: int, is_full: bool
) -> Table:
    rows = _names_table("operator", name_width, heading)
    if is_full:
        rows.columns[0].no_wrap, rows.columns[0].overflow = False, "fold"
    for entry in operators:
        rows.add_row(text(entry["name"]), f"{entry['count']:,}", _milliseconds(entry["self_us"]))
        shapes = [(part["name"], part["us"]) for part in entry["shapes"]]
        stacks = [(" < ".join(part["frames"]), part["us"]) for part in entry["stacks"]]
        for words, us in shapes + stacks if is_full else shapes[:1] + stacks[:1]:
            rows.add_row(text(f"  {words}"), "", _milliseconds(us), style="dim")
    return rows


def _milliseconds(microseconds: float | None) -> str:
    return "-" if microseconds is None else f"{microseconds / 1000:,.3f}"
