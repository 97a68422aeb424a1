"""The report in a terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from perfkit.analysis.findings import LEAST_STEPS
from perfkit.analysis.words import counted, duration, figure, name_ranks, size
from perfkit.job import TOPICS
from perfkit.output.bandwidth import render_bandwidth
from perfkit.output.text import printable

Summary = dict[str, Any]

_MOST_FINDINGS = 5
_MOST_TIMERS = 12
_MOST_EVENTS = 3
_BAR_WIDTH = 20
# A phase gets a row, and a callback or logger a row of its own, from these shares up.
_LEAST_SHARE = 0.0005
_LEAST_DETAIL_SHARE = 0.01
_STATUS = {"incomplete": "still running, or killed"}


def render_report(summary: Summary, topics: Collection[str] = TOPICS) -> RenderableType:
    sections: list[list[RenderableType]] = [[_heading(summary)]]
    findings = [
        finding
        for finding in summary["findings"]
        if "steps" in topics
        or finding["cause"] == "hang"
        or ("dataloader" in topics and finding["cause"] == "data")
    ]
    if findings:
        sections.append([_findings(findings)])
    elif "steps" in topics and summary["steps"]:
        sections.append([_verdict(summary)])
    facts: list[tuple[str, str]] = []
    if "steps" in topics and summary["steps"]:
        sections.append([_phases(summary)])
        facts += _step_facts(summary)
    if "dataloader" in topics and summary["dataloader"]:
        facts.append(("fetch", _fetches(summary["dataloader"])))
    if "traces" in topics:
        facts += [("trace", _trace(window)) for window in summary["traces"]]
    if facts:
        sections.append([_grid(facts)])
    if "steps" in topics and summary["ranks"][0]["timers"]:
        sections.append([_timers(summary["ranks"][0])])
    if "bandwidth" in topics and summary["bandwidth"]:
        rate = summary["h2d_gb_per_s"]
        sections.append(
            [render_bandwidth(summary["bandwidth"], run_h2d_gb_per_s=rate, largest_only=True)]
        )
    if summary["notes"]:
        sections.append([_text(note, "dim") for note in summary["notes"]])
    return Group(*(item for section in sections for item in (*section, Text())))


def location(summary: Summary) -> str:
    """The run folder on one line, which a narrow terminal must not break."""
    attempts = summary["attempts"]
    which = f" (attempt {summary['attempt']} of {len(attempts)})" if len(attempts) > 1 else ""
    return printable(f"Run folder: {summary['path']}{which}")


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def _heading(summary: Summary) -> Text:
    status = _STATUS.get(summary["status"]) or str(summary["status"])
    failed = [rank for rank in summary["ranks"] if rank["error"]]
    if failed:
        on = f" on {name_ranks([r['rank'] for r in failed])}" if summary["world_size"] > 1 else ""
        status += f" ({failed[0]['error']}{on})"
    parts = [status]
    if summary["steps"]:
        steps = f"{counted(summary['steps'], 'step')} in {duration(summary['wall_s'])}"
        parts.append(
            steps + (f" from step {summary['first_step']:,}" * bool(summary["first_step"]))
        )
    device = str(summary["environment"].get("device")).partition(":")[0]
    parts += [f"{counted(summary['world_size'], 'rank')} on {device}", f"{summary['clock']} clock"]
    return Text.assemble(("perfkit: ", "bold"), _text(", ".join(parts)))


def _verdict(summary: Summary) -> Text:
    if summary["steady"]["steps"] < LEAST_STEPS:
        return _text(f"Too few steps to judge: findings need {LEAST_STEPS} after the warm-up.")
    return _text("This run looks healthy: no phase or rank costs more than it should.", "green")


def _findings(findings: list[Summary]) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for number, finding in enumerate(findings[:_MOST_FINDINGS], 1):
        style = "bold red" if finding["cause"] == "hang" else "bold"
        table.add_row(_text(f"{number}.", style), _text(finding["message"], style))
        table.add_row("", _text(finding["advice"]))
    if len(findings) > _MOST_FINDINGS:
        table.add_row("", _text(f"and {len(findings) - _MOST_FINDINGS} more, with --json", "dim"))
    return table


def _table(first: str, *others: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column(first, overflow="fold")
    for heading in others:
        table.add_column(heading, justify="right" if heading else "left", no_wrap=True)
    return table


def _phases(summary: Summary) -> Table:
    """The mean rank's wall time. The rows add up to the total."""
    steady, host = summary["steady"], summary["host_steady"]
    apart = {"warm-up": summary["warm_up"], "traced": summary["traced"]}
    total_s = sum(steady["phases_s"].values()) + sum(span["wall_s"] for span in apart.values())
    table = _table("phase", "ms a step", *["on host"] * bool(host), "total s", "share", "")

    def add(name: str, seconds: float, phase: str | None = None, style: str = "") -> None:
        per_step = [
            _ms(figures["phases_s"][phase], figures["steps"]) if phase else ""
            for figures in (steady, host)
            if figures
        ]
        share = seconds / total_s if total_s else 0.0
        bar = Text("=" * round(share * _BAR_WIDTH) if phase else "", style="cyan")
        table.add_row(_text(name), *per_step, f"{seconds:,.2f}", f"{share:.1%}", bar, style=style)

    for phase, seconds in sorted(steady["phases_s"].items(), key=lambda item: -item[1]):
        if max(seconds, host["phases_s"][phase] if host else 0) > _LEAST_SHARE * total_s:
            add(phase, seconds, phase)
            for owner, owner_s in _details(summary, phase):
                if owner_s >= _LEAST_DETAIL_SHARE * total_s:
                    add(f"  {owner}", owner_s, style="dim")
    for name, span in apart.items():
        if span["steps"]:
            add(f"{name} ({counted(span['steps'], 'step')})", span["wall_s"])
    totals = [_ms(sum(f["phases_s"].values()), f["steps"]) for f in (steady, host) if f]
    table.add_row("total", *totals, f"{total_s:,.2f}", "100.0%", "", style="bold")
    return table


