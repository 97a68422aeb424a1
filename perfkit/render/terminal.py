"""The report in a terminal. A usual one fits 30 lines, and the full one has the rest."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from perfkit.analysis.summary_types import (
    FindingEntry,
    HotLine,
    RankSummary,
    Summary,
    TraceWindowEntry,
)
from perfkit.analysis.words import counted, figure
from perfkit.core.job import TOPICS
from perfkit.core.text import printable
from perfkit.render import brief, collectives, device, focus, loader_workers, rows, whole_job, work
from perfkit.render.bandwidth import render_bandwidth
from perfkit.render.brief import Details
from perfkit.render.screen import Tidy, encodable, grid, table, text
from perfkit.render.verdict import verdict

Section = list[RenderableType]

# One screen, of which the run folder and the page take two lines.
_MOST_LINES, _LINES_OF_PATHS = 30, 2
_MOST_FINDINGS = 3
# Smaller phases, and those beyond the longest few, share one row.
_LEAST_PHASE_SHARE, _MOST_PHASES = 0.01, 4
_MOST_TIMERS, _MOST_TIMERS_IN_FULL = 4, 60
_MOST_COUNTERS = 8
_MOST_GAUGES = 4
_MOST_EVENTS = 3
_MOST_NOTES = 12
_BAR_WIDTH = 20
# Names get this much before the bars get any room. Longer ones fold.
_NAME_WIDTH = 28
_FATAL = ("hang", "out_of_memory")
_ROW_STYLES = {"detail": "dim", "total": "bold"}


def render_report(
    summary: Summary, console: Console, topics: Collection[str] = TOPICS, *, full: bool = False
) -> RenderableType:
    """Unless `full`, hot lines and facts are shown only as far as there is room for them."""
    has_steps = "steps" in topics and bool(summary["steps"])
    above: list[Section] = [[heading(summary)]]
    if findings := _findings_on(summary, topics):
        above.append([_findings(findings, len(findings) if full else _MOST_FINDINGS)])
    elif has_steps:
        headline, sentences = verdict(summary)
        above.append([text(headline, "bold"), *map(text, sentences)])
    if has_steps:
        above.append([_phases(summary, console.width, full=full)])
    details = Details(work.leading_lines(summary) * has_steps, _facts(summary, topics, full=full))
    below = list(_closing_sections(summary, topics, full=full))
    if full or not has_steps:
        return _joined([*above, *_detail_sections(summary, details), *below])

    def height(sections: list[Section]) -> int:
        return len(console.render_lines(_joined(sections), pad=False))

    pointer = text("`perfkit report --full` shows the rest.", "dim")
    room = _MOST_LINES - _LINES_OF_PATHS - height([*above, *below]) - 1
    details = brief.fitted(
        summary, topics, details, lambda some: height(_detail_sections(summary, some)) <= room
    )
    return Group(_joined([*above, *_detail_sections(summary, details), *below]), Tidy(pointer))


def _joined(sections: list[Section]) -> RenderableType:
    return Tidy(Group(*(item for section in sections for item in (*section, Text()))))


def _facts(summary: Summary, topics: Collection[str], *, full: bool) -> list[tuple[str, str]]:
    has_steps = "steps" in topics and summary["steps"]
    facts: list[tuple[str, str]] = []
    if has_steps:
        facts += _step_facts(summary, with_model=full or focus.is_on_the_model(summary))
    if "steps" in topics:
        facts += whole_job.facts(summary)
    if "dataloader" in topics and (full or not has_steps or focus.is_on_loading(summary)):
        if summary["dataloader"]:
            facts.append(("fetch", rows.describe_fetches(summary["dataloader"])))
        if summary["workers"]:
            facts += loader_workers.facts(summary["workers"])
    if "traces" in topics:
        facts += [("trace", _trace(window)) for window in summary["traces"]]
    return facts


def _detail_sections(summary: Summary, details: Details) -> list[Section]:
    sections: list[Section] = []
    if details.hot_lines:
        sections.append([_hot_lines(summary, details.hot_lines)])
    if details.facts:
        sections.append([grid(details.facts)])
    return sections


def _closing_sections(
    summary: Summary, topics: Collection[str], *, full: bool
) -> Iterator[Section]:
    timed = next((rank for rank in summary["ranks"] if rank["timers"]), None)
    if "steps" in topics and timed:
        yield [_timers(timed, full=full)]
    if "bandwidth" in topics and summary["bandwidth"]:
        rate = summary["h2d_gb_per_s"]
        yield [render_bandwidth(summary["bandwidth"], run_h2d_gb_per_s=rate, largest_only=True)]
    if notes := summary["notes"]:
        style = "dim" if summary["steps"] else ""  # With no steps, the notes are the report.
        shown = [text(note, style) for note in notes[:_MOST_NOTES]]
        yield [*shown, *_more(len(notes) - _MOST_NOTES)]


def _findings_on(summary: Summary, topics: Collection[str]) -> list[FindingEntry]:
    return [
        finding
        for finding in summary["findings"]
        if "steps" in topics
        or finding["cause"] in _FATAL
        or ("dataloader" in topics and finding["cause"] == "data")
    ]


def print_report(
    summary: Summary, console: Console, topics: Collection[str] = TOPICS, *, full: bool = False
) -> None:
    shown = encodable(summary, console)
    report = render_report(shown, console, topics, full=full)
    console.print(report)
    is_too_tall = (
        console.is_terminal
        and len(console.render_lines(report)) > console.height - _LINES_OF_PATHS - 1
    )
    if is_too_tall and (findings := _findings_on(shown, topics)):  # The top has scrolled away.
        console.print(Tidy(_findings(findings[:1], 1)))
        console.print()
    print_line(location(summary), console)


def print_line(line: str, console: Console) -> None:
    """For paths, which a narrow terminal must not break."""
    console.print(encodable(printable(line), console), soft_wrap=True)


def location(summary: Summary) -> str:
    attempts = summary["attempts"]
    which = f" (attempt {summary['attempt']} of {attempts[-1]})" if len(attempts) > 1 else ""
    return printable(f"Run folder: {summary['path']}{which}")


def heading(summary: Summary) -> Text:
    words = ", ".join([rows.status(summary), *rows.extent(summary), *whole_job.time_left(summary)])
    return Text.assemble(("perfkit: ", "bold"), text(words))


def _more(count: int, flag: str = "--json") -> list[Text]:
    return [text(f"and {count:,} more, with {flag}", "dim")] if count > 0 else []


def _findings(findings: list[FindingEntry], most: int) -> Table:
    result = Table.grid(padding=(0, 1))
    result.add_column(no_wrap=True, overflow="crop")
    result.add_column(overflow="fold")
    for number, finding in enumerate(findings[:most], 1):
        style = "bold red" if finding["cause"] in _FATAL else "bold"
        result.add_row(text(f"{number}.", style), text(finding["message"], style))
        result.add_row("", text(finding["advice"]))
    for line in _more(len(findings) - most, "--full"):
        result.add_row("", line)
    return result


def _phases(summary: Summary, width: int, *, full: bool) -> Table:
    limits = () if full else (_LEAST_PHASE_SHARE, _MOST_PHASES)
    phases = rows.phase_rows(summary, *limits)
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


def _hot_lines(summary: Summary, lines: list[HotLine]) -> Table:
    """Samples share out the host's time, whichever clock the phases are on."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    result.add_column("hot lines", no_wrap=True, overflow="crop")
    result.add_column("on host" if summary["host_steady"] else "share", justify="right")
    result.add_column(overflow="fold")
    above = None
    for row in lines:
        line = text(row["where"])
        if row["function"]:
            line += text(f" > {row['function']}", "dim")
        if row["in_worker"]:
            line += text(" (in a worker)", "dim")
        result.add_row(row["phase"] * (row["phase"] != above), f"{row['share']:.0%}", line)
        above = row["phase"]
    return result


