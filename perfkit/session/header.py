"""The record's first line: the job, the machine and the software. It has no variable or secret."""

from __future__ import annotations

import gc
import os
import platform
import socket
import sys
import time
from collections.abc import Iterable
from typing import Any, cast

import psutil
import torch

import perfkit
from perfkit.core import cgroup, cores, hydra, models
from perfkit.core.gauge import Gauge
from perfkit.core.job import Job
from perfkit.devices import Device
from perfkit.runs.layout import FORMAT
from perfkit.runs.lines import Environment, HeaderLine, Optimizer, RecordedSettings
from perfkit.settings import Settings

_LIBRARIES = ("torch", "torch_npu", "lightning", "pytorch_lightning", "accelerate", "transformers")


def make_header(
    attempt_id: str, settings: Settings, job: Job, device: Device, gauges: Iterable[Gauge]
) -> HeaderLine:
    return HeaderLine(
        kind="header",
        format=FORMAT,
        id=attempt_id,
        rank=job.rank,
        world_size=job.world_size,
        started=time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        first_step=job.first_step,
        last_step=job.last_step,
        skipped_batches=job.skipped_batches,
        hydra_folder=hydra.job_folder(),
        settings=cast(RecordedSettings, settings.as_record()),
        environment=describe_environment(job, device),
        setting_names=dict(job.setting_names),
        intervals={
            slot: {"setting": setting, "value": value}
            for slot, (setting, value) in job.intervals.items()
        },
        gauges={gauge.name: {"title": gauge.title, "unit": gauge.unit} for gauge in gauges},
    )


def describe_environment(job: Job, device: Device) -> Environment:
    cpu, memory = cgroup.cpu(), cgroup.memory()
    return {
        "framework": job.framework,
        "ranks_per_replica": job.ranks_per_replica,
        "host": socket.gethostname(),
        "system": platform.system(),
        "pid": os.getpid(),
        "device": str(device.torch_device),
        "device_name": device.name,
        "compute_capability": device.compute_capability(),
        "device_memory_bytes": device.total_memory_bytes(),
        "host_memory_bytes": psutil.virtual_memory().total,
        "memory_limit_bytes": memory.limit_bytes if memory else None,
        "cores": len(cores.usable_cores()),
        "affinity": cores.affinity_mask(),
        "quota_cores": cpu.quota_cores if cpu else None,
        "scheduler": cores.scheduler(),
        "host_cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "interop_threads": torch.get_num_interop_threads(),
        "gc_frozen": gc.get_freeze_count() > 0,
        "versions": _versions(),
        "parallelism": models.parallelism(job.models),
        "parameters": sum(map(models.count_parameters, job.models)),
        "optimizers": [_describe_optimizer(optimizer) for optimizer in job.optimizers],
        **(job.details or Environment()),
    }


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "perfkit": perfkit.__version__}
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    return versions


def _describe_optimizer(optimizer: Any) -> Optimizer:
    optimizer = vars(optimizer).get("optimizer", optimizer)  # Inside Accelerate's wrapper.
    defaults = getattr(optimizer, "defaults", {})
    fused = bool(defaults["fused"]) if "fused" in defaults else None
    return {"class": type(optimizer).__name__.removeprefix("Fabric"), "fused": fused}
