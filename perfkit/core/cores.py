"""The cores that this process may run on, and who gave it them."""

from __future__ import annotations

import os

# By a variable that each sets in its jobs. Only whether it is set is looked at.
_SCHEDULERS = {
    "SLURM_JOB_ID": "slurm",
    "PBS_JOBID": "pbs",
    "LSB_JOBID": "lsf",
    "KUBERNETES_SERVICE_HOST": "kubernetes",
}


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def affinity_mask() -> str:
    """In hexadecimal, as `taskset` shows it."""
    return f"{sum(1 << core for core in usable_cores()):x}"


def scheduler() -> str | None:
    named = (name for variable, name in _SCHEDULERS.items() if variable in os.environ)
    return next(named, "docker" if os.path.exists("/.dockerenv") else None)
