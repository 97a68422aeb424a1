"""Gradients that are computed, or applied, for nothing."""

from __future__ import annotations

import numpy as np

from perfkit.analysis import setup
from perfkit.analysis.findings import wording
from perfkit.analysis.findings.finding import Advice, Finding
from perfkit.analysis.findings.limits import UNEVEN_SHARE
from perfkit.analysis.findings.replay import Replay
from perfkit.analysis.words import prefixed
from perfkit.runs.lines import UnusedGradients

# Half of a layer's backward is for its weights. The half for its input may still be needed.
_WEIGHTS_SHARE = 0.5
# A language model's table is a smaller part of it, and its optimizer cannot be a sparse one.
_TABLE_SHARE, _UPDATE_SHARE = 0.75, 0.25


def unused(replay: Replay) -> list[Finding]:
    if not (found := setup.recorded(replay.times.run.ranks[0]).get("unused_gradients")):
        return []
    return _for_nothing(
        replay,
        found,
        f"backward computes gradients that no optimizer uses, for {found['share']:.0%} of the "
        f"parameters, most of them in {_named(found['module'])}",
        "If it is meant to be frozen, call `requires_grad_(False)` on it; `eval()` does not do "
        "that. If it is meant to learn, give it to the optimizer.",
    )


def discarded(replay: Replay) -> list[Finding]:
    if not (found := setup.recorded(replay.times.run.ranks[0]).get("discarded_gradients")):
        return []
    modules = " and ".join(map(_named, (found["module"], *found["others"])))
    return _for_nothing(
        replay,
        found,
        f"{found['share']:.0%} of the gradients that backward computes are dropped before their "
        f"optimizer steps, in {modules}",
        "Another optimizer's loss reaches them. Where it must pass through a model, as a "
        "generator's loss does through the critic, call `requires_grad_(False)` on that model "
        "meanwhile. Where it only reads a model's output, as the critic's loss reads the "
        "generator's, `detach()` that output.",
    )


def _named(module: str) -> str:
    return module if " " in module else f"`{module}`"


def _for_nothing(
    replay: Replay, found: UnusedGradients, message: str, remedy: str
) -> list[Finding]:
    if "backward" not in replay.work_us:
        return []
    removed_us = replay.work_us["backward"] * np.float32(_WEIGHTS_SHARE * min(found["share"], 1))
    gains_us = replay.gains_us(removed_us)
    if not replay.matters(gains_us, UNEVEN_SHARE):
        return []
    finding = Finding(
        cause="backward",
        ranks=[],
        message=message,
        advice=Advice(remedy),
        evidence={"unused_parameters": found["parameters"], "share": replay.share(gains_us)},
        explains={"backward": removed_us},
    )
    return [replay.priced(gains_us, finding)]


def dense_tables(replay: Replay) -> list[Finding]:
    recorded = setup.recorded(replay.times.run.ranks[0])
    in_tables = recorded.get("embedding_parameters") or 0
    share = min(in_tables / (recorded.get("trainable_parameters") or np.inf), 1)
    if share < _TABLE_SHARE or "optimizer" not in replay.work_us or replay.hides_device_work:
        return []
    us = replay.work_us["optimizer"]
    gains_us = replay.gains_us(removed_us := us * np.float32(share))
    if not replay.matters(gains_us, _UPDATE_SHARE):
        return []
    finding = Finding(
        cause="optimizer",
        ranks=[],
        message=wording.spends(wording.everyone(replay), "optimizer", us, replay.wall_us),
        aside=(
            f"It rewrites every row of the embedding tables, which are {share:.0%} of the "
            f"{prefixed(in_tables / share, '').strip()} parameters."
        ),
        advice=Advice(
            "If a batch uses few of the rows, give the `Embedding` `sparse=True`, and its own "
            "`SparseAdam`, `Adagrad` or `SGD`."
        ),
        evidence=wording.time_spent(us, replay.wall_us) | {"embedding_share": share},
        explains={"optimizer": removed_us},
    )
    return [replay.priced(gains_us, finding)]
