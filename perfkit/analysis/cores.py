"""The cores that a job really has on a host, and how to ask for more."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from operator import or_

from perfkit.analysis.summary_types import Action
from perfkit.analysis.words import counted
from perfkit.runs.record import RankRecord, Run

# Each scheduler's option, and whether it is for one rank and not for all of a host's.
_OPTIONS = {
    "slurm": ("--cpus-per-task", True),
    "pbs": ("ncpus", False),
    "lsf": ("-n", False),
    "kubernetes": ("resources.limits.cpu", False),
    "docker": ("--cpus", False),
}


def on_same_host(run: Run, record: RankRecord) -> list[RankRecord]:
    host = record.header["environment"].get("host")
    return [each for each in run.ranks if each.header["environment"].get("host") == host]


def allowed(records: Sequence[RankRecord]) -> float:
    """For all the ranks of a host together. They are taken to be under the same quota."""
    environments = [record.header["environment"] for record in records]
    if all("affinity" in each for each in environments):
        usable = reduce(or_, (int(each["affinity"], 16) for each in environments)).bit_count()
    else:  # Ranks that are each pinned to a few cores are taken to have different ones.
        usable = sum(each.get("cores") or 1 for each in environments)
    limits = usable, environments[0].get("host_cores"), environments[0].get("quota_cores")
    return min(filter(None, limits), default=1)


def is_confined(records: Sequence[RankRecord]) -> bool:
    """Whether the host has cores that the job may not use."""
    return allowed(records) < (records[0].header["environment"].get("host_cores") or 0)


def described(records: Sequence[RankRecord]) -> str:
    """Such as `8 cores`, or `the 8 cores that the job may run on, of the host's 96`."""
    environment, count = records[0].header["environment"], allowed(records)
    cores = counted(int(count), "core") if count == int(count) else f"{count:.3g} cores"
    if not is_confined(records):
        return cores
    by = "job's quota allows" if environment.get("quota_cores") == count else "job may run on"
    return f"the {cores} that the {by}, of the host's {environment.get('host_cores')}"


def ask_for(records: Sequence[RankRecord], wanted: float) -> tuple[str, Action | None]:
    """How to get that many for these ranks together, as a clause."""
    environment, count = records[0].header["environment"], math.ceil(wanted)
    scheduler = environment.get("scheduler") or ""
    if scheduler not in _OPTIONS or (scheduler == "docker" and not environment.get("quota_cores")):
        how = "`--cpus-per-task` under Slurm, `--cpuset-cpus` in Docker, or `taskset`"
        return f"give the job {count} cores ({how})", None
    option, is_for_a_rank = _OPTIONS[scheduler]
    # Under torchrun one task holds all the ranks, which then have the same cores.
    masks = {record.header["environment"].get("affinity") for record in records}
    value = math.ceil(count / len(masks)) if is_for_a_rank else count
    return f"give the job {count} cores, with `{option}={value}`", {
        "setting": option,
        "value": value,
    }
