"""The sentences and table rows that the terminal report and the page have in common."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from perfkit.analysis.findings import LEAST_STEPS
from perfkit.analysis.words import counted, duration, name_ranks

Summary = dict[str, Any]

HEALTHY = "This run looks healthy: no phase or rank costs more than it should."
# A phase gets a row, and a callback or logger a row of its own, from these shares up.
_LEAST_SHARE = 0.0005
_LEAST_DETAIL_SHARE = 0.01


def status(summary: Summary) -> str:
    words = str(summary["status"])
    if words == "incomplete":
        hangs = any(finding["cause"] == "hang" for finding in summary["findings"])
        words = "hung" if hangs else "still running, or killed"
    if failed := [rank for rank in summary["ranks"] if rank["error"]]:
        on = f" on {name_ranks([r['rank'] for r in failed])}" if summary["world_size"] > 1 else ""
        words += f" ({failed[0]['error']}{on})"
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


def verdict(summary: Summary) -> str:
    """For a run that has steps and no findings."""
    if summary["steady"]["steps"] < LEAST_STEPS:
        return f"Too few steps to judge: findings need {LEAST_STEPS} after the warm-up."
    if summary["missing_ranks"]:
        return "Nothing stands out on the ranks that left a record, but the cause may be elsewhere."
    if summary["blind_spots"]:
        return f"No phase stands out, but {', and '.join(summary['blind_spots'])}."
    return HEALTHY


@dataclass
class PhaseRow:
    #: "phase", "detail" (a callback or logger of the phase above), "apart" or "total".
    kind: str
    name: str
    seconds: float
    share: float
    #: Milliseconds a step on the run's clock and, if that is the device's, on the host's.
    ms: list[str]


def phase_rows(summary: Summary) -> list[PhaseRow]:
    """The mean rank's wall time. Details aside, the rows add up to the total."""
    steady = summary["steady"]
    clocks = [figures for figures in (steady, summary["host_steady"]) if figures]
    apart = {"warm-up": summary["warm_up"], "traced": summary["traced"]}
    total_s = sum(steady["phases_s"].values()) + sum(span["wall_s"] for span in apart.values())
    rows = []

    def add(kind: str, name: str, seconds: float, by_clock_s: list[float]) -> None:
        ms = [
            f"{s * 1e3 / clock['steps']:,.2f}" if clock["steps"] else ""
            for s, clock in zip(by_clock_s, clocks, strict=False)
        ]
        share = seconds / total_s if total_s > 0 else 0.0
        rows.append(PhaseRow(kind, name, seconds, share, ms + [""] * (len(clocks) - len(ms))))

    for phase, seconds in sorted(steady["phases_s"].items(), key=lambda item: -item[1]):
        by_clock_s = [clock["phases_s"][phase] for clock in clocks]
        if max(by_clock_s) > _LEAST_SHARE * total_s:
            add("phase", phase, seconds, by_clock_s)
            for owner, owner_s in _details(summary, phase):
                if owner_s >= _LEAST_DETAIL_SHARE * total_s:
                    add("detail", owner, owner_s, [owner_s])
    for name, span in apart.items():
        if span["steps"]:
            add("apart", f"{name} ({counted(span['steps'], 'step')})", span["wall_s"], [])
    add("total", "total", total_s, [sum(clock["phases_s"].values()) for clock in clocks])
    return rows


def _details(summary: Summary, phase: str) -> list[tuple[str, float]]:
    """A phase's steady time, shared out among its callbacks or loggers."""
    key = {"callbacks": "callbacks_s", "logging": "loggers_s"}.get(phase)
    whole_s = sum(rank["phases_s"][phase] for rank in summary["ranks"])
    owners: Counter[str] = Counter()
    for rank in summary["ranks"] if key and whole_s else ():
        owners.update(rank[key])
    steady_s = summary["steady"]["phases_s"][phase]
    return [(owner, steady_s * seconds / whole_s) for owner, seconds in owners.most_common()]


def peak_memory_bytes(summary: Summary) -> dict[str, int]:
    peaks = {
        place: max(rank["peak_memory_bytes"].get(key, 0) for rank in summary["ranks"])
        for place, key in (("device", "device_peak"), ("host", "host"))
    }
    return {place: size_bytes for place, size_bytes in peaks.items() if size_bytes}


def describe_event(event: Summary, ranks: int) -> str:
    on = f" on rank {event['rank']}" if ranks > 1 and event["rank"] is not None else ""
    return f"{duration(event['length_ms'] / 1e3)}, {event['cause']}{on}"


def describe_fetches(dataloader: Summary) -> str:
    ranks = dataloader["ranks"]
    longest = duration(max((rank["max_ms"] for rank in ranks), default=0) / 1e3)
    slowest = f"mean {duration(dataloader['slowest_mean_ms'] / 1e3)}"
    if len(ranks) > 1:
        fastest = duration(min(rank["mean_ms"] for rank in ranks) / 1e3)
        slowest += f" on rank {dataloader['slowest_rank']}, the slowest (fastest {fastest})"
    return f"{slowest}, max {longest}, on the host clock"


def plain_value(value: Any) -> str:
    """A setting as a user would write it."""
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
