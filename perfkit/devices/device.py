"""One view of CUDA (and ROCm), Ascend NPU, XPU, MPS and CPU."""

from __future__ import annotations

import platform
from collections.abc import Callable
from typing import Any, Protocol

import torch

from perfkit.core.errors import PerfKitError

Stream = Any


class Event(Protocol):
    """What the device modules' event classes have in common."""

    def record(self, stream: Stream = ...) -> None: ...
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...
    def elapsed_time(self, end_event: Any) -> float: ...


# MPS is left out: it has no streams, and its `elapsed_time` waits for the device.
_KINDS_WITH_STREAMS = ("cuda", "npu", "xpu")


class Device:
    """A torch device with its index resolved. No method here waits for the device."""

    def __init__(self, device: torch.device) -> None:
        if device.type == "cuda" and cuda_means_npu():
            device = torch.device("npu", device.index)
        self.kind = device.type
        #: `torch.cuda`, `torch.npu` and so on. An NPU's is there once the user imports torch_npu.
        self.module: Any = getattr(torch, self.kind, None)
        #: True where there are streams, and timing events that can be read without a sync.
        self.has_streams = self.kind in _KINDS_WITH_STREAMS
        if self.has_streams:
            if self.module is None or not self.module.is_available():
                raise PerfKitError(f"device '{device}' is not available on this machine")
            if device.index is None:
                device = torch.device(self.kind, self.module.current_device())
        self.torch_device = device
        #: On NPU `elapsed_time` drains the host's task queue, so events are read in rare batches.
        self.reading_is_slow = self.kind == "npu"
        #: Whether this thread is capturing a graph, during which events must be left alone.
        self.is_capturing: Callable[[], bool] = getattr(
            self.module, "is_current_stream_capturing", bool
        )

    @property
    def name(self) -> str:
        if self.has_streams:
            return str(self.module.get_device_name(self.torch_device.index))
        return platform.machine() if self.kind == "cpu" else self.kind

    def new_event(self, *, timing: bool = True) -> Event:
        event: Event = self.module.Event(enable_timing=timing)
        return event

    def current_stream(self) -> Stream:
        """The calling thread's stream on this device, whichever device is current."""
        return self.module.current_stream(self.torch_device)

    def event_after_queued_work(self) -> Event:
        """An event that completes once the work queued so far by this thread has."""
        event = self.new_event(timing=False)
        if self.has_streams:
            event.record(self.current_stream())
        else:
            event.record()
        return event

    def memory_bytes(self) -> dict[str, int]:
        """The allocator's own figures; empty on CPU. The user's peak is read, never reset."""
        return self.memory_and_retries()[0]

    def memory_and_retries(self) -> tuple[dict[str, int], int | None]:
        """With how often an allocation has had to free the cache and try again."""
        if self.kind == "mps":
            return {
                "device_allocated": self.module.current_allocated_memory(),
                "device_reserved": self.module.driver_allocated_memory(),
            }, None
        if not self.has_streams:
            return {}, None
        stats = self.module.memory_stats(self.torch_device)
        keys = {
            "device_allocated": "allocated_bytes.all.current",
            "device_peak": "allocated_bytes.all.peak",
            "device_reserved": "reserved_bytes.all.current",
        }
        sizes = {name: int(stats[key]) for name, key in keys.items() if key in stats}
        return sizes, stats.get("num_alloc_retries")

    def compute_capability(self) -> int | None:
        if self.kind != "cuda" or torch.version.hip:
            return None
        return int(self.module.get_device_properties(self.torch_device.index).major)

    def total_memory_bytes(self) -> int | None:
        if not self.has_streams:
            return None
        return int(self.module.get_device_properties(self.torch_device.index).total_memory)


def cuda_means_npu() -> bool:
    """Whether `torch_npu.contrib.transfer_to_npu` has filled `torch.cuda` with the NPU's calls.

    Frameworks then name their device `cuda`, while its tensors are on `npu`.
    """
    return torch.cuda.Event is getattr(getattr(torch, "npu", None), "Event", None)


def get_device(device: torch.device | str | None = None) -> Device:
    """Wrap `device`, or with none given, this machine's accelerator if it has one."""
    if device is None:
        kinds = (*_KINDS_WITH_STREAMS, "mps")
        device = next((kind for kind in kinds if _is_available(kind)), "cpu")
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise PerfKitError(
            f"{device!r} is not a device that torch knows here (for 'npu', import torch_npu first)"
        ) from error
    if parsed.type == "meta":
        raise PerfKitError("the meta device holds no data, so nothing can be timed or copied on it")
    return Device(parsed)


def _is_available(kind: str) -> bool:
    is_available = getattr(getattr(torch, kind, None), "is_available", None)
    return bool(is_available and is_available())
