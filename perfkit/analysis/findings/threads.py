"""A job whose threads and loader workers fight over the cores that it has."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from perfkit.analysis import cores, readings, workers
from perfkit.analysis.findings import pace
from perfkit.analysis.findings.finding import Advice, Finding, TimeByPhase
from perfkit.analysis.findings.limits import UNEVEN_SHARE
from perfkit.analysis.findings.replay import Replay
from perfkit.analysis.words import counted
from perfkit.runs.record import RankRecord

#: The share of the time for which a training thread was ready to run and had no core. On a host
#: with cores to spare it is under 1%.
STARVED_SHARE = 0.10
# Workers rest once they are ahead, so this many of them and of threads to a core is still usual.
_USUAL_OVERBOOKING = 2
# A job that uses less of its cores than this is being crowded out by other processes.
_OWN_USE_SHARE = 0.5
# What else goes wrong when ranks fight over cores.
_SYMPTOMS = ("imbalance", "comm", "stall", "forward", "backward", "optimizer", "other")


def queued_share(records: Iterable[RankRecord]) -> float | None:
    """The worst of these ranks'. Only Linux tells."""
    shares = (readings.load(record, "queued_s") for record in records)
    return max((share for share in shares if share is not None), default=None)


@dataclass
class _Host:
    rows: list[int]
    records: list[RankRecord]

    def __post_init__(self) -> None:
        self.cores = cores.allowed(self.records)
        self.threads = [each.header["environment"].get("threads") or 1 for each in self.records]
        found = (workers.busiest([each], trains=True) for each in self.records)
        self.loaders = [work for work in found if work]
        self.workers = sum(work.count for work in self.loaders)
        #: The cores that the workers kept busy.
        self.workers_use = sum(
            work.count * work.totals.cpu_s / max(work.totals.alive_s, work.totals.busy_s)
            for work in self.loaders
        )
        self.queued = queued_share(self.records)
        self.throttled = readings.load(self.records[0], "throttled_s") or 0.0

    @property
    def is_starved(self) -> bool:
        if self.queued is None:  # Only the CPU's own training is then sure to use its threads.
            return self.records[0].is_on_cpu
        return max(self.queued, self.throttled) >= STARVED_SHARE

    @property
    def has_too_many_threads(self) -> bool:
        with_workers = sum(self.threads) + self.workers > _USUAL_OVERBOOKING * self.cores
        # Beside an accelerator, threads idle while workers do not.
        if not self.records[0].is_on_cpu and self.workers_use >= self.cores / 2:
            return False
        # Threads that a small model never uses are in nobody's way.
        own = readings.load(self.records[0], "process_cpu_s") or 0
        is_using_them = self.records[0].is_on_cpu and own > 1 - (self.queued or 0) + STARVED_SHARE
        is_over = sum(self.threads) > self.cores or (with_workers and is_using_them)
        return self.is_starved and max(self.threads) > 1 and is_over

    @property
    def is_short_of_cores(self) -> bool:
        """It fills the cores that it has, and the host has more."""
        used = sum(readings.load(each, "process_cpu_s") or 0 for each in self.records)
        is_full = used + self.workers_use >= _OWN_USE_SHARE * self.cores
        is_over = len(self.records) + self.workers > self.cores
        waits = [self.queued or 0, self.throttled, *(w.states["queued"] for w in self.loaders)]
        return (
            cores.is_confined(self.records) and is_over and is_full and max(waits) >= STARVED_SHARE
        )


def crowded_cores(replay: Replay) -> list[Finding]:
    by_host: dict[str | None, list[int]] = defaultdict(list)
    records = replay.times.run.ranks
    for row, record in enumerate(records):
        by_host[record.header["environment"].get("host")].append(row)
    hosts = [_Host(rows, [records[row] for row in rows]) for rows in by_host.values()]
    if crowded := [host for host in hosts if host.has_too_many_threads]:
        finding: Finding | None = _too_many_threads(crowded[0])
    elif crowded := [host for host in hosts if host.is_short_of_cores]:
        finding = _too_few_cores(replay, crowded)
    if not crowded or finding is None:
        return []
    ranks = [record.rank for host in crowded for record in host.records]
    return [replace(finding, ranks=[] if len(crowded) == len(hosts) else ranks)]


