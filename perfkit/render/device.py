"""The words on the accelerator, for the terminal and the page."""

from __future__ import annotations

from collections import Counter

from perfkit.analysis.device_type import DeviceUse, IdleShare
from perfkit.analysis.words import figure, prefixed

_MOST_SYNCS = 2
# Bounds that are further apart than this say nothing.
_WIDEST_SHOWN = 0.9
_LEAST_THROTTLED_SHARE = 0.05


def between(share: IdleShare) -> str:
    low, high = f"{share['low']:.0%}", f"{share['high']:.0%}"
    return high if low == high else f"at most {high}" if low == "0%" else f"{low} to {high}"


def describe(device: DeviceUse) -> str:
    parts = []
    if (idle := device["idle_share"]) and idle["high"] - idle["low"] < _WIDEST_SHOWN:
        parts.append(f"idle {between(idle)} of the time")
    if device["utilisation"] is not None:
        parts.append(f"{device['utilisation']:.0%} utilised")
    if device["clock_mhz"]:
        parts.append(f"{device['clock_mhz']:,.0f} MHz")
    parts += [
        f"{share:.0%} throttled ({reason.replace('_', ' ')})"
        for reason, share in (device["throttled_share"] or {}).items()
        if share >= _LEAST_THROTTLED_SHARE
    ]
    if device["power_watts"]:
        parts.append(f"{figure(device['power_watts'])} W")
    if device["energy_joules"]:
        parts.append(f"{prefixed(device['energy_joules'] / 3600, 'Wh')} in all")
    if device["host_cpu_share"] is not None:
        parts.append(f"host CPU {device['host_cpu_share']:.0%}")
    return ", ".join(parts)


def describe_syncs(device: DeviceUse) -> str:
    """Empty if they were not looked for."""
    if not (syncs := device["syncs"]):
        return "" if syncs is None else "none"
    counts: Counter[str] = Counter()
    for each in syncs:
        counts[each["where"] + f" ({each['setting']})" * bool(each["setting"])] += each["count"]
    named = [f"{count:,} at {where}" for where, count in list(counts.items())[:_MOST_SYNCS]]
    rest = sum(list(counts.values())[_MOST_SYNCS:])
    return ", ".join([*named, *[f"{rest:,} elsewhere"] * bool(rest)]) + ", in a step"
