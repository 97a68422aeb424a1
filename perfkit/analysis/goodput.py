"""Over all attempts of a job: the time that went into steps that were kept, and the rest."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from perfkit.analysis import startup
from perfkit.analysis.whole_job_types import Goodput
from perfkit.core import stages
from perfkit.core.phases import phase_of
from perfkit.runs import attempts
from perfkit.runs.lines import EndLine
from perfkit.runs.record import RankRecord, Run

#: The kinds of loss, in the order of the report.
LOSSES = (
    *("startup", "restoring", "repeated_steps", "checkpoints", "downtime"),
    *("validation", "compile", "other"),
)
#: Time inside a step that does not advance training, by its phase.
_LOSS_OF_PHASE = {
    "checkpoint": "checkpoints",
    "validation": "validation",
    "compile": "compile",
    "profiling": "other",
}
# These say which step they go on from. A loop of the user's shows it only in its optimizer's state.
_KNOW_THEIR_STEP = ("lightning", "transformers")
# Hosts' clocks differ by less. An attempt that began further inside another is another job.
_MOST_OVERLAP_S = 5.0
_LEAST_SHARE_OF_A_SAVE = 0.05


@dataclass
class Attempt:
    """One rank's record of an attempt, on the host clock."""

    number: int
    record: RankRecord
    began_s: float
    ended_s: float
    kept_s: float = 0.0
    repeated_steps: int | None = 0
    #: Downtime is that after it.
    lost_s: dict[str, float] = field(default_factory=lambda: dict.fromkeys(LOSSES, 0.0))

    @property
    def first_step(self) -> int:
        return self.record.header.get("first_step", 0)

    @property
    def next_step(self) -> int:
        steps = self.record.host.steps
        return int(steps[-1]) + 1 if len(steps) else self.first_step

    @property
    def launched_s(self) -> float:
        return self.began_s - (startup.startup_s(self.record) or 0.0)

    @property
    def error(self) -> str | None:
        end = self.record.last(EndLine)
        return end.get("error") if end else None

    def by_loss_s(self) -> dict[str | None, NDArray[np.float64]]:
        """Each step's seconds by kind of loss. None has those of the step itself."""
        table = self.record.host
        seconds = {kind: np.zeros(len(table.steps)) for kind in (None, *_LOSS_OF_PHASE.values())}
        for slot, us in table.us.items():
            seconds[_LOSS_OF_PHASE.get(phase_of(slot))] += us / 1e6
        return seconds

    def saves_s(self) -> list[float]:
        seconds = self.by_loss_s()["checkpoints"]
        is_save = seconds > _LEAST_SHARE_OF_A_SAVE * seconds.max(initial=0)
        is_save[:1] &= not self.first_step  # A resumed run's first step may only restore.
        return list(seconds[is_save])


def job_of(run: Run) -> list[Attempt]:
    """This attempt and those that it goes on from, the earliest first. Empty if it has no date."""
    if (last := _dated(run.attempt, run.ranks[0])) is None:
        return []
    job = [last]
    for number, record in attempts.earlier_records(run):
        if (earlier := _dated(number, record)) is None or not _goes_on(earlier, job[0]):
            break
        job.insert(0, earlier)
    for index, attempt in enumerate(job):
        _account(attempt, job[index + 1 :])
    return job


def _dated(number: int, record: RankRecord) -> Attempt | None:
    began_s, ended_s = attempts.began_s(record), attempts.ended_s(record)
    return None if began_s is None or ended_s is None else Attempt(number, record, began_s, ended_s)


def _goes_on(earlier: Attempt, later: Attempt) -> bool:
    if later.began_s < earlier.ended_s - _MOST_OVERLAP_S:
        return False
    if later.first_step:
        return True
    before, after = (each.record.header["environment"] for each in (earlier, later))
    is_same_model = all(before.get(key) == after.get(key) for key in ("framework", "parameters"))
    return earlier.record.status != "finished" and is_same_model


def _account(attempt: Attempt, later: list[Attempt]) -> None:
    record, lost_s = attempt.record, attempt.lost_s
    restoring_s, skipping_s = startup.stage_s(record, stages.RESTORING), startup.skipping_s(record)
    lost_s["startup"] += (startup.startup_s(record) or 0.0) - restoring_s
    lost_s["restoring"] += restoring_s + skipping_s
    by_loss_s = attempt.by_loss_s()
    steps_s = by_loss_s.pop(None)
    steps_s[:1] -= skipping_s
    for kind, seconds in by_loss_s.items():
        lost_s[str(kind)] += float(seconds.sum())
    for slot, us in record.host.tail_us.items():
        lost_s[_LOSS_OF_PHASE.get(phase_of(slot), "other")] += us / 1e6
    lost_s["other"] += max(attempt.ended_s - attempt.began_s - record.host.wall_s, 0.0)

    known = [each.first_step for each in later if _knows_its_step(each)]
    is_kept = record.host.steps < min(known, default=attempt.next_step)
    attempt.kept_s = float(steps_s[is_kept].sum())
    lost_s["repeated_steps"] += float(steps_s[~is_kept].sum())
    attempt.repeated_steps = int((~is_kept).sum()) if len(known) == len(later) else None
    if later:
        gap_s = max(later[0].launched_s - attempt.ended_s, 0.0)
        # A kill loses the record's last seconds, and with them steps that a checkpoint has.
        unwritten = max(min(known, default=0) - attempt.next_step, 0)
        unwritten_s = min(unwritten * usual_step_s([attempt, *later]), gap_s)
        attempt.kept_s += unwritten_s
        lost_s["downtime"] += gap_s - unwritten_s


def _knows_its_step(attempt: Attempt) -> bool:
    framework = attempt.record.header["environment"].get("framework")
    return bool(attempt.first_step) or framework in _KNOW_THEIR_STEP


def usual_step_s(job: list[Attempt]) -> float:
    """The median step of the first of these attempts that has some."""
    lengths_s = (attempt.by_loss_s()[None] for attempt in job)
    return next((float(np.median(each)) for each in lengths_s if len(each)), 0.0)


def describe(job: list[Attempt]) -> Goodput | None:
    kept_s = sum(attempt.kept_s for attempt in job)
    lost_s = {kind: float(sum(attempt.lost_s[kind] for attempt in job)) for kind in LOSSES}
    if (total_s := kept_s + sum(lost_s.values())) <= 0:
        return None
    repeated = [attempt.repeated_steps for attempt in job]
    return {
        "share": kept_s / total_s,
        "total_s": total_s,
        "kept_s": kept_s,
        "lost_s": lost_s,
        "repeated_steps": None if None in repeated else sum(filter(None, repeated)),
        "attempts": [attempt.number for attempt in job],
    }
