"""How many workers a loader should have."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from perfkit.analysis import cores, readings
from perfkit.analysis.findings import trainer_words, wording
from perfkit.analysis.findings.finding import Advice
from perfkit.analysis.findings.pace import MOST_WORKERS, Pace
from perfkit.analysis.findings.replay import Replay
from perfkit.analysis.summary_types import Evidence
from perfkit.analysis.words import counted, duration
from perfkit.analysis.workers import LoaderWork
from perfkit.runs.lines import Loader

# A core that was idle for less than this share of the run is not free.
_FREE_SHARE = 0.6
_LEAST_SPEEDUP = 1.05
_BLOCKED_SHARE, _CROWDED_SHARE = 0.5, 0.3
_STATES = {"computing": "computing", "blocked": "blocked", "queued": "waiting for a core"}
_LEAST_STATE_SHARE = 0.05
_OWN_PART = " Each worker of an iterable dataset must read its own part, or samples repeat."


def by_pace(
    replay: Replay, rows: Sequence[int], loader: Loader, now: Pace, work: LoaderWork | None
) -> Advice:
    name, best = trainer_words.name(replay, "num_workers"), now.best_workers()
    speedup, aside = now.speedup(replay, rows, best), describe(work) if work else ""
    evidence: Evidence = {
        "num_workers": now.workers,
        "idle_cores": _idle_cores(replay, rows[0]),
        "workers_needed": math.ceil(now.load_s / now.rest_s),
        "blocked_share": now.blocked_share,
    }
    is_crowded = work is not None and work.states["queued"] >= _CROWDED_SHARE
    if best > now.workers and speedup >= _LEAST_SPEEDUP:
        gain = f"`{name}={best}` makes the run {wording.faster(speedup)}"
        text = f"`{name}` is {now.workers}, and {_more(replay, rows[0], now, gain)}"
    elif best < now.workers and is_crowded:
        text = (
            f"The workers crowd each other out, and `{name}={best}` does as well as {now.workers}. "
            f"To gain, {_cheaper_or_more_cores(replay, rows[0], now)}."
        )
    else:
        why = _why_no_more(now)
        cheaper = _cheaper_or_more_cores(replay, rows[0], now)
        more = "more" if now.workers else "workers"
        text = f"`{name}` is {now.workers}, and {more} would not help, since {why}: {cheaper}."
        return Advice(text, None, evidence, aside)
    text += _effect_on_data(loader, now.workers, best)
    action = trainer_words.action(replay, "num_workers", best)
    return Advice(text, action, evidence | {"action_speedup": speedup}, aside)


def describe(work: LoaderWork) -> str:
    states = sorted(work.states.items(), key=lambda item: -item[1])
    shares = ", ".join(
        f"{s:.0%} {_STATES[state]}" for state, s in states if s >= _LEAST_STATE_SHARE
    )
    batch_s = work.totals.busy_s / work.totals.batches
    return f"A worker takes {duration(batch_s)} a batch: {shares}."


def _keep_up(now: Pace) -> bool:
    return now.workers > 0 and now.step_s(now.workers) <= now.rest_s + now.receive_s


def _why_no_more(now: Pace) -> str:
    if _keep_up(now):
        return "they keep up on average"
    if now.cores * now.step_s(MOST_WORKERS) <= (now.load_cpu_s + now.train_cpu_s) * _LEAST_SPEEDUP:
        return "no core is idle"
    return "starting them and taking their batches would cost as much"


def _more(replay: Replay, row: int, now: Pace, gain: str) -> str:
    if now.blocked_share >= _BLOCKED_SHARE:
        return (
            f"loading is mostly blocked, as on a disk or the network, which needs no core: {gain}, "
            "if the storage can serve that many. Or move the data nearer."
        )
    text = f"there is CPU time for more: {gain}{_with_fewer_threads(replay, row, now)}."
    if (
        now.load_s / now.best_workers() > now.rest_s * _LEAST_SPEEDUP
        and now.best_workers() < MOST_WORKERS
    ):
        text += f" For the rest, {_cheaper_or_more_cores(replay, row, now)}."
    return text


def _with_fewer_threads(replay: Replay, row: int, now: Pace) -> str:
    """On a CPU, an operator lasts as long as the thread that shares its core with a worker."""
    run = replay.times.run
    records = cores.on_same_host(run, run.ranks[row])
    left = max(math.floor(cores.allowed(records) / len(records)) - now.best_workers(), 1)
    threads = run.ranks[row].header["environment"].get("threads") or 1
    return f", with `OMP_NUM_THREADS={left}`" * (replay.times.is_on_cpu and threads > left)


def _cheaper_or_more_cores(replay: Replay, row: int, now: Pace) -> str:
    run = replay.times.run
    records = cores.on_same_host(run, run.ranks[row])
    cheaper = "make that line cheaper, or do its work once ahead of training"
    wanted = len(records) * (now.load_cpu_s + now.train_cpu_s) / now.rest_s
    if _keep_up(now) or wanted <= cores.allowed(records):
        return cheaper
    if not cores.is_confined(records):
        return f"{cheaper}, or use a host with {math.ceil(wanted)} cores"
    wanted = min(wanted, records[0].header["environment"].get("host_cores") or wanted)
    return f"{cheaper}, or {cores.ask_for(records, wanted)[0]}"


def _effect_on_data(loader: Loader, before: int, after: int) -> str:
    if not loader.get("iterable"):
        return " The order of samples stays, but random augmentation draws other numbers."
    return " The order of samples changes." + _OWN_PART * (before < 2 <= after)


def _idle_cores(replay: Replay, row: int) -> int | None:
    idle = readings.load(replay.times.run.ranks[row], "idle_core_s")
    return None if idle is None else math.floor(max(idle, 0) + 1 - _FREE_SHARE)


def by_idle_cores(replay: Replay, rows: Sequence[int], loader: Loader) -> Advice:
    """For a record that does not tell whether loading computes or is blocked."""
    records = [replay.times.run.ranks[row] for row in rows]
    name, workers = trainer_words.name(replay, "num_workers"), loader["num_workers"]
    free = _idle_cores(replay, rows[0])
    evidence: Evidence = {"num_workers": workers, "idle_cores": free}
    if not free:
        return Advice(f"`{name}` is {workers}{_without_idle_cores(free, workers)}", None, evidence)
    # Enough workers that together they make a batch in the time that the rest of a step takes.
    data_us, step_us = (
        float(us[list(rows)].compress(replay.host.steady, 1).mean(dtype=np.float64))
        for us in (replay.host.phase_us["data"], replay.host.step_us)
    )
    needed = math.ceil((workers * step_us or data_us) / max(step_us - data_us, 1))
    hosts = [record.header["environment"].get("host") for record in records]
    suggested = min(max(needed, workers + 1), workers + max(free // hosts.count(hosts[0]), 1))
    text = (
        f"`{name}` is {workers} and {counted(free, 'core')} {'is' if free == 1 else 'are'} idle: "
        f"set `{name}={suggested}`."
    )
    if needed > suggested:
        text += (
            f" Some waiting will remain. If loading waits for a disk or the network, and needs no "
            f"core, go up to {needed} workers."
        )
    if loader.get("iterable") and workers < 2 <= suggested:
        text += _OWN_PART
    evidence["workers_needed"] = needed
    return Advice(text, trainer_words.action(replay, "num_workers", suggested), evidence)


def _without_idle_cores(idle_cores: int | None, workers: int) -> str:
    if idle_cores is None:
        return ": raise it if cores are free, or make a sample cheaper."
    if workers:
        return (
            " and no core is idle, so more help only if loading waits for a disk or the network. "
            "Otherwise make a sample cheaper, for example by preprocessing once, ahead of training."
        )
    return (
        ", but no core is idle, so workers help only if loading waits for a disk or the network. "
        "Otherwise preprocess once, ahead of training."
    )
