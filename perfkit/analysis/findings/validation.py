"""Validation that takes much of the run, and the part of it to mend."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from perfkit.analysis import hot_lines, validation, workers
from perfkit.analysis.findings import (
    blame,
    lines,
    loader_advice,
    pace,
    remedies,
    trainer_words,
    wording,
    worker_count,
)
from perfkit.analysis.findings.finding import Advice, Finding
from perfkit.analysis.findings.replay import Replay
from perfkit.analysis.samples import Sampled, total_s
from perfkit.analysis.workers import LoaderWork
from perfkit.core.locations import PLUMBING
from perfkit.runs.record import Values

# Data or metrics are the thing to mend from this share of validation up. The model's part is what
# validation is for, so it can only be done less.
_PART_SHARE = 0.4
_DOING = {"data": "waiting for its data", "metrics": "metrics, and gathering what they need"}
# Joining predictions is named if it has this much of that time, since the metric then pays for
# their size too.
_JOINING_SHARE = 0.25
# Workers that explain less of a batch's time than this are not its cause, but their starting is.
_WORKERS_PACE = 0.7


def refined(replay: Replay, finding: Finding, gains_us: Values) -> Finding:
    """`finding` prices the whole of validation. Gives that of its part, where one stands out."""
    less_often = _less_often(replay, replay.share(gains_us))
    shares = validation.shares(replay.times, replay.samples)
    if not shares:
        return replace(finding, advice=less_often)
    evidence = finding.evidence | {f"{part}_share": share for part, share in shares.items()}
    part = max(_DOING, key=shares.__getitem__)
    if shares[part] < _PART_SHARE:
        return replace(finding, advice=less_often, evidence=evidence)
    sampled = [each for each in replay.samples.of("validation") if validation.part_of(each) == part]
    if part == "metrics" and not replay.times.is_on_cpu:
        sampled = [each for each in sampled if each.slot == "validation"]
    where = lines.heaviest(sampled) if _has_a_line(sampled) else None
    if part == "data":
        where = blame.line_in_workers(replay, "validation/data", range(len(replay.taken))) or where
    finding = replace(
        finding,
        message=f"{finding.message}, and {shares[part]:.0%} of that is {_DOING[part]}",
        where=where,
        advice=_for_data(replay, shares[part], gains_us)
        if part == "data"
        else _for_metrics(replay, sampled),
        evidence=evidence,
    )
    return replay.priced(gains_us * np.float32(shares[part]), finding)


def _has_a_line(sampled: list[Sampled]) -> bool:
    """A framework's own line, such as its wait for a worker, is no help."""
    return any(
        each.stack[hot_lines.depth_to_blame(each.stack)].owner != PLUMBING for each in sampled
    )


def _less_often(replay: Replay, share: float) -> Advice:
    fewer = replay.times.run.header.get("setting_names", {}).get("validation_batches")
    text = f"Validate less often, or on fewer batches{f' (`{fewer}`)' if fewer else ''}."
    advice = trainer_words.less_often(replay, "validation", share)
    return replace(advice, text=f"{text} {advice.text}") if advice else Advice(text)


def _for_data(replay: Replay, share: float, gains_us: Values) -> Advice:
    count, persistent = (
        trainer_words.name(replay, setting) for setting in ("num_workers", "persistent_workers")
    )
    text = (
        f"Give the validation loader more `{count}`, with `{persistent}=True` so that they are "
        "not started each time, or prepare its samples once."
    )
    advice = Advice(text)
    if work := workers.busiest(replay.times.run.ranks, trains=False):
        advice = _with_workers(replay, work, share, gains_us) or advice
        advice = replace(advice, aside=worker_count.describe(work))
    if mistake := loader_advice.find_mistake(replay, "validation/data", 0, 0, {}):
        return replace(advice, text=f"{mistake.remedy} {advice.text}")
    return advice


def _with_workers(
    replay: Replay, work: LoaderWork, share: float, gains_us: Values
) -> Advice | None:
    """None unless the workers' pace is what validation waits for."""
    now = pace.of_validation(replay, work, share)
    if now is None or now.load_s / work.count < _WORKERS_PACE * (now.data_s + now.rest_s):
        return None
    if (best := now.best_workers()) <= work.count:
        return Advice("More workers would find no core: prepare its samples once, and keep them.")
    lost_s = replay.lost_s(gains_us * np.float32(share * now.saved_share(best)))
    speedup, name = replay.speedup(lost_s) or 1.0, trainer_words.name(replay, "num_workers")
    return Advice(
        f"On the validation loader, `{name}={best}` makes the run {wording.faster(speedup)}. Or "
        "prepare its samples once.",
        trainer_words.action(replay, "num_workers", best),
        {"num_workers": work.count, "action_speedup": speedup},
    )


def _for_metrics(replay: Replay, sampled: list[Sampled]) -> Advice:
    joining = lines.doing(replay, sampled, "joining predictions")
    if joining and total_s(joining) >= _JOINING_SHARE * total_s(sampled):
        return remedies.for_activity(replay, "joining predictions", joining)
    if (main := lines.main_activity(sampled)) and main[0] != "metrics":
        return remedies.for_activity(replay, *main)
    return Advice(
        "Keep only what the metrics need from each batch, and compute them once, at the end, with "
        "whole-tensor operations."
    )
