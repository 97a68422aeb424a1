"""Lines at which the host waits for the device, which then has nothing to do."""

from __future__ import annotations

import numpy as np

from perfkit.analysis import device, sync_replay
from perfkit.analysis.findings import trainer_words
from perfkit.analysis.findings.finding import Advice, Finding, TimeByPhase
from perfkit.analysis.findings.replay import Replay
from perfkit.analysis.words import listed
from perfkit.runs import syncs_line
from perfkit.runs.syncs_line import SyncRow, SyncsLine

# The price comes from one step, and is good to a few points.
_LEAST_SHARE = 0.08
# A line is priced alone if that gives this much of what all the needed ones would.
_ALONE_SHARE = 0.5
_MOST_OTHERS_NAMED = 3
_DOING = {
    syncs_line.READ: "to read a value back",
    syncs_line.BLOCKING_COPY: "in a blocking copy",
    syncs_line.UNPINNED_COPY: "in a copy from memory that is not pinned",
    syncs_line.SYNCHRONIZE: "in `synchronize`",
    syncs_line.OPERATOR: "in an operator that needs a value from it",
}
_REMEDIES = {
    syncs_line.READ: (
        "Keep the value on the device: add up tensors and read them only when you log, and use "
        "`torch.where` in place of an `if`."
    ),
    syncs_line.BLOCKING_COPY: (
        "Make that tensor on the device, or once ahead of the loop, or copy it from pinned memory "
        "with `non_blocking=True`."
    ),
    syncs_line.UNPINNED_COPY: "Pin that memory, or make the tensor on the device.",
    syncs_line.SYNCHRONIZE: "Take the call out. `perfkit.timer` times code without a wait.",
    syncs_line.OPERATOR: (
        "If that line makes a tensor from Python values, do so once, ahead of the loop. Indexing "
        "by a mask, `nonzero` and `unique` wait for their result's size: multiply by the mask."
    ),
}


def costly_syncs(replay: Replay) -> list[Finding]:
    lines = {
        row: line
        for row, r in enumerate(replay.times.run.ranks)
        if (line := sync_replay.confirmed(r))
    }
    if not lines or not device.has_lag(replay.times):
        return []
    # A rank's probe counts its wait for the others as work, so the least hindered one knows best.
    line = max(lines.values(), key=lambda each: each["saved_share"])
    if not (needed := [row for row in line["rows"] if row["is_needed"]]):
        return []
    first, others = needed[0], needed[1:]
    is_alone = first["saved_share"] >= max(_ALONE_SHARE * line["saved_share"], _LEAST_SHARE)
    share = first["saved_share"] if is_alone else line["saved_share"]
    rows = [
        row for row, each in lines.items() if first["where"] in {r["where"] for r in each["rows"]}
    ]
    removed = _idle_us(replay, line, share, rows)
    gains_us = replay.gains_us(sum(removed.values(), np.zeros_like(replay.comm_us)))
    if not replay.matters(gains_us, _LEAST_SHARE):
        return []
    often = "once" if first["count"] == 1 else f"{first['count']:,} times"
    finding = Finding(
        cause="sync",
        ranks=[] if len(rows) == len(lines) else [replay.times.ranks[row] for row in rows],
        where=first["where"],
        message=(
            f"the host waits for the device {often} a step {_DOING.get(first['kind'], 'there')}, "
            f"and that leaves the device idle for {replay.share(gains_us):.0%} of the time"
        ),
        aside=_others(others, is_alone=is_alone),
        advice=_advice(replay, first),
        evidence={
            "count": first["count"],
            "kind": first["kind"],
            "phase": first["phase"],
            "share": replay.share(gains_us),
        },
        explains=removed,
    )
    return [replay.priced(gains_us, finding)]


def _idle_us(replay: Replay, line: SyncsLine, share: float, rows: list[int]) -> TimeByPhase:
    """That share of a usual step, out of the time in which the device may have been idle."""
    times = replay.times
    idle_us = {
        phase: np.clip(us - replay.steady(device.fed_us(times, phase)), 0, None)
        for phase, us in replay.work_us.items()
        if phase in line["phases"] and phase != "validation"
    }
    whole_us = sum(idle_us.values(), np.zeros_like(replay.comm_us))
    wanted_us = np.zeros((len(whole_us), 1), np.float32)
    wanted_us[rows] = share * np.median(replay.steady(times.step_us)[rows], axis=1, keepdims=True)
    factor = np.minimum(wanted_us / np.maximum(whole_us, 1), 1)
    return {phase: us * factor for phase, us in idle_us.items()}


def _others(others: list[SyncRow], *, is_alone: bool) -> str:
    if not others:
        return ""
    names = [
        row["where"] + (f" (`{row['setting']}`)" if row["setting"] else "")
        for row in others[:_MOST_OTHERS_NAMED]
    ]
    names += [f"{len(others) - len(names)} more"] * (len(others) > len(names))
    if is_alone:
        return f"More would be gained without the waits at {listed(names)} too."
    return f"That gain needs the waits at {listed(names)} to go too."


def _advice(replay: Replay, row: SyncRow) -> Advice:
    match row["setting"]:
        case "logging_nan_inf_filter":
            return Advice(
                "The Trainer checks each loss for NaN, only to keep it out of the logged mean: set "
                "`logging_nan_inf_filter=False`.",
                {"setting": "logging_nan_inf_filter", "value": False},
            )
        case "prog_bar":
            return Advice(
                "A value that is logged with `prog_bar=True` is read back in every step, however "
                "rarely the bar is drawn: set `prog_bar=False`, or log it only now and then.",
                {"setting": "prog_bar", "value": False},
            )
        case "non_blocking":
            name = trainer_words.name(replay, "non_blocking")
            where = " in Accelerate's `DataLoaderConfiguration`" * (name == "non_blocking")
            return Advice(
                f"Each batch is copied with a wait: set `{name}=True`{where}, and have the loader "
                f"pin its batches (`{trainer_words.name(replay, 'pin_memory')}=True`).",
                trainer_words.action(replay, "non_blocking", True),
            )
        case "pin_memory":
            name = trainer_words.name(replay, "pin_memory")
            return Advice(
                f"Only pinned memory is copied without a wait: set `{name}=True`.",
                trainer_words.action(replay, "pin_memory", True),
            )
    return Advice(_REMEDIES.get(row["kind"], _REMEDIES[syncs_line.READ]))
