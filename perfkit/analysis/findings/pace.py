"""How long a step would take with another number of workers, or of cores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from perfkit.analysis import cores, readings, workers
from perfkit.analysis.findings.replay import Replay
from perfkit.analysis.samples import is_waiting_for_a_worker, total_s
from perfkit.analysis.workers import LoaderWork
from perfkit.runs.record import RankRecord, Values
from perfkit.runs.workers_line import FetchesLine

#: Each worker takes memory, and storage seldom serves more.
MOST_WORKERS = 32
# Workers that only just keep up fall behind at each hiccup.
_HEADROOM = 1.1
# A worker more must gain this much.
_WORTH_A_WORKER = 1.04
# Before there are workers to measure: taking a batch from one, and forking and ending one.
_RECEIVE_S, _START_S = 0.001, 0.03


@dataclass(frozen=True, kw_only=True)
class Pace:
    """Seconds are for one steady step."""

    workers: int
    #: The wait for data, and all the rest.
    data_s: float
    rest_s: float
    #: The part of the wait in which the training thread takes a batch that is ready.
    receive_s: float
    #: The training thread's CPU time in the wait.
    fetch_cpu_s: float
    #: What one worker with a core of its own takes to load the step, and its CPU time in that.
    load_s: float
    load_cpu_s: float
    train_cpu_s: float
    #: Those that the rank and its workers use, and their part of the idle ones.
    cores: float
    batches: float

    @property
    def blocked_share(self) -> float:
        return max(1 - self.load_cpu_s / self.load_s, 0)

    def step_s(self, count: int, headroom: float = 1.0) -> float:
        """Training, the workers or the cores set the pace, whichever is slowest."""
        if not count:
            return self.rest_s + self.load_s
        on_cores_s = (self.load_cpu_s + self.train_cpu_s) / self.cores
        return max(self.rest_s + self.receive_s, headroom * self.load_s / count, on_cores_s)

    def best_workers(self) -> int:
        """The fewest that do nearly as well as any number would."""
        least_s = self.step_s(MOST_WORKERS, _HEADROOM)
        counts = range(1, MOST_WORKERS + 1)
        return next(n for n in counts if self.step_s(n, _HEADROOM) <= _WORTH_A_WORKER * least_s)

    def saved_share(self, count: int) -> float:
        """Of the wait for data. What the model does not explain of a step shrinks with the rest."""
        step_s = self.data_s + self.rest_s
        return min(step_s * (1 - self.step_s(count) / self.step_s(self.workers)) / self.data_s, 1)

    def speedup(self, replay: Replay, rows: Sequence[int], count: int) -> float:
        """Of the whole run, with that many workers."""
        lost_s = seconds_gained(replay, rows, self.saved_share(count))
        # Each epoch starts the new workers, and waits for its first batch.
        epochs = float(replay.times.fact("starts_epoch")[rows[0]].sum()) or 1.0
        first_batch_s = 0.0 if self.workers else self.load_s / self.batches
        lost_s -= epochs * (first_batch_s + _START_S * max(count - self.workers, 0))
        return replay.speedup(max(lost_s, 0)) or 1.0


def seconds_gained(replay: Replay, rows: Sequence[int], share: float) -> float:
    """Over the run, if these ranks waited that much less for data."""
    removed_us = np.zeros_like(replay.comm_us)
    removed_us[list(rows)] = replay.work_us["data"][list(rows)] * np.float32(share)
    return replay.lost_s(replay.gains_us(removed_us))


def crowded_out_us(replay: Replay) -> Values:
    """What training on the CPU loses to its workers outside `data`, by waiting for a core."""
    lost_us = np.zeros_like(replay.comm_us)
    rest_us = replay.sum([phase for phase in replay.work_us if phase != "data"])
    for row, record in enumerate(replay.times.run.ranks):
        work = workers.busiest([record], trains=True) if record.is_on_cpu else None
        if work and (now := measure(replay, row, work.count)):
            queued_s = (readings.load(record, "queued_s") or 0) * (now.data_s + now.rest_s)
            queued_s -= now.data_s * (_fetch_shares(record) or (0, 0))[1]
            share = min(max(queued_s, 0), now.load_cpu_s, now.rest_s / 2) / now.rest_s
            lost_us[row] = rest_us[row] * share
    return lost_us


def measure(replay: Replay, row: int, count: int) -> Pace | None:
    """For a rank whose loader has `count` workers. None if the record does not tell."""
    record, host = replay.times.run.ranks[row], replay.host
    steady = host.steady & host.taken[row]
    idle, own = (readings.load(record, name) for name in ("idle_core_s", "process_cpu_s"))
    if not steady.any() or idle is None or own is None:
        return None
    data_s, waits_s, step_s = (
        float(us[row, steady].mean(dtype=np.float64)) / 1e6
        for us in (host.phase_us["data"], host.phase_us["wait"], host.step_us)
    )
    batches = float(host.fact("batches")[row, steady].mean()) or 1.0
    work = workers.busiest([record], trains=True) if count else None
    loading = _in_workers(work, batches) if work else None if count else _in_place(record, data_s)
    if not (loading and loading[0] and 0 < data_s < step_s):
        return None
    load_s, load_cpu_s = loading
    rest_s = max(step_s - data_s - waits_s, _rest_on_device_s(replay, row), 1e-6)
    used_s = own * step_s + (load_cpu_s if count else 0)
    # Idle threads of torch's spin for a while, which is no work.
    busy_threads = record.header["environment"].get("threads", 1) if record.is_on_cpu else 1
    receive_s = data_s * _receiving_share(replay, row) if count else _RECEIVE_S * batches
    return Pace(
        workers=count,
        data_s=data_s,
        rest_s=rest_s,
        receive_s=receive_s,
        fetch_cpu_s=data_s * (_fetch_shares(record) or (0, 0))[0],
        load_s=load_s,
        load_cpu_s=load_cpu_s,
        train_cpu_s=min(max(used_s - load_cpu_s, 0), busy_threads * rest_s + receive_s),
        cores=free_cores(replay, record, used_s / step_s),
        batches=batches,
    )


def free_cores(replay: Replay, record: RankRecord, used: float) -> float:
    """Those that a rank uses, and its part of the idle ones. Even a full host gives it a turn."""
    records = cores.on_same_host(replay.times.run, record)
    idle = max(readings.load(record, "idle_core_s") or 0, 0)
    return max(used + idle / len(records), min(cores.allowed(records) / len(records), 1))


def of_validation(replay: Replay, work: LoaderWork, data_share: float) -> Pace | None:
    """For one batch of validation, in place of a step. `data_share` is of validation's time."""
    times, record = replay.host, replay.times.run.ranks[0]
    batch_s = sum(times.phases_s(row)["validation"] for row in range(len(times.ranks)))
    batch_s /= work.totals.batches
    load_s, load_cpu_s = _in_workers(work, 1)
    if not (batch_s and load_s > 0 and 0 < data_share < 1):
        return None
    rest_s = batch_s * (1 - data_share)
    records = cores.on_same_host(times.run, record)
    return Pace(
        workers=work.count,
        data_s=batch_s * data_share,
        rest_s=rest_s,
        receive_s=_RECEIVE_S,
        fetch_cpu_s=0,
        load_s=load_s,
        load_cpu_s=load_cpu_s,
        train_cpu_s=rest_s,
        cores=cores.allowed(records) / len(records),
        batches=1,
    )


