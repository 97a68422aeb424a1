"""What is said of a run with no finding. That is not the same as its being fast."""

from __future__ import annotations

import shlex
from typing import NamedTuple

from perfkit.analysis.findings import LEAST_STEPS
from perfkit.analysis.summary_types import Summary
from perfkit.analysis.words import duration, listed
from perfkit.render import work

# The phases that are named take this much of the time together.
_MOST_OF_THE_TIME, _MOST_PHASES = 0.75, 3
_HEAVY_LINE_SHARE = _LONG_WARM_UP_SHARE = 0.2
_RECOMPUTED_SHARE = 0.1


class Verdict(NamedTuple):
    headline: str
    details: list[str]


def verdict(summary: Summary) -> Verdict:
    """For a run that has steps and no findings."""
    if summary["steady"]["steps"] < LEAST_STEPS:
        return Verdict(
            f"Too few steps to judge: findings need {LEAST_STEPS} after the warm-up.", []
        )
    if summary["missing_ranks"]:
        seen = "Nothing stands out on the ranks that left a record, but the cause may be elsewhere."
    elif summary["blind_spots"]:
        seen = f"No phase stands out, but {', and '.join(summary['blind_spots'])}."
    else:
        seen = "No known cause of slowness was found."
    details = [
        *_warm_up(summary),
        *_heaviest_line(summary),
        *_recomputation(summary),
        _efficiency(summary),
        f"Not checked: {'; '.join(summary['not_checked'])}.",
        f"Next: {_next_command(summary)}",
    ]
    return Verdict(f"{seen} {_what_takes_the_time(summary)}".strip(), details)


def _what_takes_the_time(summary: Summary) -> str:
    phases_s = summary["steady"]["phases_s"]
    if not (whole_s := sum(phases_s.values())):
        return ""
    named, covered = [], 0.0
    for phase in sorted(phases_s, key=lambda phase: -phases_s[phase])[:_MOST_PHASES]:
        if covered < _MOST_OF_THE_TIME:
            covered += (share := phases_s[phase] / whole_s)
            named.append(f"{phase} ({share:.0%})")
    return f"After warm-up, time goes to {listed(named)}."


def _warm_up(summary: Summary) -> list[str]:
    share = summary["warm_up"]["wall_s"] / (summary["wall_s"] or 1)
    compiling_s = summary["ranks"][0]["phases_s"]["compile"]
    of_it = f", and compiling took {duration(compiling_s)}" * bool(compiling_s)
    longest = next(iter(summary["warm_up_lines"]), None)
    if longest and longest["stage"] and not compiling_s:
        of_it = f", and {duration(longest['seconds'])} of it went to {longest['stage']}"
    return [f"The warm-up was {share:.0%} of the run{of_it}."] * (share >= _LONG_WARM_UP_SHARE)


def _heaviest_line(summary: Summary) -> list[str]:
    """Only where it is the line's own time: one that calls the model is no news."""
    own = (row for row in summary["hot_lines"] if not row["function"])
    if (row := next(own, None)) and row["share"] >= _HEAVY_LINE_SHARE and row["phase"] == "forward":
        return [f"{row['share']:.0%} of the run is in {row['where']} itself."]
    return []


def _recomputation(summary: Summary) -> list[str]:
    """It is no finding, since the job may need the memory that it saves."""
    if (share := summary["model"]["recomputed_share"] or 0) < _RECOMPUTED_SHARE:
        return []
    return [
        f"Activation (gradient) checkpointing adds {share:.0%} to the model's FLOPs: turn it off "
        "if the job fits in memory without it."
    ]


def _efficiency(summary: Summary) -> str:
    if not (efficiency := work.efficiency(summary)):
        return "The model's efficiency is not known: its FLOPs were not counted."
    unknown = " Set `peak_tflops` to see how near the device's peak that is."
    return f"The run does {efficiency}.{unknown * (not summary['throughput']['mfu'])}"


def _next_command(summary: Summary) -> str:
    folder = shlex.quote(summary["path"])
    if any(window["paths"] for window in summary["traces"]):
        return f"`perfkit analyze {folder}` shows the operators in this run's trace."
    if summary["status"] == "incomplete":
        return f"`perfkit trace {folder} --steps 3` captures the operators, if it is still running."
    return (
        "run it again with `PERFKIT='{trace: {start: 10, end: 13}}'`, or that `trace` in its "
        "settings. `perfkit analyze` on the new folder then shows the operators."
    )
