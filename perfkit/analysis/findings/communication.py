"""Communication that no rank's lateness explains, and that compute does not hide."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from perfkit.analysis import setup
from perfkit.analysis.findings import advice, sharding_advice, threads, wording
from perfkit.analysis.findings.finding import Finding
from perfkit.analysis.findings.limits import ALLOWED_SHARE, SEVERAL
from perfkit.analysis.findings.replay import Replay
from perfkit.core import collective_slots
from perfkit.core.phases import GRADIENTS
from perfkit.runs.record import Values

# Reductions that buy nothing are a finding sooner than other communication.
_REPEATED_SHARE = 0.10


def communication(replay: Replay) -> list[Finding]:
    spent_us = replay.least(replay.comm_us) * replay.whole
    if not replay.matters(spent_us, _REPEATED_SHARE):
        return []
    points = [(slots, _exposed_us(replay, slots)) for slots in replay.times.sync_points]
    if not points:
        return []
    exposed = sharding_advice.Exposed(replay, points)
    repeats = _all_reduces_per_update(replay)
    allowed = _REPEATED_SHARE if repeats or exposed.repeats() else ALLOWED_SHARE["comm"]
    # A collective waits for every rank's threads to get a core, which is no fault of the link.
    if not replay.matters(spent_us, allowed + (threads.queued_share(replay.times.run.ranks) or 0)):
        return []
    # The advice is about the heaviest kind of collective, and the others would stay.
    (heaviest, *_), heaviest_us = max(points, key=lambda point: point[1].sum())
    finding = Finding(
        cause="comm",
        ranks=[],
        message=wording.spends(wording.everyone(replay), "comm", spent_us[None], replay.wall_us),
        advice=advice.for_communication(replay, heaviest),
        evidence={**wording.time_spent(spent_us[None], replay.wall_us), "heaviest": heaviest},
    )
    if collective_slots.parse(heaviest):
        remedy, gains_us = sharding_advice.choose(exposed)
        return [replay.priced(gains_us, replace(finding, advice=remedy, aside=exposed.sentence()))]
    if not (repeats and heaviest == GRADIENTS):
        return [replay.priced(heaviest_us, finding)]
    finding = replace(
        finding,
        message=f"{finding.message}, with {repeats:g} all-reduces for each update",
        advice=advice.for_repeated_all_reduces(replay),
        evidence=finding.evidence | {"all_reduces_per_update": repeats},
    )
    return [replay.priced(heaviest_us * np.float32(1 - 1 / repeats), finding)]


def _exposed_us(replay: Replay, slots: list[str]) -> Values:
    """By step."""
    comm_us = replay.steady(replay.times.comm_and_wait_us(slots)[0])
    exposed_us: Values = replay.mean(comm_us) * replay.whole
    return exposed_us


def _all_reduces_per_update(replay: Replay) -> float | None:
    """None unless gradients are accumulated, and reduced more often than they need be."""
    record = replay.times.run.ranks[0]
    repeats = setup.recorded(record).get("all_reduces_per_update") or 0
    # In Lightning's manual optimisation, one batch may well have several updates.
    has_one_update = record.header["environment"].get("framework") != "lightning"
    has_batches = replay.steady(replay.times.fact("batches"))[0].mean() >= SEVERAL
    return repeats if repeats >= SEVERAL and (has_one_update or has_batches) else None
