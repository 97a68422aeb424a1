"""torch.compile doing its work again and again."""

from __future__ import annotations

from collections import Counter

import numpy as np

from perfkit.analysis.findings import advice, blame
from perfkit.analysis.findings.finding import Advice, Finding
from perfkit.analysis.findings.limits import ALLOWED_SHARE
from perfkit.analysis.findings.replay import Replay
from perfkit.analysis.words import counted, duration, name_ranks
from perfkit.runs.lines import CompileLine
from perfkit.runs.record import RankRecord

# A graph is compiled again for its first change of shape, and for evaluation. More is a habit.
_USUAL_RECOMPILES = 2
# A CUDA graph is recorded in the second step for each shape, so those of training and evaluation,
# each with a short last batch, take this many steps.
_USUAL_RECORDING_STEPS = 6


def recompiles(replay: Replay) -> list[Finding]:
    """These count in the warm-up steps too, all but the very first."""
    times = replay.times
    counts = [_habitual_recompiles(record, int(times.steps[0])) for record in times.run.ranks]
    rows = [row for row, count in enumerate(counts) if count]
    if not rows:
        return []
    later_us = times.phase_us["compile"][rows, 1:] * ~times.traced[1:]
    lost_s = float(later_us.max(0).sum(dtype=np.float64)) / 1e6
    if lost_s < ALLOWED_SHARE["compile"] * times.wall_s:
        return []
    ranks = [] if len(rows) == len(counts) else [times.ranks[row] for row in rows]
    finding = Finding(
        cause="compile",
        ranks=ranks,
        where=blame.where(replay, "compile", rows, float(later_us.mean(0).sum())),
        lost_s=lost_s,
        speedup=replay.speedup(lost_s),
        message=(
            f"after the first step, torch.compile compiled again {counted(max(counts), 'time')}"
            f"{f' on {name_ranks(ranks)}' if ranks else ''}, which took {duration(lost_s)}"
        ),
        advice=advice.FOR_RECOMPILES,
        evidence={"recompiles": max(counts)},
    )
    return [finding]


def _habitual_recompiles(record: RankRecord, first_step: int) -> int:
    lines = [line for line in record.lines_of(CompileLine) if line.get("trigger") == "dynamo"]
    # An id is "frame/attempt". Older releases of torch give none, so a step's compiles count once.
    attempts = {(str(line.get("id")).partition("/")[0], line["step"]) for line in lines}
    most = max(Counter(frame for frame, _ in attempts).values(), default=0)
    return sum(line["step"] > first_step for line in lines) if most - 1 > _USUAL_RECOMPILES else 0


def graph_recordings(replay: Replay) -> list[Finding]:
    """Dynamo compiles nothing then, so `recompiles` does not see it."""
    times = replay.times
    worst = max((_late_recordings(record) for record in times.run.ranks), key=len)
    lost_s = sum(line.get("seconds", 0) for line in worst)
    if not worst or lost_s < ALLOWED_SHARE["compile"] * times.wall_s:
        return []
    finding = Finding(
        cause="compile",
        ranks=[],
        lost_s=lost_s,
        speedup=replay.speedup(lost_s),
        message=(
            f"torch.compile recorded CUDA graphs again {counted(len(worst), 'time')}, which took "
            f"{duration(lost_s)}"
        ),
        advice=Advice(
            "A graph is recorded for each new shape, and whenever a weight moves in memory. Pad "
            "inputs to a few fixed shapes, or set "
            "`torch._inductor.config.triton.cudagraph_skip_dynamic_graphs = True`. "
            "TORCH_LOGS=cudagraphs says why each was recorded."
        ),
        evidence={"graph_recordings": len(worst)},
    )
    return [finding]


def _late_recordings(record: RankRecord) -> list[CompileLine]:
    lines = [e for e in record.lines_of(CompileLine) if e.get("trigger") == "cudagraph_recording"]
    usual = sorted({line["step"] for line in lines})[:_USUAL_RECORDING_STEPS]
    return [line for line in lines if line["step"] not in usual]
