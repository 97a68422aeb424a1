"""A window as flat `perfkit/...` keys. The names are public, and docs/publishing.md lists them.

No key is a folder of another, and none has a dot: MLflow keeps a file for each, and wandb reads a
dot as nesting.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from perfkit.ranks.windows import Window

Row = dict[str, float]
_Figures = Iterator[tuple[str, Any]]
_Series = dict[str, NDArray[np.float32]]

STEP_KEY = "perfkit/step"
# A logger's call costs by the key. These two keep a row under 400 keys at any world size.
_MOST_RANKS_WITH_SERIES = 64
_MOST_RANKS_WITH_PHASES = 16
_RANKS_NAMED = 3


def phases_in(window: Window) -> set[str]:
    return {phase for phase, ms in _mean_phase_ms(window).items() if ms}


def _mean_phase_ms(window: Window) -> dict[str, float]:
    """In one call of numpy's, each of which costs more than the sum that it makes here."""
    table = np.array(list(window.phase_ms.values()))
    return dict(zip(window.phase_ms, (table.sum(1) / table.shape[1]).tolist(), strict=True))


def window_row(window: Window, topics: Collection[str], phases: Collection[str] = ()) -> Row:
    """The figures that `topics` ask for; empty if they ask for none.

    A phase that took no time is left out, unless `phases` has it: a chart of one that comes and
    goes needs its zeros.
    """
    world_size = len(window.ranks) + len(window.missing_ranks)
    figures: list[tuple[str, Any]] = []
    series: _Series = {}
    if "steps" in topics:
        shown = {phase: ms for phase, ms in _mean_phase_ms(window).items() if ms or phase in phases}
        figures += [(f"phase_ms/{phase}", ms) for phase, ms in shown.items()]
        figures += _whole_job(window)
        if world_size > 1:
            series |= _telling_series(window)
            figures.append(("ranks/slowest", window.ranks[series["work_ms"].argmax()]))
            if world_size <= _MOST_RANKS_WITH_PHASES:
                series |= {f"phase_ms/{phase}": window.phase_ms[phase] for phase in shown}
    if "dataloader" in topics and (fetches := list(_dataloader(window))):
        figures += fetches
        series |= {"fetch_mean_ms": window.fetch_mean_ms, "fetch_max_ms": window.fetch_max_ms}
    if not figures:
        return {}
    if world_size > 1:
        figures += _missing(window)
        spread = _each_rank if world_size <= _MOST_RANKS_WITH_SERIES else _percentiles
        figures += spread(series, window.ranks)
    return {STEP_KEY: window.step} | {
        f"perfkit/{key}": _plain(value)
        for key, value in figures
        if value is not None and math.isfinite(value)
    }


def _plain(value: Any) -> float:
    """A Python number, without the digits that float32 makes up."""
    return value if isinstance(value, int) else float(f"{value:.6g}")


def _whole_job(window: Window) -> _Figures:
    yield "step_ms", window.step_ms.sum() / len(window.ranks)
    yield "on_device_clock", int(window.clock == "device")
    yield "throughput/samples_per_s", window.samples_per_s
    yield "throughput/tokens_per_s", window.tokens_per_s
    yield "throughput/mfu", window.mfu
    for name, sizes in window.memory_bytes.items():
        yield f"memory_bytes/{name}", np.fmax.reduce(sizes)


def _telling_series(window: Window) -> _Series:
    """What tells ranks apart. Their steps take equally long, whichever is slow."""
    wait_ms = window.phase_ms["wait"]
    work_ms = np.maximum(window.step_ms - window.phase_ms["comm"] - wait_ms, 0)
    series = {"work_ms": work_ms, "phase_ms/wait": wait_ms}
    memory = "device_peak" if "device_peak" in window.memory_bytes else "host"
    if memory in window.memory_bytes:
        series[f"memory_bytes/{memory}"] = window.memory_bytes[memory]
    return series


def _dataloader(window: Window) -> _Figures:
    means_ms = window.fetch_mean_ms.tolist()
    if known_ms := [ms for ms in means_ms if not math.isnan(ms)]:
        yield "dataloader/fetch_mean_ms", sum(known_ms) / len(known_ms)
        yield "dataloader/fetch_max_ms", np.fmax.reduce(window.fetch_max_ms)
        yield "dataloader/slowest_rank", window.ranks[means_ms.index(max(known_ms))]
        yield "dataloader/slowest_mean_ms", max(known_ms)


def _missing(window: Window) -> _Figures:
    yield "ranks/missing_count", len(window.missing_ranks)
    for place, rank in enumerate(window.missing_ranks[:_RANKS_NAMED], 1):
        yield f"ranks/missing_{place}", rank


def _each_rank(series: _Series, ranks: list[int]) -> _Figures:
    for row, rank in enumerate(ranks):
        for name, values in series.items():
            yield f"rank_{rank}/{name}", values[row]


def _percentiles(series: _Series, ranks: list[int]) -> _Figures:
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


def summary_row(summary: dict[str, Any], topics: Collection[str]) -> dict[str, Any]:
    """What a report adds to a wandb run's summary."""
    row: dict[str, Any] = {}
    if "steps" in topics and summary["steps"]:
        findings = summary["findings"]
        row["perfkit/findings"] = findings
        row["perfkit/finding_count"] = len(findings)
        row["perfkit/top_finding"] = findings[0]["message"] if findings else "No findings."
    if "bandwidth" in topics and summary["bandwidth"]:
        for probe in summary["bandwidth"].get("probes", ()):
            key = f"perfkit/bandwidth_gb_per_s/{probe['kind']}"
            row[key] = max(row.get(key, 0.0), probe["gb_per_s"])
    return row
