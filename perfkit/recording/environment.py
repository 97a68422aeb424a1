"""What the record says of the machine and the software. No environment variable is copied."""

from __future__ import annotations

import gc
import os
import platform
import socket
import sys
import time
from typing import Any

import psutil
import torch

import perfkit
from perfkit.devices import Device
from perfkit.recording.resources import usable_cores

_LIBRARIES = ("torch", "torch_npu", "lightning", "pytorch_lightning", "accelerate", "transformers")


def describe_environment(device: Device) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "perfkit": perfkit.__version__}
    for name in _LIBRARIES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    return {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "device": str(device.torch_device),
        "device_name": device.name,
        "device_memory_bytes": device.total_memory_bytes(),
        "host_memory_bytes": psutil.virtual_memory().total,
        "cores": len(usable_cores()),
        "host_cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "interop_threads": torch.get_num_interop_threads(),
        "gc_frozen": gc.get_freeze_count() > 0,
        "versions": versions,
    }


def process_age_s() -> float:
    started_s = psutil.Process().create_time()
    if sys.platform == "linux":
        # psutil dates the start from a boot time that is rounded to a second.
        return time.clock_gettime(time.CLOCK_BOOTTIME) - (started_s - psutil.boot_time())
    return time.time() - started_s
