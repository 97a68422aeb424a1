"""The report's `workers`."""

from __future__ import annotations

from perfkit.analysis import hot_lines, workers
from perfkit.analysis.samples import Sampled, total_s
from perfkit.analysis.workers import LoaderWork
from perfkit.analysis.workers_type import LoaderWorkers, WorkerLine, Workers
from perfkit.runs.lines import LoaderLine
from perfkit.runs.record import Run

_MOST_LINES, _LEAST_LINE_SHARE = 8, 0.02


def describe(run: Run) -> Workers | None:
    """None if no worker was seen."""
    training, validation = (workers.busiest(run.ranks, trains=each) for each in (True, False))
    if not (training or validation):
        return None
    private_bytes, shared_bytes = (_peak_bytes(run, place) for place in ("workers", "shared"))
    return {
        "training": _loader(training, run) if training else None,
        "validation": _loader(validation, run) if validation else None,
        "private_bytes": private_bytes,
        "shared_bytes": shared_bytes,
    }


def unseen(run: Run) -> list[str]:
    """What the record lacks of the workers, with the reason."""
    record = run.ranks[0]
    has_workers = any(each.get("num_workers") for each in record.lines_of(LoaderLine))
    system = record.header["environment"].get("system", "Linux")
    if not has_workers:
        return []
    if not workers.busiest([record], trains=True):
        return ["what loader workers do" + f" ({system} offers no way in)" * (system == "Windows")]
    if system != "Linux":
        return [f"the memory of loader workers, and their wait for a core ({system} tells neither)"]
    return []


def _peak_bytes(run: Run, place: str) -> int | None:
    peaks = (record.memory[place].values.max() for record in run.ranks if place in record.memory)
    return max(map(int, peaks), default=None)


def _loader(work: LoaderWork, run: Run) -> LoaderWorkers:
    totals, states, parts, slow = work.totals, work.states, work.parts, work.slow_worker
    on_linux = run.header["environment"].get("system", "Linux") == "Linux"
    is_rare = work.has_rare_slow_batches
    return {
        "dataset": work.dataset,
        "count": work.count,
        "batches": totals.batches,
        "batch_ms": 1e3 * totals.busy_s / totals.batches,
        "busy_share": work.busy_share,
        "computing_share": states["computing"],
        # Without the wait for a core, crowding would look like slow storage.
        "blocked_share": states["blocked"] if on_linux else None,
        "queued_share": states["queued"] if on_linux else None,
        "reading_share": parts[workers.READING] if parts else None,
        "collating_share": parts[workers.COLLATING] if parts else None,
        "handing_over_share": parts[workers.HANDING_OVER] if parts and on_linux else None,
        # Each rank's workers have their own shards, so the finding looks at one rank at a time.
        "slow_worker": slow.number if slow else None,
        "slow_batches": totals.slow_batches * is_rare,
        "slowest_batch_ms": 1e3 * totals.slowest_s if is_rare else None,
        "hot_lines": _lines(work),
    }


def _lines(work: LoaderWork) -> list[WorkerLine]:
    sampled = [Sampled.of_worker(0, "data", each) for each in work.scaled]
    rows: list[WorkerLine] = []
    for where, group in list(hot_lines.by_line(sampled).items())[:_MOST_LINES]:
        if (share := total_s(group) / total_s(sampled)) >= _LEAST_LINE_SHARE:
            function = hot_lines.function_under(group, where)
            part = hot_lines.worker_part(group) or workers.READING
            rows.append({"where": where, "function": function, "part": part, "share": share})
    return rows
