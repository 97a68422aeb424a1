"""Where the time before the steady steps went: start-up, and then warm-up."""

from __future__ import annotations

import copy

import numpy as np

from perfkit.analysis import hot_lines
from perfkit.analysis.samples import Sampled, Samples, grouped, total_s
from perfkit.analysis.step_times import StepTimes
from perfkit.analysis.whole_job_types import WarmUpRow
from perfkit.core import stages
from perfkit.core.locations import PLUMBING
from perfkit.runs.lines import LoaderLine, StartLine
from perfkit.runs.record import RankRecord
from perfkit.runs.startup_row import StartupRow

_LEAST_WARM_UP_S = 0.05
_MOST_LINES_A_PHASE = 3
# A first step that fetched this many times the usual number of batches threw most of them away.
_SKIPPING_RATIO = 10
#: The stage of warm-up in which training waits for a loader that has workers.
STARTING_WORKERS = "the loader workers' start and first batches"


def startup_s(record: RankRecord) -> float | None:
    start = record.last(StartLine)
    return start["startup_s"] if start else None


def rows(record: RankRecord) -> list[StartupRow]:
    """They add up to `startup_s`. An old record has only that."""
    if (start := record.last(StartLine)) is None:
        return []
    whole = StartupRow(
        kind="code",
        where="all of start-up",
        seconds=start["startup_s"],
        stage=stages.UNSEEN,
        function=None,
        helper=None,
    )
    return start.get("rows") or [whole]


def stage_s(record: RankRecord, stage: str) -> float:
    return sum(row["seconds"] for row in rows(record) if row["stage"] == stage)


def first_fetch_excess_s(record: RankRecord) -> float:
    """How much longer the first step waited for data than the median one."""
    data_us = record.host.us.get("data")
    if data_us is None or len(data_us) < 2 or record.host.steps[0] != _first_step(record):
        return 0.0
    return max(float(data_us[0] - np.median(data_us[1:])), 0.0) / 1e6


def skipped_batches(record: RankRecord) -> int:
    """By the trainer's word, or as a loop of the user's shows by fetching them."""
    batches = record.host.fact("batches")
    if len(batches) > 1 and batches[0] >= _SKIPPING_RATIO * max(float(np.median(batches[1:])), 1):
        return int(batches[0] - np.median(batches[1:]))
    # Of a data set that has an index, the trainers skip only the sampler's numbers.
    return record.header.get("skipped_batches", 0) if reads_a_stream(record) else 0


def reads_a_stream(record: RankRecord) -> bool:
    return any(line.get("iterable") for line in record.lines_of(LoaderLine))


def has_workers(record: RankRecord) -> bool:
    return any(line.get("num_workers") for line in record.lines_of(LoaderLine))


def skipping_s(record: RankRecord) -> float:
    return first_fetch_excess_s(record) if skipped_batches(record) else 0.0


def _first_step(record: RankRecord) -> int:
    return record.header.get("first_step", 0)


def warm_up_rows(host: StepTimes) -> list[WarmUpRow]:
    """The first rank's warm-up steps by phase and line, the longest first."""
    if not host.warm_up.any():
        return []
    only_warm_up = copy.copy(host)
    only_warm_up.steady = host.warm_up
    samples = Samples(only_warm_up, into_workers=False)  # Theirs are of the whole run.
    steps = set(host.steps[host.warm_up].tolist())
    found: list[WarmUpRow] = []
    for phase, us in host.phase_us.items():
        phase_s = float(us[0, host.warm_up].sum(dtype=np.float64)) / 1e6
        sampled = [each for each in samples.of(phase) if each.row == 0 and each.step in steps]
        stage = _stage_of_data(host.run.ranks[0]) if phase == "data" else None
        shares = _shares_by_line(sampled)
        if stage == stages.SKIPPING:
            shares = {next(iter(shares)): 1.0}
        for where, share in shares.items():
            if (seconds := share * phase_s) >= _LEAST_WARM_UP_S:
                # Time at a line is that line's own, and no worker's start.
                named = None if where and stage == STARTING_WORKERS else stage
                found.append({"phase": phase, "where": where, "seconds": seconds, "stage": named})
    return sorted(found, key=lambda row: -row["seconds"])


def _stage_of_data(record: RankRecord) -> str | None:
    if skipping_s(record) >= _LEAST_WARM_UP_S:
        return stages.SKIPPING
    return STARTING_WORKERS if has_workers(record) else None


def _line(sampled: Sampled) -> str | None:
    frame = sampled.stack[hot_lines.depth_to_blame(sampled.stack)]
    return None if frame.owner == PLUMBING else frame.where


def _shares_by_line(sampled: list[Sampled]) -> dict[str | None, float]:
    """None has what the heaviest few lines leave."""
    groups = grouped(sampled, _line)
    groups.pop(None, None)
    shares: dict[str | None, float] = {
        where: total_s(group) / total_s(sampled)
        for where, group in list(groups.items())[:_MOST_LINES_A_PHASE]
    }
    return shares | {None: 1 - sum(shares.values())}
