"""Settings, by the names that the user's framework has for them."""

from __future__ import annotations

import math

import numpy as np

from perfkit.analysis.findings.finding import Advice
from perfkit.analysis.findings.replay import Replay
from perfkit.analysis.summary_types import Action

# Advice on an interval aims at this share of the run.
_AIMED_SHARE = {"validation": 0.10, "checkpoint": 0.03}
_USUAL_AIMED_SHARE = 0.01
# An interval counts optimizer steps, unless it is one of these.
_IN_EPOCHS = ("check_val_every_n_epoch", "every_n_epochs")
_IN_BATCHES = ("val_check_interval", "refresh_rate")


def name(replay: Replay, setting: str) -> str:
    """What the user's framework calls a setting of PyTorch's."""
    return replay.times.run.header.get("setting_names", {}).get(setting) or setting


def action(replay: Replay, setting: str, value: int | bool) -> Action | None:
    """None where the user's framework has no such setting."""
    named = replay.times.run.header.get("setting_names", {}).get(setting, setting)
    return {"setting": named, "value": value} if named else None


def less_often(replay: Replay, slot: str, share: float) -> Advice | None:
    """For something that takes that share of the run, if a setting says how often it is done.

    None too where no interval that fits the run would do it less often.
    """
    interval = replay.times.run.header.get("intervals", {}).get(slot)
    aimed = _AIMED_SHARE.get(slot, _USUAL_AIMED_SHARE)
    if interval is None or not aimed < share < 1:
        return None
    ratio = share / (1 - share) * (1 - aimed) / aimed
    setting, now = interval["setting"], interval["value"]
    value, once = _round_up(now * ratio), ""
    length = _run_length(replay, setting)
    epoch = _epoch_batches(replay)
    if setting == "val_check_interval" and epoch and now <= epoch < value:
        value, once = epoch, ", which is once an epoch,"  # Lightning refuses more.
    if length is not None and value >= length:
        value, once = length, ", which is once in this run,"
    if value <= now:
        return None
    gained = 1 - (now / value if length is None else (length // value) / (length // now))
    if not gained:
        return None
    return Advice(
        f"`{setting}` is {now}: `{setting}={value}`{once} gains {gained:.0%} of that.",
        {"setting": setting, "value": value},
    )


def _run_length(replay: Replay, setting: str) -> int | None:
    """In the setting's unit. None where it is not known."""
    times = replay.times
    steps = times.run.header.get("last_step")
    if steps is None and times.run.ranks[0].status == "finished":
        steps = int(times.steps[-1]) + 1
    if not steps:
        return None
    if setting not in (*_IN_EPOCHS, *_IN_BATCHES):
        return steps
    batches = steps * float(replay.steady(times.fact("batches"))[0].mean())
    if setting in _IN_BATCHES:
        return round(batches) or None
    epoch = _epoch_batches(replay)
    return round(batches) // epoch if epoch else None


def _epoch_batches(replay: Replay) -> int | None:
    """None until a whole epoch has been seen."""
    starts = np.flatnonzero(replay.times.fact("starts_epoch")[0])
    if len(starts) < 2:
        return None
    return int(replay.times.fact("batches")[0, starts[-2] : starts[-1]].sum()) or None


def _round_up(number: float) -> int:
    """To one significant digit."""
    unit = int(10 ** math.floor(math.log10(max(number, 1))))
    return math.ceil(number / unit) * unit
