"""Rare long steps: each is an event, and those that no phase explains are a stall."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from perfkit.analysis.findings import blame
from perfkit.analysis.findings.finding import Finding
from perfkit.analysis.findings.replay import Replay
from perfkit.analysis.words import counted, duration, name_ranks
from perfkit.runs.record import Values

# A step is long at twice the median and 20 ms over it, which the scheduler's own jitter is not. It
# is rare if it is also far beyond the spread of the fastest nine tenths, which the long tail of a
# wide distribution is not.
_LONG_RATIO = 2.0
_LONG_US = 20_000
_SPREADS = 6.0
_LEAST_SHARE = 0.08
_MOST_EVENTS = 200
_EXPLAIN_NOTHING = ("forward", "backward", "optimizer", "h2d", "comm", "other")


def find(replay: Replay) -> tuple[list[dict[str, Any]], list[Finding]]:
    """The events, and a finding if the stalls cost enough. Takes the stalls out of the replay."""
    phase_us = {**replay.work_us, "comm": replay.comm_us}
    phase_us.pop("validation", None)
    own_us = sum(phase_us.values(), np.zeros_like(replay.comm_us))
    median_us, p90_us = _percentiles(own_us, replay, [50, 90])
    limit_us = median_us + np.maximum(
        np.maximum((_LONG_RATIO - 1) * median_us, _LONG_US), _SPREADS * (p90_us - median_us)
    )
    over_us = np.where(own_us > limit_us, own_us - median_us, 0)
    columns = np.flatnonzero(over_us.any(0))
    if not len(columns):
        return [], []

    names = list(phase_us)
    usual_us = np.stack([_percentiles(us, replay, [50])[0] for us in phase_us.values()])
    excess_us = np.stack([us[:, columns] for us in phase_us.values()]) - usual_us
    stalled_us = np.zeros_like(own_us)
    gain_in_comm_us = 0.0
    events: list[dict[str, Any]] = []
    for at, column in enumerate(columns):
        row = int(over_us[:, column].argmax())
        index = int(excess_us[:, row, at].argmax())
        phase = names[index]
        alike = bool((over_us[:, column] > over_us[row, column] / 2).all()) and len(own_us) > 1
        event = {
            "step": int(replay.steps[column]),
            "rank": None if alike or phase in replay.opaque else replay.account.ranks[row],
            "length_ms": round(float(own_us[row, column]) / 1e3, 3),
            "excess_ms": round(float(over_us[row, column]) / 1e3, 3),
            "phase": phase,
            "cause": "stall" if phase in _EXPLAIN_NOTHING else phase,
        }
        events.append(event)
        if event["cause"] == "stall":
            removed_us = np.maximum(excess_us[index, :, at], 0) * (over_us[:, column] > 0)
            phase_us[phase][:, column] -= removed_us
            if phase == "comm":
                gain_in_comm_us += float(removed_us[row])
            else:
                stalled_us[:, column] = removed_us

    gain_us = replay.gain_us(stalled_us) + gain_in_comm_us
    stalls = [event for event in events if event["cause"] == "stall"]
    findings = [_finding(replay, stalls, gain_us)] if replay.share(gain_us) >= _LEAST_SHARE else []
    longest = sorted(events, key=lambda event: -event["excess_ms"])[:_MOST_EVENTS]
    return sorted(longest, key=lambda event: event["step"]), findings


def _percentiles(us: Values, replay: Replay, percents: list[int]) -> Values:
    """By percent and rank, shaped to broadcast over steps."""
    result = np.zeros((len(percents), len(us), 1), np.float32)
    for row, (values, taken) in enumerate(zip(us, replay.taken, strict=True)):
        if taken.any():
            result[:, row, 0] = np.percentile(values[taken], percents, method="lower")
    return result


def _finding(replay: Replay, stalls: list[dict[str, Any]], gain_us: float) -> Finding:
    by_phase: Counter[str] = Counter()
    by_rank: Counter[int | None] = Counter()
    for event in stalls:
        by_phase[event["phase"]] += event["excess_ms"]
        by_rank[event["rank"]] += event["excess_ms"]
    phase, all_ranks = by_phase.most_common(1)[0][0], replay.account.ranks
    # A rank with a small part of the time has merely had a hiccup of its own.
    heavy = [rank for rank, ms in by_rank.items() if ms >= max(by_rank.values()) / 4]
    ranks = sorted(rank for rank in heavy if rank is not None)
    if None in heavy or ranks == all_ranks:
        ranks = []
    worst = max(stalls, key=lambda event: event["excess_ms"])
    rows = [all_ranks.index(rank) for rank in ranks or all_ranks]
    steps = {event["step"] for event in stalls if event["phase"] == phase}
    return replay.priced(
        gain_us,
        cause="stall",
        ranks=ranks,
        where=blame.where(replay, phase, rows, steps),
        message=(
            f"{name_ranks(ranks) if ranks else 'the run'} stalled in {counted(len(stalls), 'step')}"
            f", for up to {duration(worst['excess_ms'] / 1e3)} (step {worst['step']}), "
            f"mostly in {phase}"
        ),
        advice=(
            "Look for something that runs now and then: a lock, a network or disk call, an "
            "allocation, or another process on the host."
        ),
    )
