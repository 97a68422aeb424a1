"""The report in a terminal."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from perfkit.analysis.words import counted, duration, figure, size
from perfkit.job import TOPICS
from perfkit.output import rows
from perfkit.output.bandwidth import render_bandwidth
from perfkit.output.rows import Summary
from perfkit.output.screen import Tidy, encodable, grid, table, text
from perfkit.text import printable

_MOST_FINDINGS = 5
_MOST_TIMERS = 12
_MOST_COUNTERS = 8
_MOST_EVENTS = 3
_MOST_NOTES = 12
_USUAL_WIDTH = 80
_BAR_WIDTH = 20
# Names get this much before the bars get any room. Longer ones fold.
_NAME_WIDTH = 28
_ROW_STYLES = {"detail": "dim", "total": "bold"}


def render_report(
    summary: Summary, topics: Collection[str] = TOPICS, width: int = _USUAL_WIDTH
) -> RenderableType:
    sections: list[list[RenderableType]] = [[heading(summary)]]
    has_steps = "steps" in topics and summary["steps"]
    findings = [
        finding
        for finding in summary["findings"]
        if "steps" in topics
        or finding["cause"] == "hang"
        or ("dataloader" in topics and finding["cause"] == "data")
    ]
    if findings:
        sections.append([_findings(findings)])
    elif has_steps:
        verdict = rows.verdict(summary)
        sections.append([text(verdict, "green" * (verdict == rows.HEALTHY))])
    facts: list[tuple[str, str]] = []
    if has_steps:
        sections.append([_phases(summary, width)])
        facts += _step_facts(summary)
    if "dataloader" in topics and summary["dataloader"]:
        facts.append(("fetch", rows.describe_fetches(summary["dataloader"])))
    if "traces" in topics:
        facts += [("trace", _trace(window)) for window in summary["traces"]]
    if facts:
        sections.append([grid(facts)])
    timed = next((rank for rank in summary["ranks"] if rank["timers"]), None)
    if "steps" in topics and timed:
        sections.append([_timers(timed)])
    if "bandwidth" in topics and summary["bandwidth"]:
        rate = summary["h2d_gb_per_s"]
        sections.append(
            [render_bandwidth(summary["bandwidth"], run_h2d_gb_per_s=rate, largest_only=True)]
        )
    if notes := summary["notes"]:
        style = "dim" if summary["steps"] else ""  # With no steps, the notes are the report.
        shown = [text(note, style) for note in notes[:_MOST_NOTES]]
        sections.append([*shown, *_more(len(notes) - _MOST_NOTES)])
    return Tidy(Group(*(item for section in sections for item in (*section, Text()))))


def print_report(summary: Summary, console: Console, topics: Collection[str] = TOPICS) -> None:
    console.print(render_report(encodable(summary, console), topics, console.width))
    print_line(location(summary), console)


def print_line(line: str, console: Console) -> None:
    """For paths, which a narrow terminal must not break."""
    console.print(encodable(printable(line), console), soft_wrap=True)


def location(summary: Summary) -> str:
    attempts = summary["attempts"]
    which = f" (attempt {summary['attempt']} of {attempts[-1]})" if len(attempts) > 1 else ""
    return printable(f"Run folder: {summary['path']}{which}")


def heading(summary: Summary) -> Text:
    words = ", ".join([rows.status(summary), *rows.extent(summary)])
    return Text.assemble(("perfkit: ", "bold"), text(words))


def _more(count: int) -> list[Text]:
    return [text(f"and {count:,} more, with --json", "dim")] if count > 0 else []


def _findings(findings: list[Summary]) -> Table:
    result = Table.grid(padding=(0, 1))
    result.add_column(no_wrap=True, overflow="crop")
    result.add_column(overflow="fold")
    for number, finding in enumerate(findings[:_MOST_FINDINGS], 1):
        style = "bold red" if finding["cause"] == "hang" else "bold"
        result.add_row(text(f"{number}.", style), text(finding["message"], style))
        result.add_row("", text(finding["advice"]))
    for line in _more(len(findings) - _MOST_FINDINGS):
        result.add_row("", line)
    return result


def _phases(summary: Summary, width: int) -> Table:
    phases = rows.phase_rows(summary)
    headings = [
        "phase",
        "ms a step",
        *["on host"] * bool(summary["host_steady"]),
        "total s",
        "share",
    ]
    cells = [
        [
            "  " * (row.kind == "detail") + row.name,
            *row.ms,
            f"{row.seconds:,.2f}",
            f"{row.share:.1%}",
        ]
        for row in phases
    ]
    name_width, *widths = (
        max(map(len, column)) + 2 for column in zip(headings, *cells, strict=True)
    )
    bar_width = min(_BAR_WIDTH, width - min(name_width, _NAME_WIDTH) - sum(widths))
    has_bars = bar_width >= _BAR_WIDTH // 4
    result = table(*headings, *[""] * has_bars)
    for row, (name, *figures) in zip(phases, cells, strict=True):
        length = round(min(max(row.share, 0), 1) * bar_width) * (row.kind == "phase")
        bars = [Text("=" * length, style="cyan")] * has_bars
        result.add_row(text(name), *figures, *bars, style=_ROW_STYLES.get(row.kind))
    return result


def _step_facts(summary: Summary) -> Iterator[tuple[str, str]]:
    step_ms, rates, ranks = summary["step_ms"], summary["throughput"], summary["ranks"]
    if step_ms["p50"] is not None:
        yield "step", ", ".join(f"{k} {duration(step_ms[k] / 1e3)}" for k in ("p50", "p95", "max"))
    speeds = [
        f"{figure(rates[f'{unit}_per_s'])} {unit}/s"
        for unit in ("samples", "tokens")
        if rates[f"{unit}_per_s"]
    ]
    if rates["mfu"]:
        speeds.append(f"MFU {rates['mfu']:.1%}")
    if speeds:
        yield "throughput", ", ".join(speeds)
    if peaks := rows.peak_memory_bytes(summary):
        yield "peak memory", ", ".join(f"{size(n)} {place}" for place, n in peaks.items())
    counters = list(ranks[0]["counters"].items())
    for name, total in counters[:_MOST_COUNTERS]:
        rate = ranks[0]["counters_per_s"][name]
        amount = f"{total:,}" if isinstance(total, int) else figure(total)
        on = f" on rank {ranks[0]['rank']}" * (summary["world_size"] > 1)
        yield (
            "counter",
            f"{name}: {amount}{f' ({figure(rate)}/s in steady steps)' if rate else ''}{on}",
        )
    yield from (("", line.plain) for line in _more(len(counters) - _MOST_COUNTERS))
    if events := sorted(summary["events"], key=lambda event: -event["excess_ms"]):
        named = [
            f"step {e['step']} ({rows.describe_event(e, len(ranks))})"
            for e in events[:_MOST_EVENTS]
        ]
        more = f", and {counted(len(events) - _MOST_EVENTS, 'other')}" * (
            len(events) > _MOST_EVENTS
        )
        yield "long steps", ", ".join(named) + more


def _trace(window: Summary) -> str:
    paths = window["paths"]
    more = f" and {len(paths) - 1} more" * (len(paths) > 1)
    return str(window["message"]) + (f": {paths[0]}{more}" if paths else "")


def _timers(rank: Summary) -> Table:
    result = table(f"timer (rank {rank['rank']})", "count", "total s", "p50 ms", "p95 ms")
    timers = sorted(rank["timers"].items(), key=lambda item: -item[1]["total_s"])
    for name, timer in timers[:_MOST_TIMERS]:
        percentiles = (f"{timer[key] * 1e3:,.2f}" for key in ("p50_s", "p95_s"))
        result.add_row(text(name), f"{timer['count']:,}", f"{timer['total_s']:,.2f}", *percentiles)
    for line in _more(len(timers) - _MOST_TIMERS):
        result.add_row(line)
    return result
