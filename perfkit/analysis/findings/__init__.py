"""From an account to its causes: what is slow, where, and what fixing it would gain.

docs/findings.md states the method, and where it misleads.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from perfkit.analysis.account import Account
from perfkit.analysis.findings import hangs, memory, overheads, stalls, threads, uneven
from perfkit.analysis.findings.finding import Finding
from perfkit.analysis.findings.limits import ALLOWED_SHARE
from perfkit.analysis.findings.replay import Replay

# Fewer steady steps than this say nothing about what is usual.
LEAST_STEPS = 5
# Other processes that take this much of the training thread's time slow every phase alike.
_MOSTLY_QUEUED = 0.25
# When ranks fight over cores, these are its symptoms.
_CAUSED_BY_THREADS = ("imbalance", "comm", "stall", "forward", "backward", "optimizer", "other")


@dataclass
class Diagnosis:
    findings: list[Finding] = field(default_factory=list)
    events: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: What kept the rules from seeing everything, so that no finding does not mean healthy.
    blind_spots: list[str] = field(default_factory=list)


def diagnose(account: Account, host: Account) -> Diagnosis:
    """`host` is the same run on the host clock, or `account` itself."""
    result = Diagnosis()
    hang = hangs.find(account.run, result.notes)
    if account.steady.sum() >= LEAST_STEPS:
        replay = Replay(account, host)
        result.notes += replay.notes()
        result.events, slow = stalls.find(replay)
        # Each rule takes what it explains out of the replay, so that no time is blamed twice.
        for rule in (uneven.stragglers, overheads.growth, uneven.imbalance, overheads.find):
            slow += rule(replay)
        crowded = threads.find(account.run)
        if replay.opaque:
            phases = " and ".join(replay.opaque)
            result.blind_spots.append(f"a slow rank could hide behind the collectives in {phases}")
        if replay.matters(replay.least(replay.comm_us) * ~replay.whole, ALLOWED_SHARE["comm"]):
            result.blind_spots.append("much of comm may be a wait for a rank whose record lacks it")
        if (queued := threads.queued_share(account.run.ranks) or 0) >= _MOSTLY_QUEUED:
            result.blind_spots.append(f"training waited for a free core {queued:.0%} of the time")
        if crowded:
            slow = [finding for finding in slow if finding.cause not in _CAUSED_BY_THREADS]
        slow.sort(key=lambda finding: -(finding.lost_s or 0))
        result.findings = [*slow, *crowded, *memory.find(account)]
    result.findings[:0] = hang
    return result
