"""The line, or the class, that a phase's lost time is spent in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from perfkit.analysis.findings.replay import Replay
from perfkit.phases import phase_of

# Kernels run there, so on an accelerator a sample lands on whichever line happens to sync.
_DEVICE_WORK = ("h2d", "forward", "backward", "optimizer", "validation")
# In other phases the host is responsible unless it spent much longer there than the device did.
_HOST_RESPONSIBLE_RATIO = 1.5
_NO_LINE = ("gc", "comm")


def where(
    replay: Replay, phase: str, rows: Sequence[int], steps: Collection[int] | None = None
) -> str | None:
    """For these ranks (by row), in these steps or in all. What their peers do too is discounted."""
    slot = _heaviest_slot(replay, phase, rows) if phase in ("callbacks", "logging") else phase
    owner = slot.partition("/")[2]
    line = None
    if phase == "data" and (loaders := _loaders_with_workers(replay, rows[0])):
        line = loaders[0].get("where")
    elif phase not in _NO_LINE and _host_is_responsible(replay, phase, rows):
        seconds = _sampled_s(replay, slot, rows, steps)
        peers = [row for row in range(len(replay.taken)) if row not in rows]
        if peers and steps is None:
            seconds -= _sampled_s(replay, slot, peers, None)
        line = seconds.most_common(1)[0][0] if seconds else None
    return f"{owner} ({line})" if owner and line else owner or line


def _heaviest_slot(replay: Replay, phase: str, rows: Sequence[int]) -> str:
    account = replay.account
    slots = [slot for slot in account.slots if phase_of(slot) == phase]
    return max(slots, key=lambda slot: account.slot_us(slot)[list(rows)][:, account.steady].sum())


def _loaders_with_workers(replay: Replay, row: int) -> list[dict[str, str]]:
    loaders = replay.account.run.ranks[row].of_kind("loader")
    return loaders if all(loader.get("num_workers") for loader in loaders) else []


def _host_is_responsible(replay: Replay, phase: str, rows: Sequence[int]) -> bool:
    account, host = replay.account, replay.host
    if account.run.header["environment"].get("device", "cpu").startswith("cpu") or phase == "data":
        return True
    if phase in _DEVICE_WORK or account is host:
        return False
    host_us, device_us = (
        a.phase_us[phase][list(rows)].sum(dtype=np.float64) for a in (host, account)
    )
    return bool(
        device_us / _HOST_RESPONSIBLE_RATIO <= host_us <= device_us * _HOST_RESPONSIBLE_RATIO
    )


def _sampled_s(
    replay: Replay, slot: str, rows: Sequence[int], steps: Collection[int] | None
) -> Counter[str]:
    """The mean rank's seconds at each line."""
    account = replay.account
    unsteady = set(account.steps[~account.steady].tolist())
    seconds: Counter[str] = Counter()
    for row in rows:
        for line in account.run.ranks[row].of_kind("stacks"):
            for step, sampled_slot, location, sampled_s in line["rows"]:
                if sampled_slot == slot and (
                    step not in unsteady if steps is None else step in steps
                ):
                    seconds[location] += sampled_s / len(rows)
    return seconds