def _finding(host: _Host, who: str, advice: Advice) -> Finding:
    is_one = len(host.records) + host.workers == 1
    if host.workers:
        who = f"{counted(host.workers, 'loader worker')} and {who}"
    evidence = {"ranks_on_host": len(host.records), "threads": host.threads[0], "cores": host.cores}
    return Finding(
        cause="threads",
        ranks=[],
        message=f"{who} compete{'s' * is_one} for {cores.described(host.records)}",
        advice=advice,
        evidence={
            **evidence,
            "workers": host.workers,
            "queued_share": host.queued,
            "throttled_share": host.throttled,
        },
        symptoms=_SYMPTOMS,
    )


def _too_many_threads(host: _Host) -> Finding:
    ranks = len(host.records)
    advised = max(math.floor(host.cores - math.ceil(host.workers_use)) // ranks, 1)
    return _finding(
        host,
        f"{counted(ranks, 'rank')} with {host.threads[0]} threads{' each' * (ranks > 1)}",
        Advice(
            f"Set OMP_NUM_THREADS={advised}, or call `torch.set_num_threads` with that number.",
            {"setting": "OMP_NUM_THREADS", "value": advised},
        ),
    )


def _too_few_cores(replay: Replay, hosts: list[_Host]) -> Finding | None:
    host = hosts[0]
    ranks = len(host.records)
    wanted = min(ranks + host.workers, host.records[0].header["environment"].get("host_cores") or 1)
    removed = _time_without_a_core(replay, hosts, wanted)
    gains_us = replay.gains_us(sum(removed.values(), np.zeros_like(replay.comm_us)))
    if not replay.matters(gains_us, UNEVEN_SHARE):
        return None
    speedup = replay.speedup(replay.lost_s(gains_us)) or 1.0
    ask, action = cores.ask_for(host.records, wanted)
    fewer = " Fewer workers would not be faster." * bool(host.workers)
    advice = Advice(f"The host has more: {ask}.{fewer}", action, {"cores_wanted": wanted})
    finding = _finding(host, "training" if ranks == 1 else counted(ranks, "rank"), advice)
    evidence = finding.evidence | ({"action_speedup": speedup} if action else {})
    return replay.priced(gains_us, replace(finding, explains=removed, evidence=evidence))


def _time_without_a_core(replay: Replay, hosts: list[_Host], wanted: int) -> TimeByPhase:
    """What each phase would not take with that many cores on each of these hosts."""
    removed = {phase: np.zeros_like(us) for phase, us in replay.work_us.items()}
    for host in hosts:
        for row, record in zip(host.rows, host.records, strict=True):
            data_share, rest_share = _shares_gained(replay, row, record, host, wanted)
            for phase, us in replay.work_us.items():
                removed[phase][row] = us[row] * (data_share if phase == "data" else rest_share)
    return removed


def _shares_gained(
    replay: Replay, row: int, record: RankRecord, host: _Host, wanted: int
) -> tuple[float, float]:
    """Of the wait for data, and of the rest of a step. An accelerator's own time stays."""
    queued = min(max(readings.load(record, "queued_s") or 0, host.throttled / wanted), 1)
    # Time without a core cannot be more than what the added cores give back.
    rest_share = min(queued, 1 - host.cores / wanted) * record.is_on_cpu
    work = workers.busiest([record], trains=True)
    if not (work and (now := pace.measure(replay, row, work.count))):
        return rest_share, rest_share
    step_s = now.data_s + now.rest_s
    rest_s = now.rest_s
    if record.is_on_cpu:
        rest_s = min(max(now.train_cpu_s / host.threads[0], rest_s - queued * step_s), rest_s)
    freed = replace(now, rest_s=rest_s, receive_s=0.0, cores=wanted / len(host.records))
    data_s = freed.step_s(work.count) - rest_s
    return max(1 - data_s / now.data_s, 0), 1 - rest_s / now.rest_s
