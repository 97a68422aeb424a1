"""The sentences and table rows that the terminal report and the page have in common."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from perfkit.analysis.summary_types import Dataloader, GaugeFigures, LongStep, Summary
from perfkit.analysis.words import counted, duration, figure, name_ranks, ranks_by_value, size
from perfkit.core import device_gauges
from perfkit.core.gauge import MEMORY_PREFIX
from perfkit.render import loader_workers

# A phase gets a row, and a callback or logger a row of its own, from these shares up.
_LEAST_SHARE = 0.0005
_LEAST_DETAIL_SHARE = 0.01
_VALIDATION_PARTS: tuple[tuple[str, Literal["data_s", "model_s", "metrics_s"]], ...] = (
    ("its data", "data_s"),
    ("the model", "model_s"),
    ("metrics and the rest", "metrics_s"),
)


def status(summary: Summary) -> str:
    words = str(summary["status"])
    if words == "incomplete":
        causes = {finding["cause"] for finding in summary["findings"]}
        words = "hung" if "hang" in causes else "still running, or killed"
        words = "killed" if "out_of_memory" in causes else words
    if errors := {rank["rank"]: rank["error"] for rank in summary["ranks"] if rank["error"]}:
        failures = "; ".join(
            error + f" on {name_ranks(ranks)}" * (summary["world_size"] > 1)
            for error, ranks in ranks_by_value(errors).items()
        )
        words += f" ({failures})"
    return words


def extent(summary: Summary) -> list[str]:
    """How much ran, and on what."""
    parts = []
    if summary["steps"]:
        resumed = f" from step {summary['first_step']:,}" * bool(summary["first_step"])
        parts.append(
            f"{counted(summary['steps'], 'step')} in {duration(summary['wall_s'])}{resumed}"
        )
    device = summary["environment"].get("device", "").partition(":")[0]
    ranks = counted(summary["world_size"], "rank") + f" on {device}" * bool(device)
    return [*parts, ranks, f"{summary['clock']} clock"]


@dataclass
class PhaseRow:
    #: "phase", "detail" (a part of the phase above), "apart" or "total".
    kind: str
    name: str
    seconds: float
    share: float
    #: Milliseconds a step on the run's clock and, if that is the device's, on the host's.
    ms: list[str]


def phase_rows(
    summary: Summary, least_share: float = 0.0, most: int | None = None
) -> list[PhaseRow]:
    """The mean rank's wall time. Details aside, the rows add up to the total.

    Phases under `least_share` on both clocks share a row, if there are several. So do those
    beyond the `most` longest, unless a finding is about them.
    """
    steady = summary["steady"]
    clocks = [figures for figures in (steady, summary["host_steady"]) if figures]
    apart = {"warm-up": summary["warm_up"], _left_out(summary): summary["traced"]}
    total_s = sum(steady["phases_s"].values()) + sum(span["wall_s"] for span in apart.values())
    rows = []

    def add(kind: str, name: str, seconds: float, by_clock_s: list[float]) -> None:
        ms = [
            f"{s * 1e3 / clock['steps']:,.2f}" if clock["steps"] else ""
            for s, clock in zip(by_clock_s, clocks, strict=False)
        ]
        share = seconds / total_s if total_s > 0 else 0.0
        rows.append(PhaseRow(kind, name, seconds, share, ms + [""] * (len(clocks) - len(ms))))

    by_phase = {
        phase: [clock["phases_s"][phase] for clock in clocks]
        for phase in sorted(steady["phases_s"], key=lambda phase: -steady["phases_s"][phase])
    }
    by_phase = {phase: s for phase, s in by_phase.items() if max(s) > _LEAST_SHARE * total_s}
    longest = sorted(by_phase, key=lambda phase: -max(by_phase[phase]))[:most]
    named = {*longest, *(finding["cause"] for finding in summary["findings"])}
    small = [p for p, s in by_phase.items() if p not in named or max(s) < least_share * total_s]
    for phase, by_clock_s in by_phase.items():
        if phase not in small or len(small) == 1:
            add("phase", phase, by_clock_s[0], by_clock_s)
            for owner, owner_s in _details(summary, phase):
                if owner_s >= _LEAST_DETAIL_SHARE * total_s:
                    add("detail", owner, owner_s, [owner_s])
    if len(small) > 1:
        rest_s = [sum(each) for each in zip(*map(by_phase.__getitem__, small), strict=True)]
        add("phase", f"{len(small)} smaller phases", rest_s[0], rest_s)
    for name, span in apart.items():
        if span["steps"]:
            add("apart", f"{name} ({counted(span['steps'], 'step')})", span["wall_s"], [])
            if span["validation_s"] > _LEAST_DETAIL_SHARE * total_s:
                add("detail", "validation", span["validation_s"], [])
    add("total", "total", total_s, [sum(clock["phases_s"].values()) for clock in clocks])
    return rows


def _left_out(summary: Summary) -> str:
    if not summary["settings"].get("inspect"):
        return "traced"
    return "traced or inspected" if summary["traces"] else "inspected"


def _details(summary: Summary, phase: str) -> list[tuple[str, float]]:
    """A phase's steady time, shared out among its callbacks or loggers, or validation's parts."""
    if phase == "validation" and (parts := summary["validation"]):
        return [(name, parts[key]) for name, key in _VALIDATION_PARTS]
    whole_s = sum(rank["phases_s"][phase] for rank in summary["ranks"])
    owners: Counter[str] = Counter()
    for rank in summary["ranks"] if whole_s else ():
        owners.update(
            {"callbacks": rank["callbacks_s"], "logging": rank["loggers_s"]}.get(phase, {})
        )
    steady_s = summary["steady"]["phases_s"][phase]
    return [(owner, steady_s * seconds / whole_s) for owner, seconds in owners.most_common()]


def step_percentiles(summary: Summary) -> dict[str, str]:
    """Empty if there is no steady step."""
    step_ms = summary["step_ms"]
    shown = {"p50": step_ms["p50"], "p95": step_ms["p95"], "max": step_ms["max"]}
    return {name: duration(ms / 1e3) for name, ms in shown.items() if ms is not None}


def rates(summary: Summary) -> dict[str, float]:
    """Those that are known, by what they count."""
    throughput = summary["throughput"]
    by_unit = {"samples": throughput["samples_per_s"], "tokens": throughput["tokens_per_s"]}
    return {unit: rate for unit, rate in by_unit.items() if rate}


def peak_memory_bytes(summary: Summary) -> dict[str, int]:
    peaks = {
        place: max(rank["peak_memory_bytes"].get(key, 0) for rank in summary["ranks"])
        for place, key in (("device", "device_peak"), ("host", "host"))
    }
    return {place: size_bytes for place, size_bytes in peaks.items() if size_bytes}


def job_memory(summary: Summary) -> list[str]:
    """Empty where no cgroup limits it."""
    used = max(rank["peak_memory_bytes"].get("job", 0) for rank in summary["ranks"])
    limit = summary["environment"].get("memory_limit_bytes")
    return [f"{size(used)} of the job's limit of {size(limit)}"] if used and limit else []


def peak_caveat(summary: Summary, place: str) -> str:
    sampled = place == "host" and any(
        rank["host_peak_is_lower_bound"] for rank in summary["ranks"] if rank["peak_memory_bytes"]
    )
    return " (highest sample)" * sampled


def describe_peak_memory(summary: Summary) -> str:
    """Empty if none was recorded."""
    if not (peaks := peak_memory_bytes(summary)):
        return ""
    sizes = [f"{size(n)} {place}{peak_caveat(summary, place)}" for place, n in peaks.items()]
    sizes += loader_workers.memory(summary["workers"]) if summary["workers"] else []
    return ", ".join([*sizes, *job_memory(summary)])


def gauge_value(value: float, unit: str) -> str:
    if unit == "bytes":
        return f"-{size(-value)}" if value < 0 else size(value)
    return f"{figure(value) if 1 <= abs(value) < 1e9 else f'{value:.3g}'} {unit}".strip()


def other_gauges(summary: Summary) -> dict[str, GaugeFigures]:
    """Memory is shown by its peaks, and the device's gauges have a row of their own."""
    shown = {gauge.name for gauge in (*device_gauges.FROM_SENSORS, device_gauges.ALLOCATOR_RETRIES)}
    gauges = ((name, each) for name, each in summary["gauges"].items() if name not in shown)
    return {name: figures for name, figures in gauges if not name.startswith(MEMORY_PREFIX)}


def describe_event(event: LongStep, ranks: int) -> str:
    on = f" on rank {event['rank']}" if ranks > 1 and event["rank"] is not None else ""
    return f"{duration(event['length_ms'] / 1e3)}, {event['cause']}{on}"


def describe_fetches(dataloader: Dataloader) -> str:
    ranks = dataloader["ranks"]
    longest = duration(max((rank["max_ms"] for rank in ranks), default=0) / 1e3)
    slowest = f"mean {duration(dataloader['slowest_mean_ms'] / 1e3)}"
    if len(ranks) > 1:
        fastest = duration(min(rank["mean_ms"] for rank in ranks) / 1e3)
        slowest += f" on rank {dataloader['slowest_rank']}, the slowest (fastest {fastest})"
    return f"{slowest}, max {longest}, on the host clock"


def plain_value(value: object) -> str:
    """A setting as a user would write it."""
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
