"""Replaying the steady steps across ranks with some work taken out, to put a price on it."""

from __future__ import annotations

from typing import Any

import numpy as np

from perfkit.analysis.account import Account
from perfkit.analysis.findings.finding import Finding
from perfkit.phases import GRADIENTS
from perfkit.runs.record import Values

_NOT_WORK = ("comm", "wait")


class Replay:
    """Arrays are rank by steady step, in microseconds.

    Ranks meet once a step, so a step lasts as long as its busiest rank, plus communication. Time
    that is taken from a rank for which nobody waited gains nothing.
    """

    def __init__(self, account: Account, host: Account) -> None:
        self.account, self.host = account, host
        steady = account.steady
        self.steps = account.steps[steady]
        self.taken = account.taken[:, steady]
        self.comm_us, self.wait_us = (account.phase_us[phase][:, steady] for phase in _NOT_WORK)
        #: Each rank's own work by phase. Findings take out of it what they have explained.
        self.work_us = {
            phase: us[:, steady]
            for phase, us in account.phase_us.items()
            if phase not in _NOT_WORK and us.any()
        }
        #: Phases with collectives inside, whose length may be another rank's doing.
        self.opaque = [phase for phase in _with_collectives(account) if phase in self.work_us]
        self._take_out_hidden_waits()
        self.busy_us = self._sum(list(self.work_us))
        self._longest_us = self.busy_us.max(0)
        # If even the busiest rank waited, the ranks were late at different sync points, and their
        # delays added up rather than overlapped.
        self._in_turn_us = np.where(self.taken, self.wait_us, np.inf).min(0)
        #: The wall time of these steps, and of what followed the last.
        self.wall_us = float(account.over_ranks(account.total_us)[steady].sum(dtype=np.float64))
        self.wall_us += sum(float(us.mean()) for us in account.tail_us.values())

    def _sum(self, phases: list[str]) -> Values:
        return sum((self.work_us[phase] for phase in phases), np.zeros_like(self.comm_us))

    def _take_out_hidden_waits(self) -> None:
        """A rank that is ahead as it enters an opaque phase spends its lead waiting in there."""
        if not self.opaque:
            return
        clear_us = self._sum([phase for phase in self.work_us if phase not in self.opaque])
        lead_us = clear_us.max(0) - clear_us
        for phase in self.opaque:
            us = self.work_us[phase]
            waited_us = np.clip(us - self.least(us), 0, lead_us)
            us -= waited_us
            lead_us -= waited_us

    def least(self, us: Values) -> Values:
        least: Values = np.where(self.taken, us, np.inf).min(0)
        return least

    def gain_us(self, removed_us: Values) -> float:
        """How much sooner the run would end with this work taken out (or, if negative, added)."""
        sooner_us = self._longest_us - (self.busy_us - removed_us).max(0) + self._in_turn_us
        gain_us = np.minimum(sooner_us, removed_us.max(0))
        return max(float(gain_us.sum(dtype=np.float64)), 0.0)

    def share(self, us: float) -> float:
        return us / self.wall_us if self.wall_us else 0.0

    def priced(self, gain_us: float, **fields: Any) -> Finding:
        lost_s, wall_s = gain_us / 1e6, self.account.wall_s
        speedup = wall_s / (wall_s - lost_s) if lost_s < wall_s else None
        return Finding(lost_s=lost_s, speedup=speedup, **fields)

    def notes(self) -> list[str]:
        if not self.opaque:
            return []
        sharding = self.account.run.header["environment"].get("parallelism")
        whose = f"{sharding}'s collectives" if sharding not in (None, "DDP") else "Some collectives"
        return [
            f"{whose} are inside {' and '.join(self.opaque)}, so communication and waiting for "
            "other ranks are a part of that time."
        ]


def _with_collectives(account: Account) -> list[str]:
    run = account.run
    if run.world_size == 1:
        return []
    probed = [
        {phase for line in lines for phase in line["inside"]}
        for record in run.ranks
        if (lines := record.of_kind("collectives"))
    ]
    phases = set.intersection(*probed) if probed else set()
    if run.header["environment"].get("parallelism") not in (None, "DDP"):
        phases |= {"forward", "backward"}
    elif GRADIENTS in account.slots:
        phases.discard("backward")  # DDP only starts them there. Its wait has a slot of its own.
    return [phase for phase in account.phase_us if phase in phases]
