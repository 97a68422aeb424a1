"""A window as flat `perfkit/...` keys. They are public: see docs/reference/published-keys.md.

No key is a folder of another, and none has a dot: MLflow keeps a file for each, and wandb reads a
dot as nesting.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from perfkit.analysis.formulas import NOT_WORK
from perfkit.core.gauge import MEMORY
from perfkit.core.phases import PHASES
from perfkit.publish.loggers import Row

if TYPE_CHECKING:
    from perfkit.analysis.summary_types import Summary
    from perfkit.ranks.metrics_window import MetricsWindow, Series

_Figures = Iterator[tuple[str, Any]]

STEP_KEY = "perfkit/step"
ETA_KEY = "perfkit/eta_s"
# A logger's call costs by the key. These two keep a row under 400 keys at any world size.
_MOST_RANKS_WITH_SERIES = 64
_MOST_RANKS_WITH_PHASES = 16
_RANKS_NAMED = 3
_RATES = ("samples_per_s", "tokens_per_s", "padding_share", "flops_per_s", "mfu")
_PHASE_KEYS = {phase: f"perfkit/phase_ms/{phase}" for phase in PHASES}


def phases_in(window: MetricsWindow) -> Iterator[str]:
    return filter(window.mean.get, PHASES)


def window_row(window: MetricsWindow, topics: Collection[str], phases: Collection[str] = ()) -> Row:
    """The figures that `topics` ask for; empty if they ask for none.

    A phase that took no time is left out, unless `phases` has it: a chart of one that comes and
    goes needs its zeros.
    """
    mean, figures, shown = window.mean, {}, []
    if "steps" in topics:
        shown = [phase for phase in PHASES if mean[phase] or phase in phases]
        figures = {_PHASE_KEYS[phase]: mean[phase] for phase in shown} | _whole_job(window)
    if has_fetches := "dataloader" in topics and not math.isnan(mean["fetch_mean_ms"]):
        figures |= _dataloader(window)
    if not figures:
        return {}
    if window.by_rank:
        across = _across_ranks(window, shown if "steps" in topics else None, has_fetches)
        figures |= {f"perfkit/{key}": value for key, value in across}
    # Python's own numbers, without the digits that float32 makes up.
    return {STEP_KEY: window.step} | {
        key: value if type(value) is int else float(f"{value:.6g}")
        for key, value in figures.items()
        if math.isfinite(value)
    }


def _whole_job(window: MetricsWindow) -> Row:
    rates: Mapping[str, Any] = window.throughput
    names = (*_RATES, "peak_tflops") if rates["mfu"] else _RATES
    return {
        "perfkit/step_ms": window.mean["step_ms"],
        "perfkit/on_device_clock": int(window.clock == "device"),
        **{f"perfkit/throughput/{name}": rates[name] for name in names if rates[name] is not None},
        **{f"perfkit/{name}": value for name, value in window.gauges.items()},
    }


def _dataloader(window: MetricsWindow) -> Row:
    slowest = np.nanargmax(window.by_rank["fetch_mean_ms"]) if window.by_rank else 0
    return {
        "perfkit/dataloader/fetch_mean_ms": window.mean["fetch_mean_ms"],
        "perfkit/dataloader/fetch_max_ms": window.highest["fetch_max_ms"],
        "perfkit/dataloader/slowest_rank": window.ranks[slowest],
        "perfkit/dataloader/slowest_mean_ms": window.highest["fetch_mean_ms"],
    }


def _across_ranks(window: MetricsWindow, phases: list[str] | None, has_fetches: bool) -> _Figures:
    """With no `phases`, steps are not a topic."""
    world_size, by_rank = len(window.ranks) + len(window.missing_ranks), window.by_rank
    series: Series = {}
    if phases is not None:
        series |= _telling_series(window)
        yield "ranks/slowest", window.ranks[series["work_ms"].argmax()]
        if world_size <= _MOST_RANKS_WITH_PHASES:
            series |= {f"phase_ms/{phase}": by_rank[phase] for phase in phases}
    if has_fetches:
        series |= {name: by_rank[name] for name in ("fetch_mean_ms", "fetch_max_ms")}
    yield from _missing(window)
    spread = _each_rank if world_size <= _MOST_RANKS_WITH_SERIES else _percentiles
    yield from spread(series, window.ranks)


def _telling_series(window: MetricsWindow) -> Series:
    """What tells ranks apart. Their steps take equally long, whichever is slow."""
    by_rank = window.by_rank
    work_ms = np.maximum(by_rank["step_ms"] - sum(by_rank[phase] for phase in NOT_WORK), 0)
    host, device = MEMORY["host"].name, MEMORY["device_peak"].name
    memory = host if math.isnan(window.gauges[device]) else device
    return {
        "work_ms": work_ms,
        "phase_ms/wait": by_rank["wait"],
        memory: window.gauges_by_rank[memory],
    }


def _missing(window: MetricsWindow) -> _Figures:
    yield "ranks/missing_count", len(window.missing_ranks)
    for place, rank in enumerate(window.missing_ranks[:_RANKS_NAMED], 1):
        yield f"ranks/missing_{place}", rank


def _each_rank(series: Series, ranks: list[int]) -> _Figures:
    for row, rank in enumerate(ranks):
        for name, values in series.items():
            yield f"rank_{rank}/{name}", values[row]


def _percentiles(series: Series, ranks: list[int]) -> _Figures:
    for name, values in series.items():
        rows = np.flatnonzero(np.isfinite(values))
        if not len(rows):
            continue
        rows = rows[np.argsort(-values[rows], kind="stable")]
        for percent in (50, 95):  # As np.percentile gives them, with no second sort.
            above, part = divmod((len(rows) - 1) * (100 - percent), 100)
            high, low = values[rows[above]], values[rows[above + bool(part)]]
            yield f"ranks/{name}/p{percent}", high + (low - high) * part / 100
        for place, row in enumerate(rows[:_RANKS_NAMED], 1):
            yield f"ranks/{name}/worst_{place}", values[row]
            yield f"ranks/{name}/worst_{place}_rank", ranks[row]


def summary_row(summary: Summary, topics: Collection[str]) -> dict[str, Any]:
    """What a report adds to a wandb run's summary."""
    row: dict[str, Any] = {}
    if "steps" in topics and summary["steps"]:
        findings = summary["findings"]
        row["perfkit/findings"] = findings
        row["perfkit/finding_count"] = len(findings)
        row["perfkit/top_finding"] = findings[0]["message"] if findings else "No findings."
    if "bandwidth" in topics and summary["bandwidth"]:
        for probe in summary["bandwidth"]["probes"]:
            key = f"perfkit/bandwidth_gb_per_s/{probe['kind']}"
            row[key] = max(row.get(key, 0.0), probe["gb_per_s"])
    return row
