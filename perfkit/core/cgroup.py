"""The limits that a container or a scheduler has put on the job, from Linux's cgroups v1 and v2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

_PROC = Path("/proc/self")
# Version 1 has no word for "none", and gives a number near 2**63.
_UNLIMITED_BYTES = 1 << 62
_CACHE_AGES = ("active", "inactive")


@dataclass(frozen=True)
class Memory:
    limit_bytes: int
    #: By every process under that limit, without the file cache that the kernel would give up.
    used_bytes: int


@dataclass(frozen=True)
class Cpu:
    quota_cores: float
    #: Totals since the group was made. The throttled time is summed over the cores.
    used_s: float | None
    throttled_s: float


def memory(proc: Path = _PROC) -> Memory | None:
    """The limit that is nearest to being reached. None if there is none."""
    limits = filter(None, map(_memory_of, _folders(proc, "memory")))
    return min(limits, key=lambda each: each.limit_bytes - each.used_bytes, default=None)


def cpu(proc: Path = _PROC) -> Cpu | None:
    """The lowest quota. None if there is none."""
    quotas = filter(None, map(_cpu_of, _folders(proc, "cpu")))
    return min(quotas, key=lambda each: each.quota_cores, default=None)


def _memory_of(folder: Path) -> Memory | None:
    limit = _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes")
    if not limit or limit[0] >= _UNLIMITED_BYTES:
        return None
    used = _numbers(folder / "memory.current") or _numbers(folder / "memory.usage_in_bytes")
    stat = _fields(folder / "memory.stat")
    cached = (stat.get(f"total_{age}_file", stat.get(f"{age}_file", 0)) for age in _CACHE_AGES)
    return Memory(limit[0], max(used[0] - sum(cached), 0)) if used else None


def _cpu_of(folder: Path) -> Cpu | None:
    quota_and_period = _numbers(folder / "cpu.max") or [
        *_numbers(folder / "cpu.cfs_quota_us"),
        *_numbers(folder / "cpu.cfs_period_us"),
    ]
    if len(quota_and_period) < 2 or not all(quota_and_period):
        return None
    cores, stat = quota_and_period[0] / quota_and_period[1], _fields(folder / "cpu.stat")
    if "usage_usec" in stat:
        return Cpu(cores, stat["usage_usec"] / 1e6, stat.get("throttled_usec", 0) / 1e6)
    used_ns = _numbers(folder / "cpuacct.usage")
    return Cpu(cores, used_ns[0] / 1e9 if used_ns else None, stat.get("throttled_time", 0) / 1e9)


@cache
def _folders(proc: Path, controller: str) -> tuple[Path, ...]:
    """The process's group and those above it, any of which may hold the limit."""
    paths = {
        name: PurePosixPath(path)
        for _, names, path in (line.split(":", 2) for line in _text(proc / "cgroup").splitlines())
        for name in names.split(",")
    }
    # The line of version 2 names no controller.
    name = controller if controller in paths else ""
    for root, mount in _mounts(proc, name) if name in paths else ():
        # A container sees its own group as the top, under whatever name the host has for it.
        inside = paths[name].relative_to(root) if paths[name].is_relative_to(root) else Path()
        return tuple(mount / each for each in (inside, *inside.parents))
    return ()


def _mounts(proc: Path, controller: str) -> Iterator[tuple[str, Path]]:
    for line in _text(proc / "mountinfo").splitlines():
        place, _, file_system = (part.split() for part in line.partition(" - "))
        kind, options = file_system[0], file_system[-1].split(",")
        if (kind == "cgroup" and controller in options) if controller else kind == "cgroup2":
            yield place[3], Path(place[4])


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace")
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """Without "max" and -1, which stand for no limit."""
    return [int(word) for word in _text(path).split() if word.isdecimal()]


def _fields(path: Path) -> dict[str, int]:
    pairs = (line.partition(" ") for line in _text(path).splitlines())
    return {name: int(value) for name, _, value in pairs if value.isdecimal()}
