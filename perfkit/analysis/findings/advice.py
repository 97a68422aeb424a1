"""What to do about a cause, from what was recorded. Nothing that is already set is suggested."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from perfkit.analysis import readings
from perfkit.analysis.findings.replay import Replay
from perfkit.analysis.words import counted
from perfkit.phases import BUFFERS, DISPATCH, GRADIENTS
from perfkit.runs.record import RankRecord

# A core that was idle for less than this share of the run is not free.
_FREE_SHARE = 0.6

_FIXED = {
    "validation": "Validate less often or on fewer batches, or give its loader more workers.",
    "checkpoint": "Save less often, to a faster disk, or in the background.",
    "logging": "Log less often, or have the logger buffer its writes and flush in the background.",
    "callbacks": "Run that work less often, or move it off the training thread.",
    "gc": (
        "Call `gc.freeze()` after set-up, so that collections skip long-lived objects. With "
        "several ranks, `gc.disable()` and a `gc.collect()` on the same steps make the pauses "
        "overlap."
    ),
    "compile": (
        "Pad inputs to a few fixed shapes, or mark the sizes that vary as dynamic. "
        "TORCH_LOGS=recompiles says what changed each time."
    ),
    "imbalance": "Give the ranks equal work in each step: group samples by length, or pack them.",
    "growth": (
        "Look for a list, cache or graph that grows with each step, for inputs that get longer, or "
        "for a device that is throttling."
    ),
    "other": (
        "This is code between the framework's hooks. Run it less often, or put it in "
        "`perfkit.phase(...)` if it belongs to a phase."
    ),
    "optimizer": (
        "Check that the update is fused (`fused=True`) and that nothing in it reads tensors back. "
        "More samples for each update also spread its cost."
    ),
}


def advise(replay: Replay, cause: str, rows: Sequence[int], *, on_some_ranks: bool = False) -> str:
    record = replay.account.run.ranks[rows[0]]
    if cause == "data":
        return _data(replay, rows, on_some_ranks)
    if cause == "h2d":
        return _h2d(record)
    if cause == "comm":
        return _comm(replay)
    if on_some_ranks and cause in ("forward", "backward", "optimizer"):
        return (
            f"Check whether {_place(record)} gets more work than its peers, or is throttled or "
            "shared with another process."
        )
    return _FIXED[cause]


def _place(record: RankRecord) -> str:
    environment = record.header["environment"]
    return f"{environment.get('device')} on {environment.get('host')}"


def _loader(record: RankRecord) -> dict[str, Any]:
    """Of several, the one with the fewest workers."""
    loaders = [line for line in record.of_kind("loader") if "num_workers" in line]
    return min(loaders, key=lambda loader: loader["num_workers"], default={})


def _data(replay: Replay, rows: Sequence[int], on_some_ranks: bool) -> str:
    account = replay.account
    record = account.run.ranks[rows[0]]
    loader = _loader(record)
    if DISPATCH in account.slots:
        return (
            "Rank 0 fetches for every rank. Set `dispatch_batches=False` in Accelerate's "
            "`DataLoaderConfiguration`, and have each rank read its own shard."
        )
    if not loader:
        return "Prepare batches ahead of the loop, in a `DataLoader` with workers."
    workers = loader["num_workers"]
    data_us = account.phase_us["data"][list(rows)][:, account.steady]
    at_start = account.fact("starts_epoch")[list(rows)][:, account.steady] > 0
    if workers and at_start.mean() < 0.5 and data_us[at_start].sum() > data_us.sum() / 2:
        if loader.get("persistent_workers"):
            return "Most of it is lost as each epoch refills the queue: use longer epochs."
        return "Most of it is lost as an epoch starts its workers: set `persistent_workers=True`."

    advice = _workers(replay, rows, workers)
    if on_some_ranks:
        host = record.header["environment"].get("host")
        advice += f" The other ranks keep up, so check this one's shard, and the disk of {host}."
    return advice


def _workers(replay: Replay, rows: Sequence[int], workers: int) -> str:
    run = replay.account.run
    record = run.ranks[rows[0]]
    host = record.header["environment"].get("host")
    sharing = sum(run.ranks[row].header["environment"].get("host") == host for row in rows)
    idle = readings.load(record, "idle_core_s")
    if idle is None:
        return f"`num_workers` is {workers}: raise it if cores are free, or make a sample cheaper."
    free = math.floor(idle + 1 - _FREE_SHARE)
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
    data_us = float(replay.host.phase_us["data"][list(rows)].mean(dtype=np.float64))
    step_us = float(replay.host.step_us[list(rows)].mean(dtype=np.float64))
    needed = math.ceil((workers * step_us or data_us) / max(step_us - data_us, 1))
    suggested = min(max(needed, workers + 1), workers + max(free // sharing, 1))
    are = "is" if free == 1 else "are"
    return (
        f"`num_workers` is {workers} and {counted(free, 'core')} {are} idle: "
        f"set `num_workers={suggested}`."
    )


def _h2d(record: RankRecord) -> str:
    if record.header["environment"].get("device", "cpu").startswith("cpu"):
        return (
            "Nothing is copied on a CPU, so this is a transfer hook's work: move it to the loader."
        )
    if _loader(record).get("pin_memory") is False:
        return "`pin_memory` is off: set `pin_memory=True`, and copy with `non_blocking=True`."
    return "Send fewer bytes (a smaller dtype, converted on the device) in fewer tensors."


def _comm(replay: Replay) -> str:
    account = replay.account
    slots = [slot for slot in account.slots if slot.startswith("comm")]
    heaviest = max(slots, key=lambda slot: account.slot_us(slot)[:, account.steady].min(0).sum())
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
