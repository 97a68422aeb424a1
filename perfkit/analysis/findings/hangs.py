"""Telling the rank that hangs from the ranks that wait for it."""

from __future__ import annotations

from typing import Any

from perfkit.analysis.findings.finding import Finding
from perfkit.analysis.readings import stuck_state
from perfkit.analysis.words import duration, name_ranks
from perfkit.phases import SLOW_BY_NATURE
from perfkit.runs.record import RankRecord, Run

State = dict[str, Any]

# A live peer's watchdog speaks within moments of the first one's. This much later, it is silent.
_SILENT_RATIO = 1.25
_SEE_STACKS = "Every thread's stack is in the `stuck` lines of the rank's record."


def find(run: Run, notes: list[str]) -> list[Finding]:
    """At most one finding. A long wait that is not a hang is added to `notes`."""
    limit_s = run.header["settings"].get("hang_after_s") or 0
    states = {record.rank: state for record in run.ranks if (state := stuck_state(record))}
    hung = {rank: state for rank, state in states.items() if state["idle_s"] >= limit_s}
    if not hung:
        return []
    latest_s = max(state["step_s"] for state in states.values())
    # A live rank that finishes no step says so every half `hang_after_s`.
    alive = {rank: state for rank, state in states.items() if state["step_s"] >= latest_s - limit_s}

    for rank, state in alive.items():
        if rank not in hung or state["phase"] in SLOW_BY_NATURE:
            seconds = state["idle_s" if rank in hung else "step_s"]
            waiting = "; the other ranks wait for it" if set(hung) - {rank} else ""
            notes.append(
                f"Rank {rank} has been in {state['phase']} for {duration(seconds)}{waiting}."
            )
            return []
    if _may_be_over(hung):
        away = [rank for rank, state in hung.items() if state["phase"] == "other"]
        if waiting := _waiting(hung, away):
            state = hung[away[0]]
            at = f", at {state['where']}" if state.get("where") else ""
            notes.append(
                f"Rank {away[0]} has been outside the training loop for "
                f"{duration(state['idle_s'])}{at}{waiting}. "
                "Unless training is over, this is a hang."
            )
        return []

    reached = {r.rank: int(r.host.steps[-1]) + 1 if len(r.host.steps) else 0 for r in run.ranks}
    stuck_at = max(state["step"] for state in hung.values())
    # A rank that has finished more steps than the hung ones is not what they wait for.
    absent = [r for r in run.ranks if r.rank not in alive and reached[r.rank] <= stuck_at + 1]
    silent = [record.rank for record in absent if record.status == "incomplete"]
    if failed := [record for record in absent if record.status == "failed"]:
        return [_failed(failed, hung)]
    if silent and latest_s >= _SILENT_RATIO * limit_s:
        return [_silent(silent, hung)]
    dry = [r.rank for r in absent if r.status == "finished" and reached[r.rank] <= stuck_at]
    if dry := sorted(dry + _left_early(hung)):
        return [_out_of_data(dry, reached, hung)]
    unrecorded = set(range(run.world_size)) - set(reached)
    return [_stuck(hung, run.world_size, unheard=sorted({*silent, *unrecorded}))]


def _may_be_over(hung: dict[int, State]) -> bool:
    """In a script that does not say so: it is doing something else, and its peers may wait."""
    phases = {state["phase"] for state in hung.values()}
    return all(s.get("out_of_data") for s in hung.values()) and phases - {"comm"} == {"other"}


def _left_early(hung: dict[int, State]) -> list[int]:
    """The ranks that are out of data, unless the others are merely stuck in the same last step."""
    dry = {rank: state for rank, state in hung.items() if state.get("out_of_data")}
    others = [state for rank, state in hung.items() if rank not in dry]
    if not dry or not others:
        return []
    first = min(dry.values(), key=lambda state: state["step"])

    if "passes" in first and all(state.get("passes", 0) >= first["passes"] for state in others):
        return []  # They reached the end of the same pass, and have gone on to the next.

    def is_behind(state: State) -> bool:
        if state["step"] != first["step"]:
            return bool(state["step"] < first["step"])
        issued, first_issued = (s.get("collectives") or 0 for s in (state, first))
        return bool(state["phase"] != "comm" and issued < first_issued)

    return [] if any(map(is_behind, others)) else list(dry)


def _waiting(hung: dict[int, State], culprits: list[int]) -> str:
    others = [rank for rank in hung if rank not in culprits]
    if not others:
        return ""
    return f"; {name_ranks(others)} wait{'s' * (len(others) == 1)} in {hung[others[0]]['phase']}"


def _silent(silent: list[int], hung: dict[int, State]) -> Finding:
    return Finding(
        cause="hang",
        ranks=silent,
        message=f"the job hangs: {name_ranks(silent)} went silent{_waiting(hung, silent)}",
        advice=(
            "The process was killed or stopped, its host is cut off, or it holds the GIL in native "
            "code. Check that host's logs, or run `py-spy dump` on the process."
        ),
    )


def _failed(failed: list[RankRecord], hung: dict[int, State]) -> Finding:
    ranks = [record.rank for record in failed]
    error = failed[0].of_kind("end")[-1].get("error")
    return Finding(
        cause="hang",
        ranks=ranks,
        message=(
            f"the job hangs: {name_ranks(ranks)} failed{f' with {error}' if error else ''}"
            f"{_waiting(hung, ranks)}"
        ),
        advice="Its traceback is in that rank's own output.",
    )


def _out_of_data(dry: list[int], reached: dict[int, int], hung: dict[int, State]) -> Finding:
    state = hung.get(dry[0], {})
    steps = state.get("step", reached[dry[0]])
    at = f" and went on to {state['where']}" if state.get("where") else ""
    return Finding(
        cause="hang",
        ranks=dry,
        where=state.get("where"),
        message=(
            f"the job hangs: {name_ranks(dry)} ran out of data after {steps:,} steps{at}"
            f"{_waiting(hung, dry)}"
        ),
        advice="Give every rank the same number of batches, or use DDP's `join`.",
    )


def _stuck(hung: dict[int, State], world_size: int, unheard: list[int]) -> Finding:
    """The ranks that wait have each issued a collective that the culprit has not."""
    issued = {rank: state.get("collectives") for rank, state in hung.items()}
    counted = None not in issued.values()
    least = min(count or 0 for count in issued.values())
    fewest = [rank for rank in hung if not counted or issued[rank] == least]
    known = len(fewest) == 1 and (len(hung) > 1 or world_size == 1)
    rank = fewest[0]
    state = hung[rank]
    at = f" at {state['where']}" if state.get("where") else ""
    stuck = f"stuck in {state['phase']}{at} for {duration(state['idle_s'])} (step {state['step']})"
    if known:
        return Finding(
            cause="hang",
            ranks=[rank],
            where=state.get("where"),
            message=f"the job hangs: rank {rank} has been {stuck}{_waiting(hung, [rank])}",
            advice=_SEE_STACKS,
        )
    if len(fewest) < len(hung):
        why = f"{name_ranks(fewest)} tie for the fewest collectives issued"
    elif unheard:
        why = f"nothing has been heard from {name_ranks(unheard)}"
    elif counted:
        why = "no rank has issued fewer collectives than the others"
    else:
        why = "this back end does not count its collectives"
    return Finding(
        cause="hang",
        ranks=[],
        message=f"the job hangs, and the culprit is unknown: {why}. Rank {rank} has been {stuck}",
        advice=_SEE_STACKS,
    )
