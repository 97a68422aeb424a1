"""What to do about a cause, from what was recorded. Nothing that is already set is suggested."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from perfkit.analysis import readings
from perfkit.analysis.findings import blame, threads, wording
from perfkit.analysis.findings.replay import Replay, on_cpu
from perfkit.analysis.words import counted
from perfkit.phases import BUFFERS, DISPATCH, GRADIENTS
from perfkit.runs.record import RankRecord

# A core that was idle for less than this share of the run is not free.
_FREE_SHARE = 0.6
# Workers that are too few make every `num_workers`-th fetch wait. Waits that are this many times
# rarer than that come from the odd slow batch.
_RARE_RATIO = 10
# Another callback or logger is mentioned if it has this much of the phase.
_MENTIONED_SHARE = 0.2

FOR_GROWTH = (
    "Look for a list, cache or graph that grows with each step, for inputs that get longer, or for "
    "a device that is throttling."
)
FOR_RECOMPILES = (
    "TORCH_LOGS=recompiles says what changed each time. If it is a shape, pad inputs to a few "
    "fixed ones, or let that size be dynamic."
)
_FIXED = {
    "validation": "Validate less often or on fewer batches, or speed up its loader.",
    "checkpoint": "Save less often, to a faster disk, or in the background.",
    "logging": "Log less often, or have the logger buffer its writes and flush in the background.",
    "callbacks": "Run that work less often, or move it off the training thread.",
    "other": (
        "This is code between the framework's hooks. Run it less often, or put it in "
        "`perfkit.phase(...)` if it belongs to a phase."
    ),
}


def for_phase(replay: Replay, phase: str, rows: Sequence[int]) -> str:
    """For these ranks (by row), which may be all of them."""
    records = [replay.account.run.ranks[row] for row in rows]
    on_some_ranks = len(rows) < len(replay.taken)
    if phase == "data":
        return _data(replay, rows, on_some_ranks)
    if phase == "h2d":
        return _h2d(replay, rows[0])
    if phase == "gc":
        return _gc(records)
    if phase in ("callbacks", "logging"):
        return _FIXED[phase] + _other_owners(replay, phase, rows)
    if phase in _FIXED:
        return _FIXED[phase]
    if phase == "optimizer" and not on_some_ranks:
        return _optimizer(_environment(records[0]))
    environment = _environment(records[0])
    return _starved(records) + (
        f"Check whether {environment.get('device')} on {environment.get('host')} gets more work "
        "than its peers, or is throttled or shared with another process."
    )


def for_imbalance(replay: Replay) -> str:
    return _starved(replay.account.run.ranks) + (
        "If batches differ in size, give the ranks equal work in each step: group samples by "
        "length, or pack them."
    )


def for_stalls(replay: Replay, rows: Sequence[int]) -> str:
    return _starved([replay.account.run.ranks[row] for row in rows]) + (
        "Look for something that runs now and then: a lock, a network or disk call, or an "
        "allocation."
    )


def for_communication(heaviest: str) -> str:
    if heaviest == GRADIENTS:
        return (
            "It is the gradients' all-reduce: accumulate over more batches, or compress gradients. "
            "`perfkit bandwidth` shows whether the link is as fast as it should be."
        )
    if heaviest == BUFFERS:
        return "It is DDP's broadcast of buffers: turn `broadcast_buffers` off if they may differ."
    if heaviest == DISPATCH:
        return "It is rank 0 sending every batch: set `dispatch_batches=False`."
    return (
        "It is gathers and barriers outside backward: call them less often, such as when logging."
    )


def _environment(record: RankRecord) -> dict[str, Any]:
    environment: dict[str, Any] = record.header["environment"]
    return environment


def _starved(records: Sequence[RankRecord]) -> str:
    """A host that is short of cores makes equal ranks and equal steps look unequal."""
    share = threads.queued_share(records) or 0
    if share < threads.STARVED_SHARE:
        return ""
    return f"Training waited {share:.0%} of the time for a core, so first free some on its host. "


def _gc(records: Sequence[RankRecord]) -> str:
    advice = "Call `gc.freeze()` after set-up, so that collections skip long-lived objects."
    if _environment(records[0]).get("gc_frozen"):
        advice = "Keep fewer Python objects alive: hold data in arrays, not in lists of objects."
    advice += " If your own code calls `gc.collect()`, call it less often."
    if len(records) > 1:
        advice += " Collections that are made on the same steps on every rank overlap."
    return advice


def _optimizer(environment: dict[str, Any]) -> str:
    listed = environment.get("optimizers")
    advice = (
        "Check that nothing in the update, its clipping or its scheduler reads tensors back. More "
        "samples for each update also spread its cost."
    )
    # `fused` is null for an optimizer that has no such option.
    for optimizer in listed if isinstance(listed, list) else ():
        if isinstance(optimizer, dict) and optimizer.get("fused") is False:
            return f"{optimizer.get('class')} is not fused: set `fused=True`. {advice}"
    return advice


def _other_owners(replay: Replay, phase: str, rows: Sequence[int]) -> str:
    totals_us = blame.slot_totals_us(replay, phase, rows)
    total_us = sum(totals_us.values())
    return "".join(
        f" {owner} takes {totals_us[slot] / total_us:.0%} of that time, and of that gain."
        for slot in sorted(totals_us, key=totals_us.__getitem__, reverse=True)[1:]
        if (owner := slot.partition("/")[2]) and totals_us[slot] > _MENTIONED_SHARE * total_us
    )


def _h2d(replay: Replay, row: int) -> str:
    if on_cpu(replay.account.run.ranks[row]):
        return (
            "Nothing is copied on a CPU, so this is a transfer hook's work: move it to the loader."
        )
    if blame.slowest_loader(replay, row).get("pin_memory") is False:
        return "`pin_memory` is off: set `pin_memory=True`."
    return "Send fewer bytes (a smaller dtype, converted on the device) in fewer tensors."


def _data(replay: Replay, rows: Sequence[int], on_some_ranks: bool) -> str:
    loader = blame.slowest_loader(replay, rows[0])
    if DISPATCH in replay.account.slots:
        return (
            "Rank 0 fetches for every rank. Set `dispatch_batches=False` in Accelerate's "
            "`DataLoaderConfiguration`, and have each rank read its own shard."
        )
    if not loader:
        return "Prepare batches ahead of the loop, in a `DataLoader` with workers."
    workers = loader["num_workers"]
    if blame.is_lost_at_epoch_starts(replay, rows):
        if not workers:
            return (
                "Most of it is lost as an epoch starts: do that set-up once, or use longer epochs."
            )
        if loader.get("persistent_workers"):
            return "Most of it is lost as each epoch refills the queue: use longer epochs."
        return "Most of it is lost as an epoch starts its workers: set `persistent_workers=True`."

    waits = wording.steps_holding_most(replay.work_us["data"][rows[0]])
    if workers and _RARE_RATIO * workers * waits <= len(replay.steps):
        advice = (
            "The workers keep up but for a few slow batches: a larger `prefetch_factor` lets them "
            "work further ahead."
        )
    elif not workers and _RARE_RATIO * waits <= len(replay.steps):
        advice = (
            "Most of it is in a few slow batches, which workers hide only as far as they are "
            "ahead: find those samples, and make them cheaper."
        )
    else:
        advice = _workers(replay, rows, loader)
    if on_some_ranks:
        host = _environment(replay.account.run.ranks[rows[0]]).get("host")
        advice += f" The other ranks keep up, so check this one's shard, and the disk of {host}."
    return advice


def _workers(replay: Replay, rows: Sequence[int], loader: dict[str, Any]) -> str:
    records = [replay.account.run.ranks[row] for row in rows]
    workers = loader["num_workers"]
    idle = readings.load(records[0], "idle_core_s")
    if idle is None:
        return f"`num_workers` is {workers}: raise it if cores are free, or make a sample cheaper."
    free = math.floor(max(idle, 0) + 1 - _FREE_SHARE)
    if not free and workers:
        return (
            f"`num_workers` is {workers} and no core is idle, so more would not help: make a "
            "sample cheaper, for example by preprocessing once, ahead of training."
        )
    if not free:
        return (
            "`num_workers` is 0, but no core is idle, so workers help only if loading waits for a "
            "disk or the network. Otherwise preprocess once, ahead of training."
        )
    # Enough workers that together they make a batch in the time that the rest of a step takes.
    data_us, step_us = (
        float(us[list(rows)].compress(replay.host.steady, 1).mean(dtype=np.float64))
        for us in (replay.host.phase_us["data"], replay.host.step_us)
    )
    needed = math.ceil((workers * step_us or data_us) / max(step_us - data_us, 1))
    hosts = [_environment(record).get("host") for record in records]
    suggested = min(max(needed, workers + 1), workers + max(free // hosts.count(hosts[0]), 1))
    advice = (
        f"`num_workers` is {workers} and {counted(free, 'core')} {'is' if free == 1 else 'are'} "
        f"idle: set `num_workers={suggested}`."
    )
    if needed > suggested:
        advice += (
            f" That gains only a part: it takes {needed} workers to hide it all, and those help "
            "only if loading waits for a disk or the network."
        )
    if loader.get("iterable") and workers < 2 <= suggested:
        advice += " Each worker of an iterable dataset must read its own part, or samples repeat."
    return advice