def _step_facts(summary: Summary, *, with_model: bool) -> Iterator[tuple[str, str]]:
    ranks = summary["ranks"]
    if percentiles := rows.step_percentiles(summary):
        yield "step", ", ".join(f"{name} {time}" for name, time in percentiles.items())
    described = {
        "throughput": ", ".join(work.speeds(summary)),
        "device": device.describe(summary["device"]) if summary["device"] else "",
        "syncs": device.describe_syncs(summary["device"]) if summary["device"] else "",
        "collectives": collectives.describe(summary),
    }
    if with_model:
        described["model"] = work.describe_model(summary)
        described["heaviest"] = work.describe_heaviest(summary)
        described["set-up"] = work.describe_setup(summary)
    yield from ((name, words) for name, words in described.items() if words)
    if peaks := rows.describe_peak_memory(summary):
        yield "peak memory", peaks
    gauges = list(rows.other_gauges(summary).items())
    for name, gauge in gauges[:_MOST_GAUGES]:
        mean, most = (rows.gauge_value(v, gauge["unit"]) for v in (gauge["mean"], gauge["max"]))
        yield "gauge", f"{name}: mean {mean}, max {most}"
    yield from (("", line.plain) for line in _more(len(gauges) - _MOST_GAUGES))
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


def _trace(window: TraceWindowEntry) -> str:
    paths = window["paths"]
    more = f" and {len(paths) - 1} more" * (len(paths) > 1)
    return window["message"] + (f": {paths[0]}{more}" if paths else "")


def _timers(rank: RankSummary, *, full: bool) -> Table:
    most, flag = (_MOST_TIMERS_IN_FULL, "--json") if full else (_MOST_TIMERS, "--full")
    result = table(f"timer (rank {rank['rank']})", "count", "total s", "p50 ms", "p95 ms")
    timers = sorted(rank["timers"].items(), key=lambda item: -item[1]["total_s"])
    for name, timer in timers[:most]:
        percentiles = (f"{seconds * 1e3:,.2f}" for seconds in (timer["p50_s"], timer["p95_s"]))
        result.add_row(text(name), f"{timer['count']:,}", f"{timer['total_s']:,.2f}", *percentiles)
    for line in _more(len(timers) - most, flag):
        result.add_row(line)
    return result