def _in_workers(work: LoaderWork, batches: float) -> tuple[float, float]:
    totals = work.totals
    a_step = batches / totals.batches
    after_batches_s = work.work_s - totals.busy_s
    return (work.work_s - totals.queued_s) * a_step, (totals.cpu_s + after_batches_s) * a_step


def _in_place(record: RankRecord, data_s: float) -> tuple[float, float] | None:
    shares = _fetch_shares(record)
    return (data_s * (1 - shares[1]), data_s * shares[0]) if shares else None


def _fetch_shares(record: RankRecord) -> tuple[float, float] | None:
    """Of the training thread's time in a fetch: on the CPU, and waiting for a core."""
    lines = record.lines_of(FetchesLine)
    if not (seconds := sum(line["seconds"] for line in lines)):
        return None
    cpu_s, queued_s = sum(e["cpu_s"] for e in lines), sum(e["queued_s"] for e in lines)
    return min(cpu_s / seconds, 1), min(queued_s / seconds, 1)


def _rest_on_device_s(replay: Replay, row: int) -> float:
    """A host that runs ahead of the device sees less of a step than there is."""
    times = replay.times
    if times is replay.host or not (steady := times.steady & times.taken[row]).any():
        return 0.0
    rest_us = times.step_us[row] - times.phase_us["data"][row] - times.phase_us["wait"][row]
    return float(rest_us[steady].mean(dtype=np.float64)) / 1e6


def _receiving_share(replay: Replay, row: int) -> float:
    sampled = [each for each in replay.samples.of("data") if each.row == row]
    own = [each for each in sampled if not (each.worker_part or is_waiting_for_a_worker(each))]
    return total_s(own) / total_s(sampled) if own else 0.0