def _ms(seconds: float, steps: int) -> str:
    return f"{seconds * 1e3 / steps:,.2f}" if steps else ""


def _details(summary: Summary, phase: str) -> list[tuple[str, float]]:
    """A phase's steady time, shared out among its callbacks or loggers."""
    key = {"callbacks": "callbacks_s", "logging": "loggers_s"}.get(phase)
    owners: Counter[str] = Counter()
    for rank in summary["ranks"] if key else ():
        owners.update(rank[key])
    whole_s = sum(rank["phases_s"][phase] for rank in summary["ranks"])
    steady_s = summary["steady"]["phases_s"][phase]
    return [(owner, steady_s * seconds / whole_s) for owner, seconds in owners.most_common()]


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
    peaks = {
        place: max(rank["peak_memory_bytes"].get(key, 0) for rank in ranks)
        for place, key in (("host", "host"), ("device", "device_peak"))
    }
    if any(peaks.values()):
        yield "peak memory", ", ".join(f"{size(n)} {place}" for place, n in peaks.items() if n)
    for name, total in ranks[0]["counters"].items():
        rate = ranks[0]["counters_per_s"][name]
        amount = f"{total:,}" if isinstance(total, int) else figure(total)
        on = " on rank 0" * (len(ranks) > 1)
        yield "counter", f"{name}: {amount}{f' ({figure(rate)}/s)' if rate else ''}{on}"
    if events := sorted(summary["events"], key=lambda event: -event["excess_ms"]):
        more = f", and {len(events) - _MOST_EVENTS} more" * (len(events) > _MOST_EVENTS)
        yield "long steps", ", ".join(_event(e, len(ranks)) for e in events[:_MOST_EVENTS]) + more


def _event(event: Summary, ranks: int) -> str:
    on = f" on rank {event['rank']}" if ranks > 1 and event["rank"] is not None else ""
    return f"{event['step']} ({duration(event['length_ms'] / 1e3)}, {event['cause']}{on})"


def _fetches(dataloader: Summary) -> str:
    ranks = dataloader["ranks"]
    means_ms = sorted(rank["mean_ms"] for rank in ranks)
    longest = duration(max((rank["max_ms"] for rank in ranks), default=0) / 1e3)
    slowest = f"mean {duration(dataloader['slowest_mean_ms'] / 1e3)}"
    if len(ranks) > 1:
        fastest = duration(means_ms[0] / 1e3)
        slowest += f" on rank {dataloader['slowest_rank']}, the slowest (fastest {fastest})"
    return f"{slowest}, max {longest}, on the host clock"


def _trace(window: Summary) -> str:
    paths = window["paths"]
    more = f" and {len(paths) - 1} more" * (len(paths) > 1)
    return str(window["message"]) + (f": {paths[0]}{more}" if paths else "")


def _grid(facts: list[tuple[str, str]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in facts:
        table.add_row(name, _text(value))
    return table


def _timers(rank: Summary) -> Table:
    table = _table(f"timer (rank {rank['rank']})", "count", "total s", "p50 ms", "p95 ms")
    timers = sorted(rank["timers"].items(), key=lambda item: -item[1]["total_s"])
    for name, timer in timers[:_MOST_TIMERS]:
        percentiles = (f"{timer[key] * 1e3:,.2f}" for key in ("p50_s", "p95_s"))
        table.add_row(_text(name), f"{timer['count']:,}", f"{timer['total_s']:,.2f}", *percentiles)
    if len(timers) > _MOST_TIMERS:
        table.add_row(_text(f"and {len(timers) - _MOST_TIMERS} more, with --json", "dim"))
    return table


def print_report(summary: Summary, console: Console, topics: Collection[str] = TOPICS) -> None:
    console.print(render_report(summary, topics))
    console.print(location(summary), soft_wrap=True)
