"""Throughput and fetch times. Validation, warm-up and traced steps count for neither."""

from __future__ import annotations

from typing import Any

import numpy as np

from perfkit.analysis.account import Account
from perfkit.runs.record import Values

# A loop that looks ahead has a step with no fetch at the end of each epoch.
_LEAST_SHARE_WITH_A_FETCH = 0.75
# Above this many figures, the dataloader's windows keep only their slowest rank.
_MOST_FIGURES_BY_RANK = 20_000


def counter_rates(account: Account, row: int) -> dict[str, float | None]:
    record = account.run.ranks[row]
    kept = account.steady & account.taken[row]
    seconds = float(account.step_us[row, kept].sum(dtype=np.float64)) / 1e6
    rates = {}
    for name, counted in record.counters.items():
        steps, values = counted.in_training
        total = float(values[np.isin(steps, account.steps[kept])].sum())
        rates[name] = total / seconds if seconds and len(steps) else None
    return rates


def reuses_batches(account: Account) -> bool:
    """Whether steps trained on batches that were not fetched for them, and so went uncounted."""
    fetched = account.fact("batches")[account.taken] > 0
    return bool(fetched.any() and fetched.mean() < _LEAST_SHARE_WITH_A_FETCH)


def throughput(account: Account, rates: list[dict[str, float | None]]) -> dict[str, float | None]:
    """Of the whole job, from each rank's `counter_rates`. Null while a rank is missing."""
    run, steady = account.run, account.steady
    result: dict[str, float | None] = dict.fromkeys(("samples_per_s", "tokens_per_s", "mfu"))
    seconds = account.step_us[:, steady].sum(1, dtype=np.float64) / 1e6
    if len(run.ranks) < run.world_size or not seconds.all():
        return result
    sharing = run.header["environment"].get("ranks_per_replica") or 1
    samples = account.fact("samples")[:, steady].sum(1, dtype=np.float64)
    if not reuses_batches(account):
        result["samples_per_s"] = float((samples / seconds).sum()) / sharing or None
    tokens, flops = ([rate.get(name) or 0.0 for rate in rates] for name in ("tokens", "flops"))
    result["tokens_per_s"] = sum(tokens) / sharing or None
    if peak_tflops := run.header["settings"].get("peak_tflops"):
        result["mfu"] = sum(flops) / (peak_tflops * 1e12 * run.world_size) or None
    return result


def h2d_gb_per_s(account: Account) -> float | None:
    """Batch bytes over `h2d` time. On the host clock an asynchronous copy would look free."""
    size_bytes = float(account.fact("batch_bytes")[:, account.steady].sum(dtype=np.float64))
    us = float(account.phase_us["h2d"][:, account.steady].sum(dtype=np.float64))
    return size_bytes / us / 1e3 if account.clock == "device" and size_bytes and us else None


def dataloader(host: Account) -> dict[str, Any] | None:
    """Fetch times on the host clock: of the steady steps, and of each window."""
    batches, data_us = host.fact("batches"), host.slot_us("data")
    if not (batches.any() and data_us.any()):
        return None
    longest_us = np.where(batches > 1, host.fact("longest_fetch_us"), data_us)
    kept = host.steady if host.steady.any() else ~host.steady
    every_n = host.run.header["settings"].get("every_n") or len(host.steps)
    starts = np.append(0, np.flatnonzero(np.diff(host.steps // every_n)) + 1)
    ends = host.steps[np.append(starts[1:], len(host.steps)) - 1] + 1
    by_rank = (len(starts) + 1) * len(host.ranks) <= _MOST_FIGURES_BY_RANK
    whole = _fetches(host.ranks, batches * kept, data_us * kept, longest_us * kept, [0], True)
    windows = _fetches(host.ranks, batches, data_us, longest_us, starts, by_rank)
    return {
        **whole[0],
        "windows": [{"step": end, **w} for end, w in zip(ends.tolist(), windows, strict=True)],
    }


def _fetches(
    ranks: list[int], batches: Values, us: Values, longest_us: Values, starts: Any, by_rank: bool
) -> list[dict[str, Any]]:
    """One entry for the columns from each of `starts` to the next."""
    counts, total_us = (np.add.reduceat(v, starts, 1, np.float64).T for v in (batches, us))
    mean_ms = total_us / np.maximum(counts, 1) / 1e3
    entries: list[dict[str, Any]] = [
        {"slowest_rank": ranks[row], "slowest_mean_ms": ms}
        for row, ms in zip(mean_ms.argmax(1).tolist(), mean_ms.max(1).tolist(), strict=True)
    ]
    if by_rank:
        max_ms = np.maximum.reduceat(longest_us, starts, 1).T / 1e3
        columns = mean_ms.tolist(), max_ms.tolist(), counts.tolist()
        for entry, *figures in zip(entries, *columns, strict=True):
            entry["ranks"] = [
                {"rank": rank, "mean_ms": mean, "max_ms": round(most, 3)}
                for rank, mean, most, count in zip(ranks, *figures, strict=True)
                if count
            ]
    return entries
