"""Named ranges for outside profilers: NVTX on CUDA (ROCTX on ROCm), mstx on NPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from perfkit.devices.device import Device

#: Opens a range of the given name, and returns the function that closes it.
OpenRange = Callable[[str], Callable[[], object]]


def native_ranges(device: Device) -> OpenRange | None:
    """None where the device has no such ranges.

    Ranges are closed by their id and not popped, so they may overlap the user's own.
    """
    if device.kind == "cuda":
        nvtx = device.module.nvtx
        return lambda name: partial(nvtx.range_end, nvtx.range_start(name))
    mstx = getattr(device.module, "mstx", None)
    if device.kind == "npu" and mstx is not None:
        # On the host only, as with NVTX: given a stream, mstx queues a device task for each end.
        return lambda name: partial(mstx.range_end, mstx.range_start(name))
    return None
