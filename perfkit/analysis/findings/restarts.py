"""What a job has lost by being interrupted, and how often it should save."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from perfkit.analysis import goodput
from perfkit.analysis.findings.finding import Advice, Finding
from perfkit.analysis.goodput import Attempt
from perfkit.analysis.summary_types import Evidence
from perfkit.analysis.words import counted, duration, listed

_LEAST_S, _LEAST_SHARE = 1.0, 0.05
# What a scheduler's signal is raised as. Any other error may be a bug that was then mended.
_PREEMPTIONS = ("SIGTERMException", "SystemExit", "SignalException")
# The loss is flat around the best interval: within this ratio of it, it is at most 8% more.
_NEAR_ENOUGH = 1.5
_UNRECORDED = "A kill loses the record's last steps, so some downtime may be repeated steps too."


def find(job: list[Attempt]) -> list[Finding]:
    breaks = [(before, after) for before, after in pairwise(job) if _is_a_restart(before, after)]
    parts_s = {
        "repeating steps": sum(before.lost_s["repeated_steps"] for before, _ in breaks),
        "starting again": sum(a.lost_s["startup"] + a.lost_s["restoring"] for _, a in breaks),
        "downtime": sum(before.lost_s["downtime"] for before, _ in breaks),
    }
    lost_s, whole = sum(parts_s.values()), goodput.describe(job)
    if whole is None or lost_s < max(_LEAST_S, _LEAST_SHARE * whole["total_s"]):
        return []
    repeated = sum(before.repeated_steps or 0 for before, _ in breaks)
    names = {"repeating steps": f"repeating {counted(repeated, 'step')}"}
    costs = [
        f"{duration(seconds)} to {names.get(name, name)}"
        for name, seconds in sorted(parts_s.items(), key=lambda item: -item[1])
        if seconds >= _LEAST_SHARE * lost_s
    ]
    times = {1: "once", 2: "twice"}.get(len(breaks), f"{len(breaks)} times")
    share = lost_s / whole["total_s"]
    finding = Finding(
        cause="restarts",
        ranks=[],
        message=f"the job was interrupted {times}, and lost {share:.0%} of its time: "
        + listed(costs),
        aside=_UNRECORDED * any(before.record.status == "incomplete" for before, _ in breaks),
        advice=_advice(job, len(breaks)),
        evidence={"restarts": len(breaks), "repeated_steps": repeated, "share": share},
        lost_s=lost_s,
        speedup=1 / (1 - share) if share < 1 else None,
    )
    return [finding]


def _is_a_restart(before: Attempt, after: Attempt) -> bool:
    if before.record.status == "finished":
        return False
    return before.error is None or before.error in _PREEMPTIONS or after.first_step > 0


def _advice(job: list[Attempt], failures: int) -> Advice:
    """Young's interval: the root of twice the cost of a save times the time between failures."""
    saves_s = [seconds for attempt in job for seconds in attempt.saves_s()]
    step_s = goodput.usual_step_s(job)
    apart_s = sum(attempt.ended_s - attempt.began_s for attempt in job) / failures
    if not saves_s or not step_s:
        return Advice(
            f"It trained for {duration(apart_s)} for each failure, and no checkpoint was seen. "
            "Save far more often than that, and resume from the latest."
        )
    save_s = float(np.median(saves_s))
    steps = max(int(float(f"{math.sqrt(2 * save_s * apart_s) / step_s:.2g}")), 1)
    header = job[-1].record.header
    if last_step := header.get("last_step"):  # A save at the very end guards against nothing.
        steps = min(steps, max(last_step // 2, 1))
    evidence: Evidence = {"save_s": save_s, "between_failures_s": apart_s, "interval_steps": steps}
    basis = f"A save takes {duration(save_s)}, and it trained {duration(apart_s)} for each failure"
    setting = header.get("setting_names", {}).get("checkpoint_steps")
    now = header.get("intervals", {}).get("checkpoint")
    if (
        now
        and now["setting"] == setting
        and 1 / _NEAR_ENOUGH <= now["value"] / steps <= _NEAR_ENOUGH
    ):
        text = f"{basis}, so `{setting}={now['value']}` is about right. Shorten the start instead."
        return Advice(text, None, evidence)
    text = f"{basis}: save every {counted(steps, 'step')}"
    if not setting:
        return Advice(f"{text}.", None, evidence)
    return Advice(
        f"{text}, with `{setting}={steps}`.", {"setting": setting, "value": steps}, evidence
    )
