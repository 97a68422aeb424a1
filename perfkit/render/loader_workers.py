"""The words on loader workers, for the terminal and the page."""

from __future__ import annotations

from perfkit.analysis.words import counted, duration, size
from perfkit.analysis.workers_type import LoaderWorkers, Workers

_LEAST_SHARE = 0.05


def loaders(workers: Workers) -> dict[str, LoaderWorkers]:
    found = {"training": workers["training"], "validation": workers["validation"]}
    return {role: loader for role, loader in found.items() if loader}


def facts(workers: Workers) -> list[tuple[str, str]]:
    """For the terminal: one row, with a line for each loader."""
    described = [f"{pace(role, each)}: {states(each)}" for role, each in loaders(workers).items()]
    return [("workers" * (not number), words) for number, words in enumerate(described)]


def pace(role: str, loader: LoaderWorkers) -> str:
    count = counted(loader["count"], "worker")
    batch = duration(loader["batch_ms"] / 1e3)
    return f"{count} for {role}, {loader['busy_share']:.0%} busy, {batch} a batch"


def states(loader: LoaderWorkers) -> str:
    return _shares(
        {
            "computing": loader["computing_share"],
            "blocked": loader["blocked_share"],
            "waiting for a core": loader["queued_share"],
        }
    )


def parts(loader: LoaderWorkers) -> str:
    return _shares(
        {
            "reading samples": loader["reading_share"],
            "collating": loader["collating_share"],
            "handing over": loader["handing_over_share"],
        }
    )


def outliers(loader: LoaderWorkers) -> str:
    if loader["slow_worker"] is not None:
        return f"Worker {loader['slow_worker']} is slower than the rest."
    if slowest_ms := loader["slowest_batch_ms"]:
        slow = f"{loader['slow_batches']:,} of {loader['batches']:,}"
        return f"{slow} batches were slow, and took up to {duration(slowest_ms / 1e3)}."
    return ""


def memory(workers: Workers) -> list[str]:
    sizes = {"in workers": workers["private_bytes"], "shared": workers["shared_bytes"]}
    return [f"{size(size_bytes)} {place}" for place, size_bytes in sizes.items() if size_bytes]


def _shares(shares: dict[str, float | None]) -> str:
    shown = {name: share for name, share in shares.items() if share and share >= _LEAST_SHARE}
    return ", ".join(f"{shown[n]:.0%} {n}" for n in sorted(shown, key=lambda n: -shown[n]))
