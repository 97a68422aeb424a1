"""Telling the rank that hangs from the ranks that wait for it."""

from __future__ import annotations

from typing import Any

from perfkit.analysis.findings.finding import Finding
from perfkit.analysis.words import duration, name_ranks
from perfkit.phases import SLOW_BY_NATURE
from perfkit.runs.record import RankRecord, Run

State = dict[str, Any]

_SEE_STACKS = "Every thread's stack is in the `stuck` lines of the rank's record."


def find(run: Run, notes: list[str]) -> list[Finding]:
    """At most one finding. A long wait that is not a hang is added to `notes`."""
    limit_s = run.header["settings"].get("hang_after_s") or 0
    states = {record.rank: state for record in run.ranks if (state := _state(record))}
    hung = {rank: state for rank, state in states.items() if state["idle_s"] >= limit_s}
    if not hung:
        return []
    latest_s = max(state["step_s"] for state in states.values())
    # A live rank that finishes no step says so every half `hang_after_s`.
    alive = {rank: state for rank, state in states.items() if state["step_s"] > latest_s - limit_s}

    for rank, state in alive.items():
        if rank not in hung or state["phase"] in SLOW_BY_NATURE:
            seconds = state["idle_s" if rank in hung else "step_s"]
            waiting = "; the other ranks wait for it" if set(hung) - {rank} else ""
            notes.append(
                f"Rank {rank} has been in {state['phase']} for {duration(seconds)}{waiting}."
            )
            return []
    if all(state.get("out_of_data") and state["phase"] == "other" for state in hung.values()):
        return []  # Training is over, in a script that does not say so.

    ended = [record.rank for record in run.ranks if record.status != "incomplete"]
    reached = {r.rank: int(r.host.steps[-1]) + 1 if len(r.host.steps) else 0 for r in run.ranks}
    stuck_at = max(state["step"] for state in hung.values())
    silent = [
        rank
        for rank in range(run.world_size)
        # A rank that has finished more steps than the hung ones is not what they wait for.
        if rank not in alive and rank not in ended and reached.get(rank, 0) <= stuck_at + 1
    ]
    dry = [rank for rank, state in hung.items() if state.get("out_of_data")]
    dry += [r.rank for r in run.ranks if r.status == "finished" and reached[r.rank] <= stuck_at]
    if silent and latest_s >= 1.25 * limit_s:
        return [_silent(silent, hung)]
    if dry and set(hung) - set(dry):
        return [_out_of_data(sorted(dry), reached, hung)]
    return [_stuck(hung, run.world_size, unheard=silent)]


def _state(record: RankRecord) -> State | None:
    """The rank's last word on being stuck, unless it has moved on since."""
    stuck = record.of_kind("stuck")
    if not stuck or record.status == "finished":
        return None
    moved = record.of_kind("moved")
    return None if moved and moved[-1]["spell"] >= stuck[-1]["spell"] else stuck[-1]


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
    culprits = list(hung)
    if world_size > 1:
        counts = {count for count in issued.values() if count is not None}
        known = len(counts) > 1 and None not in issued.values()
        culprits = [rank for rank in hung if issued[rank] == min(counts)] if known else []
    rank = culprits[0] if culprits else next(iter(hung))
    state = hung[rank]
    at = f" at {state['where']}" if state.get("where") else ""
    stuck = f"stuck in {state['phase']}{at} for {duration(state['idle_s'])} (step {state['step']})"
    if culprits:
        who = name_ranks(culprits) + (" has" if len(culprits) == 1 else " have")
        message = f"the job hangs: {who} been {stuck}{_waiting(hung, culprits)}"
    else:
        why = (
            f"{name_ranks(unheard)} said nothing yet"
            if unheard
            else "no rank has issued fewer collectives than the others"
        )
        message = (
            f"the job hangs, and the culprit is unknown, as {why}. Rank {rank} has been {stuck}"
        )
    return Finding(
        cause="hang",
        ranks=culprits,
        where=state.get("where") if culprits else None,
        message=message,
        advice=_SEE_STACKS,
    )
