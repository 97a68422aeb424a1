"""Phases that cost more than they should: on some ranks, on all, or more and more."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from perfkit.analysis.findings import blame
from perfkit.analysis.findings.advice import advise
from perfkit.analysis.findings.finding import Finding
from perfkit.analysis.findings.replay import Replay
from perfkit.analysis.words import counted, duration, name_ranks
from perfkit.runs.record import Values

_COMPUTE = ("forward", "backward")
#: The share of the steady wall time that removing a phase must gain, for it to be a finding.
_ALLOWED_SHARE = {
    # A well-fed run hides these altogether.
    "data": 0.08,
    "h2d": 0.08,
    "logging": 0.08,
    "callbacks": 0.08,
    "gc": 0.05,
    # These buy something, so more of them is normal.
    "checkpoint": 0.10,
    "optimizer": 0.10,
    "comm": 0.20,
    "validation": 0.25,
    # It holds the framework's own work, and in a loop of the user's the loss too.
    "other": 0.15,
}
# One of these as the run ends is no fault, but where they recur, that one counts too.
_AFTER_THE_LAST_STEP = ("validation", "checkpoint")
# Equal ranks differ by a few percent, through their cores and their data.
_UNEVEN_SHARE = 0.10
_RECOMPILE_SHARE = 0.05
# Less than this is the cost of Python itself, whatever its share of a tiny step.
_LEAST_US_A_STEP = 1_000
_LEAST_US = 50_000
# A rank is slower if its mean excess is this many standard errors, or if its peers spend under a
# quarter of its time in the phase, as with work that only it does now and then.
_STANDARD_ERRORS = 4.0
_PEERS_SHARE = 0.25
# What an unfused AdamW update takes at the most and typically, on a CPU core and on an accelerator.
_UPDATE_US_A_PARAMETER = {"host": (0.025, 0.008), "device": (0.0005, 0.0001)}
_UPDATE_FIXED_US = 4_000
_DOMINANT_SHARE = 0.5
# A graph is compiled again for its first change of shape, and for evaluation. More is a habit.
_USUAL_RECOMPILES = 2
_GROWTH_RATIO = 1.3
_GROWTH_PARTS = 5
_LEAST_STEPS_A_PART = 6

_DOING = {
    "data": "waiting for data",
    "h2d": "copying batches to the device",
    "comm": "in communication",
    "optimizer": "in the optimizer",
    "checkpoint": "writing checkpoints",
    "gc": "collecting garbage",
    "other": "outside every known phase",
}


def find(replay: Replay) -> Iterator[Finding]:
    """Each finding takes what it explains out of the replay, so that no time is blamed twice."""
    for phase in replay.work_us:
        if phase in _COMPUTE or phase in _ALLOWED_SHARE:
            yield from _straggler(replay, phase)
        if phase in _COMPUTE:
            yield from _growth(replay, phase)
        elif phase in _ALLOWED_SHARE:
            yield from _overhead(replay, phase)
    yield from _communication(replay)
    yield from _imbalance(replay)
    yield from _recompiles(replay)


def _matters(replay: Replay, gain_us: float, share: float) -> bool:
    least_us = max(_LEAST_US, _LEAST_US_A_STEP * len(replay.steps))
    return gain_us >= least_us and replay.share(gain_us) >= share


def _doing(phase: str) -> str:
    return _DOING.get(phase, f"in {phase}")


def _a_step(replay: Replay, total_us: float) -> str:
    return duration(total_us / len(replay.steps) / 1e6)


def _groups_doing_the_same(replay: Replay) -> list[list[int]]:
    """Rows. Without data parallelism, ranks with different models are stages of a pipeline."""
    groups: dict[object, list[int]] = {}
    for row, record in enumerate(replay.account.run.ranks):
        environment = record.header["environment"]
        if replay.taken[row].any():
            key = environment.get("parallelism") or environment.get("parameters")
            groups.setdefault(key, []).append(row)
    return [rows for rows in groups.values() if len(rows) > 1]


def _straggler(replay: Replay, phase: str) -> Iterator[Finding]:
    us = replay.work_us[phase]
    share = min(_ALLOWED_SHARE.get(phase, _UNEVEN_SHARE), _UNEVEN_SHARE)
    removed_us = np.zeros_like(us)
    for group in _groups_doing_the_same(replay):
        shared = replay.taken[group].all(0)
        if shared.sum() > 1:
            cells = np.ix_(np.array(group), np.flatnonzero(shared))
            removed_us[cells] = _excess_over_peers(us[cells], share * replay.wall_us / 2)
    rows = np.flatnonzero(removed_us.any(1)).tolist()
    gain_us = replay.gain_us(removed_us) if rows else 0.0
    if not _matters(replay, gain_us, share):
        return
    if phase in replay.opaque:  # Its length proves nothing, unless the others were seen to wait.
        waited_us = replay.wait_us.sum(1, dtype=np.float64)
        if np.delete(waited_us, rows).mean() - waited_us[rows].mean() < gain_us / 2:
            return
    us -= removed_us
    ranks = [replay.account.ranks[row] for row in rows]
    excess_us = float(removed_us.sum(dtype=np.float64)) / len(rows)
    one = len(ranks) == 1
    yield replay.priced(
        gain_us,
        cause=phase,
        ranks=ranks,
        where=blame.where(replay, phase, rows),
        message=(
            f"{name_ranks(ranks)} hold{'s' * one} up the others by spending "
            f"{replay.share(excess_us):.0%} of each step ({_a_step(replay, excess_us)}) longer "
            f"{_doing(phase)}"
        ),
        advice=advise(replay, phase, rows, on_some_ranks=True),
    )


def _excess_over_peers(us: Values, least_total_us: float) -> Values:
    """Each slow rank's time beyond what the fast ranks take, and zeros for the others."""
    totals_us = us.sum(1, dtype=np.float64)
    usual_total_us = np.percentile(totals_us, 25, method="lower")
    excess_us: Values = us - us[totals_us <= usual_total_us].mean(0)
    over_us = totals_us - usual_total_us
    noise_us = excess_us.std(1, dtype=np.float64) * np.sqrt(us.shape[1])
    certain = (over_us > _STANDARD_ERRORS * noise_us) | (usual_total_us < _PEERS_SHARE * totals_us)
    # Next to a very slow rank, one that is a little slow is noise, or is not what is waited for.
    slow = certain & (over_us >= max(least_total_us, over_us.max() / 3))
    excess_us[~slow] = 0
    return excess_us


