"""A comparison of two runs in a terminal."""

from __future__ import annotations

from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from perfkit.analysis.words import counted, duration, figure
from perfkit.output.rows import plain_value
from perfkit.output.screen import Tidy, encodable, table, text

Fields = dict[str, Any]

# A phase's change is coloured from this share of a step up; less is what any two runs differ by.
_NOTABLE_SHARE = 0.02
_LEAST_MS = 0.005


def print_comparison(result: Fields, console: Console) -> None:
    result = encodable(result, console)
    for name, side in (("A", result["a"]), ("B", result["b"])):
        what = f"attempt {side['attempt']}, {counted(side['steps'], 'steady step')}"
        console.print(text(f"{name}: {side['path']} ({what})"), soft_wrap=True)
    sections: list[RenderableType] = [_verdict(result)]
    if result["phases"]:
        sections.append(_phases(result))
    changes = [_changes(key, result[key]) for key in ("settings", "environment") if result[key]]
    sections += changes or [text("Settings and environment are the same.")]
    if result["notes"]:
        sections.append(Group(*(text(note, "dim") for note in result["notes"])))
    if gate := result["gate"]:
        verdict, style = ("Passed", "green") if gate["passed"] else ("Failed", "bold red")
        limit = f"{gate['max_slowdown_percent']:g}%"
        change = f"time a step changed by {result['change_percent']:+,.2f}%"
        sections.append(text(f"{verdict}: {change}, and may rise by {limit}.", style))
    console.print(Tidy(Group(*(item for section in sections for item in (Text(), section)))))


def _verdict(result: Fields) -> Text:
    percent = result["change_percent"]
    if percent is None:
        return text("Time a step cannot be compared.", "bold")
    before, after = (duration(result[side]["ms_a_step"] / 1e3) for side in "ab")
    how = f"{abs(percent):,.1f}% {'more' if percent > 0 else 'less'} time than"
    how = "as long as" if abs(percent) < 0.05 else how
    clock = result["clock"]
    return text(
        f"A step of B takes {how} one of A: {after} against {before} ({clock} clock).", "bold"
    )


def _phases(result: Fields) -> Table:
    a, b = result["a"], result["b"]
    rows = table("ms a step", "A", "B", "change", "%")

    def add(name: str, before: float, after: float, percent: float | None, style: str) -> None:
        change = _signed(after - before, 2), "new" if percent is None else _signed(percent, 1)
        rows.add_row(name, f"{before:,.2f}", f"{after:,.2f}", *change, style=style)

    for row in result["phases"]:
        if max(row["a_ms"], row["b_ms"]) >= _LEAST_MS:
            notable = abs(row["change_ms"]) >= _NOTABLE_SHARE * a["ms_a_step"]
            style = ("red" if row["change_ms"] > 0 else "green") * notable
            add(row["phase"], row["a_ms"], row["b_ms"], row["change_percent"], style)
    add("total", a["ms_a_step"], b["ms_a_step"], result["change_percent"], "bold")
    if (before := a["samples_per_s"]) and (after := b["samples_per_s"]):
        rows.add_row()
        percent = _signed((after / before - 1) * 100, 1)
        rows.add_row("samples/s", figure(before), figure(after), "", percent)
    return rows


def _signed(value: float, digits: int) -> str:
    return f"{value:+,.{digits}f}" if round(value, digits) else f"{0:.{digits}f}"


def _changes(heading: str, changes: list[Fields]) -> Table:
    rows = table(heading)
    for side in "AB":
        rows.add_column(side, overflow="fold")
    for change in changes:
        rows.add_row(text(change["name"]), *(text(plain_value(change[side])) for side in "ab"))
    return rows
