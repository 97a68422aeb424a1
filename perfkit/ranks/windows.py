"""A live window of the whole job: every rank's packet, merged."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from perfkit.analysis.sync import waiting
from perfkit.ranks.packets import FIELDS, Packets, fields_of

Series = dict[str, NDArray[np.float32]]


@dataclass
class Window:
    """Up to `every_n` steps of every rank that delivered them.

    Figures go by the names in `packets.FIELDS`, with `comm` and `wait` told apart. One that is not
    known is NaN.
    """

    #: The number of steps finished at the window's end: 100 for steps 50 to 99.
    step: int
    clock: str
    ranks: list[int]
    missing_ranks: list[int]
    #: Over the ranks that have the figure.
    mean: dict[str, float]
    highest: dict[str, float]
    #: In the order of `ranks`. Empty in a job of one rank.
    by_rank: Series
    #: Of the whole job, and so NaN while a rank is missing.
    samples_per_s: float
    tokens_per_s: float
    mfu: float


def merge(
    ranks: list[int],
    packets: Packets,
    *,
    every_n: int,
    world_size: int,
    ranks_per_replica: int,
    peak_tflops: float | None,
) -> Window:
    """`ranks` are in order, and `packets` in theirs."""
    by_rank: Series = {}
    if world_size == 1:  # Each of numpy's calls would cost more than all of this.
        mean = highest = of_all = fields_of(packets)
    else:
        figures = _tell_wait_apart(np.frombuffer(packets, np.float32).reshape(len(ranks), -1))
        known = ~np.isnan(figures)
        counts = known.sum(1)
        means = figures.sum(1, np.float64, where=known) / np.where(counts, counts, np.nan)
        by_rank = dict(zip(FIELDS, figures, strict=True))
        mean, highest, of_all = (
            dict(zip(FIELDS, values.tolist(), strict=True))
            for values in (
                means,
                np.fmax.reduce(figures, 1),
                np.where(counts == world_size, means, np.nan),
            )
        )
    replicas = world_size / ranks_per_replica
    return Window(
        step=int(highest["index"]) * every_n + int(highest["steps_reached"]),
        clock="device" if mean["on_device"] == 1 else "host",
        ranks=ranks,
        missing_ranks=sorted({*range(world_size)} - {*ranks}) if len(ranks) < world_size else [],
        mean=mean,
        highest=highest,
        by_rank=by_rank,
        samples_per_s=of_all["samples_per_s"] * replicas,
        tokens_per_s=of_all["tokens_per_s"] * replicas,
        mfu=of_all["flops_per_s"] / (peak_tflops * 1e12) if peak_tflops else math.nan,
    )


def _tell_wait_apart(table: NDArray[np.float32]) -> NDArray[np.float32]:
    """From a row for each rank, a row for each field."""
    figures, sync_us = table[:, : len(FIELDS)].T.copy(), table[:, len(FIELDS) :]
    steps, comm_ms, wait_ms = (figures[FIELDS.index(name)] for name in ("steps", "comm", "wait"))
    waited_ms = np.minimum(waiting(sync_us).sum(1) / (steps * 1000), comm_ms)
    comm_ms -= waited_ms
    wait_ms += waited_ms
    return figures
