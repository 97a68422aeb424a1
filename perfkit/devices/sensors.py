"""What a device's driver says of it: through NVML on CUDA, and through torch on the others."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch

from perfkit.devices.device import Device

#: By NVML's bits for the reasons that clocks are lowered.
THROTTLE_REASONS = {"power_cap": 0x4, "heat": 0x20 | 0x40, "hardware": 0x8 | 0x80}


class NoSensors(Exception):
    """With the reason."""


@dataclass(frozen=True)
class Sensors:
    #: By the name of what each reads. Any may raise, where the driver refuses it.
    readers: dict[str, Callable[[], float]]
    #: Whether `utilisation` is the share of the time in which a kernel ran.
    counts_kernel_time: bool = False
    close: Callable[[], object] = tuple


def open_sensors(device: Device) -> Sensors:
    """It may take a second, so not for the training thread."""
    if device.kind == "cuda" and not torch.version.hip:
        properties = device.module.get_device_properties(device.torch_device.index)
        return open_nvml(getattr(properties, "uuid", None))
    names = {
        "utilisation": "utilization",
        "clock_mhz": "clock_rate",
        # On ROCm torch passes on amdsmi's watts, though its documentation says milliwatts.
        "power_watts": "power_draw",
        "memory_bytes": "device_memory_used",
    }
    readers: dict[str, Callable[[], float]] = {
        name: partial(function, device.torch_device.index)
        for name, theirs in names.items()
        if (function := getattr(device.module, theirs, None))
    }
    if not readers:
        raise NoSensors(f"torch offers no readings of a device of the kind {device.kind}")
    return Sensors(readers)


def open_nvml(uuid: object) -> Sensors:
    """By the UUID, since NVML's numbering knows nothing of CUDA_VISIBLE_DEVICES."""
    try:
        nvml: Any = import_module("pynvml")
    except ImportError as error:
        raise NoSensors("nvidia-ml-py is not installed") from error
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        raise NoSensors(f"NVML did not start ({error})") from error
    try:
        gpu = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except nvml.NVMLError as error:
        nvml.nvmlShutdown()
        raise NoSensors(
            f"NVML does not know this device, which may be a slice ({error})"
        ) from error

    def throttle_reasons() -> int:
        try:
            return int(nvml.nvmlDeviceGetCurrentClocksEventReasons(gpu))
        except (nvml.NVMLError_FunctionNotFound, AttributeError):  # Before driver 535.
            return int(nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu))

    readers: dict[str, Callable[[], float]] = {
        "utilisation": lambda: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
        "memory_bytes": lambda: nvml.nvmlDeviceGetMemoryInfo(gpu).used,
        "clock_mhz": partial(nvml.nvmlDeviceGetClockInfo, gpu, nvml.NVML_CLOCK_SM),
        "memory_clock_mhz": partial(nvml.nvmlDeviceGetClockInfo, gpu, nvml.NVML_CLOCK_MEM),
        "throttle_reasons": throttle_reasons,
        "power_watts": lambda: nvml.nvmlDeviceGetPowerUsage(gpu) / 1e3,
        "energy_joules": lambda: nvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1e3,
        "max_clock_mhz": partial(nvml.nvmlDeviceGetMaxClockInfo, gpu, nvml.NVML_CLOCK_SM),
        "power_limit_watts": lambda: nvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1e3,
        "usual_power_limit_watts": lambda: nvml.nvmlDeviceGetPowerManagementDefaultLimit(gpu) / 1e3,
    }
    # NVML counts its users, so this does not end it for the job's own code.
    return Sensors(readers, counts_kernel_time=True, close=nvml.nvmlShutdown)