def _overhead(replay: Replay, phase: str) -> Iterator[Finding]:
    us = removed_us = replay.work_us[phase]
    spent_us = float(us.sum(dtype=np.float64)) / len(us)
    if phase == "optimizer":
        environment = replay.account.run.header["environment"]
        place = "host" if environment.get("device", "cpu").startswith("cpu") else "device"
        most, typical = (
            environment.get("parameters", 0) * c for c in _UPDATE_US_A_PARAMETER[place]
        )
        within_reason = spent_us / len(replay.steps) < most + _UPDATE_FIXED_US
        if within_reason and replay.share(spent_us) < _DOMINANT_SHARE:
            return
        removed_us = np.maximum(us - np.float32(typical), 0)
    gain_us = replay.gain_us(removed_us)
    if phase in _AFTER_THE_LAST_STEP and replay.share(gain_us) > _ALLOWED_SHARE[phase] / 2:
        tail_us = float(replay.account.tail_us[phase].min())
        gain_us, spent_us = gain_us + tail_us, spent_us + tail_us
    if not _matters(replay, gain_us, _ALLOWED_SHARE[phase]):
        return
    rows = list(range(len(us)))
    message = (
        f"the run spends {replay.share(spent_us):.0%} of its time "
        f"({_a_step(replay, spent_us)} a step) {_doing(phase)}"
    )
    if gain_us > 1.25 * spent_us:
        message += f", and loses {replay.share(gain_us):.0%} as the ranks wait for each other's"
    yield replay.priced(
        gain_us,
        cause=phase,
        ranks=[],
        where=blame.where(replay, phase, rows),
        message=message,
        advice=advise(replay, phase, rows),
    )


