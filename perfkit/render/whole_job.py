"""The words for start-up, goodput and the time left, which the terminal and the page share."""

from __future__ import annotations

from collections.abc import Iterator

from perfkit.analysis.summary_types import Summary
from perfkit.analysis.whole_job_types import Goodput, WarmUpRow
from perfkit.analysis.words import counted, duration
from perfkit.core import stages
from perfkit.runs.startup_row import StartupRow

_MOST_NAMED = 3
# Of start-up, of warm-up or of the job.
_NAMED_SHARE = 0.03
_LEAST_WARM_UP_S = 1.0
LOSS_TITLES = {"startup": "start-up", "repeated_steps": "repeated steps", "compile": "compiling"}


def facts(summary: Summary) -> Iterator[tuple[str, str]]:
    """A name and a line for each."""
    if summary["startup_s"]:
        yield "start-up", _startup(summary["startup_s"], summary["startup"])
    if (warm_up_s := summary["warm_up"]["wall_s"]) >= _LEAST_WARM_UP_S:
        rows = [row for row in summary["warm_up_lines"] if row["seconds"] >= warm_up_s / 10]
        parts = [f"{warm_up_place(row)} {duration(row['seconds'])}" for row in rows[:2]]
        yield "warm-up", duration(warm_up_s) + f": {', '.join(parts)}" * bool(parts)
    if (goodput := summary["goodput"]) and len(goodput["attempts"]) > 1:
        yield "goodput", describe_goodput(goodput)


def time_left(summary: Summary) -> list[str]:
    is_running = summary["status"] == "incomplete" and not any(
        finding["cause"] in ("hang", "out_of_memory") for finding in summary["findings"]
    )
    eta_s = summary["eta_s"]
    return [f"about {duration(eta_s)} left"] if is_running and eta_s else []


def _startup(whole_s: float, rows: list[StartupRow]) -> str:
    imports = [row for row in rows if row["kind"] == "imports"]
    parts = [(row["seconds"], place(row), "") for row in rows if row["kind"] == "code"]
    if imports:
        named = [row for row in imports if row["where"] != stages.OTHER_PACKAGES][:2]
        largest = ", ".join(f"{row['where']} {duration(row['seconds'])}" for row in named)
        parts.append((sum(r["seconds"] for r in imports), "imports", f" ({largest})" * bool(named)))
    if len(rows) == 1:
        return duration(whole_s)
    shown = [
        f"{name} {duration(seconds)}{detail}"
        for seconds, name, detail in sorted(parts, reverse=True)[:_MOST_NAMED]
        if seconds >= _NAMED_SHARE * whole_s
    ]
    return f"{duration(whole_s)}: {', '.join(shown)}"


def place(row: StartupRow) -> str:
    if row["stage"] in (None, stages.UNSEEN, stages.OWN, row["where"]):
        return row["where"]
    return f"{row['stage']} at {row['where']}"


def warm_up_place(row: WarmUpRow) -> str:
    return (row["stage"] or row["phase"]) + f" at {row['where']}" * bool(row["where"])


def describe_goodput(goodput: Goodput) -> str:
    total_s, steps = goodput["total_s"], goodput["repeated_steps"]
    titles = LOSS_TITLES | {"repeated_steps": counted(steps or 0, "repeated step")}
    losses = [
        f"{titles.get(kind, kind)} {seconds / total_s:.0%}"
        for kind, seconds in sorted(goodput["lost_s"].items(), key=lambda item: -item[1])
        if seconds >= _NAMED_SHARE / 3 * total_s
    ]
    attempts = counted(len(goodput["attempts"]), "attempt")
    unknown = "; repeated steps are not known" * (steps is None)
    lost = f"; lost to {', '.join(losses)}" * bool(losses)
    return f"{goodput['share']:.0%} of {duration(total_s)} in {attempts}{lost}{unknown}"
