"""The report, as the JSON that `perfkit report --json` prints. docs/report.md lists its keys."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from perfkit.analysis import rates, readings
from perfkit.analysis.account import Account, Mask
from perfkit.analysis.findings import diagnose
from perfkit.analysis.windows import describe_windows
from perfkit.analysis.words import counted, name_ranks
from perfkit.runs.layout import FORMAT
from perfkit.runs.record import RankRecord, Run, Values


def summarise(run: Run, account: Account | None = None) -> dict[str, Any]:
    account = account or Account(run)
    host = account if account.clock == "host" else Account(run, "host")
    ranks = [_rank(account, host, row) for row in range(len(run.ranks))]
    missing = sorted(set(range(run.world_size)) - set(account.ranks))
    diagnosis = diagnose(account, host)
    first = run.ranks[0]
    return {
        "format": FORMAT,
        "path": run.path,
        "attempt": run.attempt,
        "attempts": run.attempts,
        "status": status(run),
        "clock": account.clock,
        "world_size": run.world_size,
        "missing_ranks": missing,
        "first_step": run.header.get("first_step", 0),
        "steps": max(rank["steps"] for rank in ranks),
        "wall_s": account.wall_s,
        "startup_s": _last(first, "start").get("startup_s"),
        "step_ms": _step_ms(account),
        "steady": steady_time(account),
        "host_steady": None if host is account else steady_time(host),
        "warm_up": _span(account, account.warm_up),
        "traced": _span(account, account.traced),
        "throughput": rates.throughput(account, [rank["counters_per_s"] for rank in ranks]),
        "dataloader": rates.dataloader(host),
        "h2d_gb_per_s": rates.h2d_gb_per_s(account),
        "findings": [finding.as_json() for finding in diagnosis.findings],
        "blind_spots": diagnosis.blind_spots,
        "events": diagnosis.events,
        "ranks": ranks,
        "traces": describe_windows({r.rank: r.of_kind("trace") for r in run.ranks}),
        "bandwidth": _last(first, "bandwidth") or None,
        "notes": [*_notes(account, host, missing), *diagnosis.notes],
        "settings": run.header["settings"],
        "environment": environment(run),
    }


def environment(run: Run) -> dict[str, Any]:
    """That of the first rank that left a record."""
    loaders = [_without_kind(line) for line in run.ranks[0].of_kind("loader")]
    return {**run.header["environment"], "loaders": loaders}


def _last(record: RankRecord, kind: str) -> dict[str, Any]:
    lines = record.of_kind(kind)
    return _without_kind(lines[-1]) if lines else {}


def _without_kind(line: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in line.items() if key != "kind"}


def status(run: Run) -> str:
    statuses = {record.status for record in run.ranks}
    if "failed" in statuses:
        return "failed"
    return "finished" if statuses == {"finished"} else "incomplete"


def _rank(account: Account, host: Account, row: int) -> dict[str, Any]:
    record = account.run.ranks[row]
    phases_s = account.phases_s(row)
    details: dict[str, dict[str, float]] = defaultdict(dict)
    for slot in account.slots:
        phase, _, detail = slot.partition("/")
        if detail and (seconds := account.slot_s(row, slot)):
            details[phase][detail] = seconds
    host_phases_s = None if host is account else host.phases_s(row)
    return {
        "rank": record.rank,
        "status": record.status,
        "error": _last(record, "end").get("error"),
        "steps": len(record.host.steps),
        "wall_s": sum(phases_s.values()),
        "phases_s": phases_s,
        "host": host_phases_s
        and {"wall_s": sum(host_phases_s.values()), "phases_s": host_phases_s},
        "callbacks_s": details["callbacks"],
        "loggers_s": details["logging"],
        "samples": int(record.host.fact("samples").sum(dtype=np.float64)) or None,
        "timers": readings.timers(record),
        "counters": {name: counted.total for name, counted in record.counters.items()},
        "counters_per_s": rates.counter_rates(account, row),
        "peak_memory_bytes": {name: int(sizes.max()) for name, (_, sizes) in record.memory.items()},
    }


def _step_ms(account: Account) -> dict[str, float | None]:
    ms = account.over_ranks(account.step_us)[account.steady].astype(np.float64) / 1e3
    if not len(ms):
        return dict.fromkeys(("mean", "p50", "p95", "max"))
    p50, p95 = np.percentile(ms, [50, 95]).tolist()
    return {"mean": float(ms.mean()), "p50": p50, "p95": p95, "max": float(ms.max())}


def steady_time(account: Account) -> dict[str, Any]:
    """The mean rank's time outside warm-up and traced steps, with what followed the last step.

    Each step's mean is over the ranks that took it, so a record that stops early does not make
    the steps look shorter.
    """
    tails_us = np.array(list(account.tail_us.values()), np.float64) * account.ended_together
    tail_us = tails_us.sum(1) / max(account.ended_together.sum(), 1)
    return {
        "steps": int(account.steady.sum()),
        "phases_s": {
            phase: _mean_s(account, us, account.steady) + float(after_us) / 1e6
            for (phase, us), after_us in zip(account.phase_us.items(), tail_us, strict=True)
        },
    }


def _mean_s(account: Account, us: Values, steps: Mask) -> float:
    return float((us.sum(0, dtype=np.float64) / account.ranks_in_step)[steps].sum()) / 1e6


def _span(account: Account, steps: Mask) -> dict[str, Any]:
    return {"steps": int(steps.sum()), "wall_s": _mean_s(account, account.total_us, steps)}


def holes(run: Run) -> Iterator[str]:
    """What the records that are there do not hold."""
    unended = [record.rank for record in run.ranks if record.status == "incomplete"]
    if 0 < len(unended) < len(run.ranks):
        yield f"The record of {name_ranks(unended)} has no end: it was cut short, or is behind."
    lost: dict[int, int] = {}
    for record in run.ranks:
        steps = record.host.steps
        first = record.header.get("first_step", 0)
        end = max(int(steps[-1]) + 1 if len(steps) else 0, _last(record, "end").get("next_step", 0))
        if (count := end - first - len(steps)) > 0:
            lost[record.rank] = count
    if lost:
        most = "Up to " * (len(set(lost.values())) > 1) + counted(max(lost.values()), "step")
        yield f"{most} went missing from the record of {name_ranks(list(lost))}."


def _notes(account: Account, host: Account, missing: list[int]) -> list[str]:
    run = account.run
    notes = [*run.notes, *holes(run)]
    if not len(host.steps):
        notes.append(f"No steps were recorded: {_why_no_steps(host)}.")
    if missing:
        notes.append(f"There is no record of {name_ranks(missing)}, so no throughput either.")
    if rates.reuses_batches(host):
        notes.append("Many steps fetched no batch of their own, so samples a second are unknown.")
    device = run.header["environment"].get("device", "cpu")
    untimed = len(host.steps) - len(account.steps)
    if untimed > 0:
        notes.append(f"{untimed} step(s) have no device times, and are not in these figures.")
    elif account.clock == "host" and not device.startswith("cpu"):
        notes.append("These are host times: queued device work is booked wherever the host waits.")

    said_by: dict[str, list[int]] = defaultdict(list)
    for record in run.ranks:
        dropped: Counter[str] = Counter()
        for line in record.of_kind("dropped"):
            dropped[line["what"]] += line["count"]
        for sentence in dict.fromkeys(
            [line["message"] for line in record.of_kind("note")]
            + [f"Turned off {line['part']}: {line['reason']}." for line in record.of_kind("off")]
            + [f"Dropped {count:,} {what}." for what, count in dropped.items()]
        ):
            said_by[sentence].append(record.rank)
    for sentence, ranks in said_by.items():
        notes.append(sentence if ranks == account.ranks else f"{sentence} ({name_ranks(ranks)})")
    return notes


def _why_no_steps(host: Account) -> str:
    state = status(host.run)
    if state == "incomplete":
        return "the run is still in its first steps, or was killed in them"
    if state == "failed":
        return "the run failed before its first optimizer update"
    if any(slot in host.slots for slot in ("forward", "backward")):
        return "the model ran, but no optimizer update was seen"
    return "no training batch passed through the framework's hooks"