def _communication(replay: Replay) -> Iterator[Finding]:
    gain_us = float(replay.least(replay.comm_us).sum(dtype=np.float64))
    if _matters(replay, gain_us, _ALLOWED_SHARE["comm"]):
        yield replay.priced(
            gain_us,
            cause="comm",
            ranks=[],
            message=(
                f"the run spends {replay.share(gain_us):.0%} of its time "
                f"({_a_step(replay, gain_us)} a step) in communication that nothing overlaps"
            ),
            advice=advise(replay, "comm", [0]),
        )


def _growth(replay: Replay, phase: str) -> Iterator[Finding]:
    us = replay.work_us[phase]
    if len(replay.steps) < _GROWTH_PARTS * _LEAST_STEPS_A_PART:
        return
    parts = np.array_split(us.max(0), _GROWTH_PARTS)
    medians_us = np.array([np.median(part) for part in parts])
    first_us, last_us = float(medians_us[0]), float(medians_us[-1])
    never_recovers = (medians_us >= 0.9 * np.maximum.accumulate(medians_us)).all()
    if not (never_recovers and medians_us[-2] > _GROWTH_RATIO * first_us):
        return
    start_us = np.median(us[:, : max(len(parts[0]) // 2, 3)], axis=1, keepdims=True)
    removed_us = (us - start_us) * replay.taken
    gain_us = replay.gain_us(removed_us)
    if _matters(replay, gain_us, _UNEVEN_SHARE):
        us -= removed_us
        yield replay.priced(
            gain_us,
            cause=phase,
            ranks=[],
            where=blame.where(replay, phase, range(len(us))),
            message=(
                f"{phase} grows over the run, from {duration(first_us / 1e6)} to "
                f"{duration(last_us / 1e6)} a step"
            ),
            advice=advise(replay, "growth", [0]),
        )


def _imbalance(replay: Replay) -> Iterator[Finding]:
    """What is left once the ranks that are always slow have been taken out."""
    phases = [p for p in _COMPUTE if p in replay.work_us and p not in replay.opaque]
    us = sum((replay.work_us[phase] for phase in phases), np.zeros_like(replay.comm_us))
    removed_us = np.zeros_like(us)
    for group in _groups_doing_the_same(replay):
        cells = np.ix_(np.array(group), np.flatnonzero(replay.taken[group].all(0)))
        removed_us[cells] = us[cells] - us[cells].mean(0)
    gain_us = replay.gain_us(removed_us)
    slowest = Counter(removed_us.argmax(0).tolist())
    if _matters(replay, gain_us, _UNEVEN_SHARE) and max(slowest.values()) < 0.85 * len(
        replay.steps
    ):
        yield replay.priced(
            gain_us,
            cause="imbalance",
            ranks=[],
            message=(
                f"the slowest rank changes from step to step, and waiting for it takes "
                f"{replay.share(gain_us):.0%} of the run"
            ),
            advice=advise(replay, "imbalance", [0]),
        )


def _recompiles(replay: Replay) -> Iterator[Finding]:
    """These count in the warm-up steps too, all but the very first."""
    account = replay.account
    count = 0
    for record in account.run.ranks:
        lines = [line for line in record.of_kind("compile") if line.get("trigger") == "dynamo"]
        # An id is "frame/attempt". Older releases of torch give none.
        frames = Counter(str(line.get("id")).partition("/")[0] for line in lines)
        if max(frames.values(), default=0) - 1 > _USUAL_RECOMPILES:
            count = max(count, sum(line["step"] > account.steps[0] for line in lines))
    later_us = account.phase_us["compile"][:, 1:] * ~account.traced[1:]
    gain_us = float(later_us.max(0).sum(dtype=np.float64))
    if count and gain_us >= _RECOMPILE_SHARE * account.wall_s * 1e6:
        yield replay.priced(
            gain_us,
            cause="compile",
            ranks=[],
            where=blame.where(replay, "compile", range(len(later_us))),
            message=(
                f"torch.compile compiled again {counted(count, 'time')} after the first step, "
                f"which took {duration(gain_us / 1e6)}"
            ),
            advice=advise(replay, "compile", [0]),
        )
