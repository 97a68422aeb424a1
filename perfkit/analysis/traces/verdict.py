"""A few sentences on why the device idled, or with no device, on where the host's time went."""

from __future__ import annotations

from collections.abc import Iterator

from perfkit.analysis.traces import host_names
from perfkit.analysis.traces.device_gaps import LONG_GAP_MS
from perfkit.analysis.traces.result import Cause, CauseRow, DeviceIdle, HostTime, Part
from perfkit.analysis.words import counted, duration

# Below a tenth of the time, removing a thing hardly shows beside the profiler's own overhead.
_NOTABLE_SHARE = 0.10
# A name is given only if it holds this much of its cause. Less, and it would be one of many.
_NAMED_SHARE = 0.25
# One operator with this much of the operators' time is slow itself: their number is not at fault.
_ONE_OPERATOR_SHARE = 0.5

_WHILE: dict[Cause, str] = {
    "loader": "the host was fetching a batch",
    "operator": "the host was running or launching operators",
    "python": "the host was between operators (in Python, or blocked)",
    "gc": "the host was collecting garbage",
    "sync": "the host was waiting for the device",
    "copy": "the host was in a call that copies memory",
    "allocation": "the host was allocating or freeing memory",
    "queued": "its next kernel had already been launched, so a faster host would not help",
    "unknown": "the trace does not show what the host did",
}
_ADVICE: dict[Cause, str] = {
    "loader": "Give the loader more workers, or less to do for each sample.",
    "operator": "Fewer and larger operators help: try a larger batch, or torch.compile.",
    "gc": "Call gc.freeze() after set-up, and if your code calls gc.collect(), call it less often.",
    "copy": "Copy from pinned memory with non_blocking=True, and read back less often.",
    "allocation": "Keep shapes steady, and do not empty the allocator's cache in the loop.",
    "unknown": "Trace its operators too (on Ascend, set with_cpu: true and export: db).",
}


def verdict(idle: DeviceIdle | None, host: HostTime | None, unplaced_gc_us: float) -> list[str]:
    """The first entry says how much, and each of the others gives one reason."""
    if idle:
        return [*_on_device(idle, host), *_unplaced(unplaced_gc_us, idle)]
    if host:
        return [*_on_host(host), *_unplaced(unplaced_gc_us, host)]
    return ["No device activity, operator or range was read from this trace."]


def _unplaced(gc_us: float, time: HostTime) -> Iterator[str]:
    if gc_us >= _NOTABLE_SHARE * time["span_us"]:
        yield (
            f"Garbage collection took {_time(gc_us)} at places that the trace does not show, so a "
            "range or function may be blamed for it."
        )


def _on_host(host: HostTime) -> Iterator[str]:
    yield f"The trace holds no device activity, only {_time(host['span_us'])} of the host's time."
    for row in host["causes"]:
        if row is host["causes"][0] or (row["cause"] in ("loader", "gc") and _is_notable(row)):
            # On the CPU, operators are the work itself.
            advice = [] if row["cause"] == "operator" else _advice(row)
            yield " ".join([f"For {row['share']:.0%} of it, {_describe(row)}.", *advice])


def _on_device(idle: DeviceIdle, host: HostTime | None) -> Iterator[str]:
    state = "idle or copying" if idle["includes_copies"] else "idle"
    amount = f"{state} for {idle['share']:.0%} of {_time(idle['span_us'])}"
    if idle["share"] < _NOTABLE_SHARE:
        yield f"The device had work nearly all the time: it was {amount}."
    else:
        yield f"The device was {amount}."
        yield from _why_idle(idle)
        for row in host["causes"] if host else []:
            if row["cause"] == "sync" and _is_notable(row):
                yield (
                    f"The host also waited {_time(row['us'])} for the device, and so could not "
                    f"launch ahead{_places(row)}."
                )
    if (share := idle["exposed_comm_us"] / idle["span_us"]) >= _NOTABLE_SHARE:
        yield (
            f"For {share:.0%} of the trace the device ran only communication, which includes any "
            "wait for other ranks."
        )


def _why_idle(idle: DeviceIdle) -> Iterator[str]:
    first, *others = idle["causes"]
    named = [first, *filter(_is_notable, others)]
    for row in named:
        share = row["us"] / idle["idle_us"]
        yield " ".join([f"For {share:.0%} of the idle time, {_describe(row)}.", *_advice(row)])
    if first["cause"] == "unknown":
        yield _gap_lengths(idle)
    if any(row["cause"] in ("operator", "python") for row in named):
        yield "The profiler slows the host, so the device may idle less without it."


def _gap_lengths(idle: DeviceIdle) -> str:
    """All that the device's side alone says about the cause."""
    share = idle["long_gaps_us"] / idle["idle_us"]
    if share >= 1 - share:
        return (
            f"{share:.0%} of the idle time is in {counted(idle['long_gaps'], 'gap')} of "
            f"{LONG_GAP_MS} ms or more, as from a wait for data or a long copy."
        )
    return (
        f"{1 - share:.0%} of the idle time is in gaps under {LONG_GAP_MS} ms, as from a host "
        "that launches kernels more slowly than they run."
    )


def _is_notable(row: CauseRow) -> bool:
    return row["share"] >= _NOTABLE_SHARE


def _describe(row: CauseRow) -> str:
    return _WHILE[row["cause"]] + _places(row)


def _places(row: CauseRow) -> str:
    places = leading_places(row)
    return f": {', '.join(places)}" if places else ""


def leading_places(row: CauseRow) -> list[str]:
    """The name, function and range that stand out in a cause, each with its part of it."""
    if row["cause"] == "gc":  # It interrupts whatever happens to run.
        return []
    # A fetch's range says no more than its cause does.
    ranges = [] if row["cause"] == "loader" else row["ranges"]
    kinds = {"in": row["names"], "under": row["functions"], "in the range": ranges}
    places: dict[str, str] = {}
    for words, parts in kinds.items():
        if (share := _leading_share(row, parts)) >= _NAMED_SHARE:
            places.setdefault(parts[0]["name"], f"{share:.0%} {words} {parts[0]['name']}")
    return list(places.values())


def _leading_share(row: CauseRow, parts: list[Part]) -> float:
    return parts[0]["us"] / row["us"] if parts else 0.0


def _advice(row: CauseRow) -> list[str]:
    cause = row["cause"]
    if cause == "python" and not (row["functions"] or row["names"]):
        return ["Trace with stacks (with_stack) to name the function."]
    if cause == "operator" and _leading_share(row, row["names"]) >= _ONE_OPERATOR_SHARE:
        return []
    if cause == "loader" and row["ranges"] and host_names.has_no_workers(row["ranges"][0]["name"]):
        return ["The loader has no workers: give it some, or less to do for each sample."]
    return [_ADVICE[cause]] if cause in _ADVICE else []


def _time(microseconds: float) -> str:
    return duration(microseconds / 1e6)
