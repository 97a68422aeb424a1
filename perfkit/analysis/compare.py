"""What changed from one run to another, as the JSON that `perfkit compare --json` prints."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from perfkit.analysis import rates
from perfkit.analysis.account import Account, choose_clock
from perfkit.analysis.findings import LEAST_STEPS
from perfkit.analysis.flatten import flatten
from perfkit.analysis.summary import environment, holes, status, steady_time
from perfkit.analysis.words import counted, name_ranks
from perfkit.errors import PerfKitError
from perfkit.phases import PHASES
from perfkit.runs.layout import FORMAT
from perfkit.runs.record import Run

Fields = dict[str, Any]

# These differ between any two runs, or move with every edit of the user's files.
_ALWAYS_DIFFER = ("pid", "dir", "upload", "where")
# A rise of exactly the limit passes, whatever the rounding of the sums.
_ROUNDING_PERCENT = 1e-9


def compare(a: Run, b: Run, max_slowdown_percent: float | None = None) -> Fields:
    """Changes are from `a` to `b`. A limit that cannot be checked raises `PerfKitError`."""
    clocks = {choose_clock(a), choose_clock(b)}
    clock = "host" if "host" in clocks else "device"
    sides = {"A": _side(Account(a, clock)), "B": _side(Account(b, clock))}
    before, after = sides.values()
    change_percent = _percent(before["ms_a_step"], after["ms_a_step"])
    notes = [
        f"{name}: {note}"
        for (name, side), run in zip(sides.items(), (a, b), strict=True)
        for note in _caveats(side, run)
    ]
    if len(clocks) > 1:
        notes.append("Only one run has device times, so both are compared on the host clock.")
    if (a.path, a.attempt) == (b.path, b.attempt):
        notes.append("A and B are the same run.")
    work = before["samples_a_step"], after["samples_a_step"]
    if all(work) and not math.isclose(*work, rel_tol=0.02):
        notes.append(
            f"A step holds {work[0]:,.0f} samples in A and {work[1]:,.0f} in B, so samples a "
            "second say more than time a step."
        )
    return {
        "format": FORMAT,
        "clock": clock,
        "a": before,
        "b": after,
        "change_percent": change_percent,
        "gate": _gate(sides, change_percent, max_slowdown_percent),
        "phases": _phases(before["phases_ms"], after["phases_ms"]),
        "settings": _differences(a.header["settings"], b.header["settings"]),
        "environment": _differences(
            *({"world_size": r.world_size, **environment(r)} for r in (a, b))
        ),
        "notes": notes,
    }


def _side(account: Account) -> Fields:
    run, steady = account.run, steady_time(account)
    steps = steady["steps"]
    phases_ms = {p: s * 1e3 / steps for p, s in steady["phases_s"].items()} if steps else None
    samples_per_s = rates.throughput(account, [])["samples_per_s"]
    step_s = float(account.over_ranks(account.step_us)[account.steady].sum(dtype=float)) / 1e6
    return {
        "path": run.path,
        "attempt": run.attempt,
        "status": status(run),
        "world_size": run.world_size,
        "steps": steps,
        "ms_a_step": phases_ms and sum(phases_ms.values()),
        "phases_ms": phases_ms,
        "samples_per_s": samples_per_s,
        "samples_a_step": samples_per_s and samples_per_s * step_s / steps,
    }


def _caveats(side: Fields, run: Run) -> Iterator[str]:
    if side["status"] != "finished":
        yield "The run failed." if side["status"] == "failed" else "The run has not finished."
    if not side["steps"]:
        yield "There are no steps to compare, warm-up and traced steps aside."
    elif side["steps"] < LEAST_STEPS:
        yield f"The figures rest on only {counted(side['steps'], 'step')}."
    if missing := sorted(set(range(run.world_size)) - {record.rank for record in run.ranks}):
        yield f"There is no record of {name_ranks(missing)}."
    yield from run.notes
    yield from holes(run)


def _percent(before: float | None, after: float | None) -> float | None:
    return (after / before - 1) * 100 if before and after is not None else None


def _gate(sides: dict[str, Fields], change: float | None, limit: float | None) -> Fields | None:
    if limit is None:
        return None
    for name, side in sides.items():
        if not (side["ms_a_step"] or 0) > 0:
            raise PerfKitError(
                f"cannot check --max-slowdown: {name} ({side['path']}, attempt {side['attempt']}) "
                "has no timed steps, warm-up and traced steps aside"
            )
    assert change is not None
    return {"max_slowdown_percent": limit, "passed": change <= limit + _ROUNDING_PERCENT}


def _phases(before: dict[str, float] | None, after: dict[str, float] | None) -> list[Fields]:
    """The phases that either run has, the largest change first."""
    if not (before and after):
        return []
    rows: list[Fields] = [
        {
            "phase": phase,
            "a_ms": before[phase],
            "b_ms": after[phase],
            "change_ms": after[phase] - before[phase],
            "change_percent": _percent(round(before[phase], 2) and before[phase], after[phase]),
        }
        for phase in PHASES
        if before[phase] or after[phase]
    ]
    return sorted(rows, key=lambda row: -abs(row["change_ms"]))


def _differences(a: Fields, b: Fields) -> list[Fields]:
    before, after = flatten(a), flatten(b)
    return [
        {"name": name, "a": before.get(name), "b": after.get(name)}
        for name in {**before, **after}
        if name.rpartition(".")[2] not in _ALWAYS_DIFFER
        and _or_null(before.get(name)) != _or_null(after.get(name))
    ]


def _or_null(value: Any) -> Any:
    """An empty list says the same as a name that is not there."""
    return None if value in ([], {}) else value
