"""Shows where every millisecond of a training run goes."""

from importlib import import_module
from typing import TYPE_CHECKING

from perfkit.errors import PerfKitError, PerfKitWarning
from perfkit.instruments import count, phase, timer

__version__ = "0.1.0"

__all__ = [
    "EventTimers",
    "Offloader",
    "PerfKitError",
    "PerfKitWarning",
    "TraceSchedule",
    "count",
    "measure_bandwidth",
    "phase",
    "plan_offload",
    "timer",
    "trace_schedule",
]

if TYPE_CHECKING:
    from perfkit.recording.event_timers import EventTimers
    from perfkit.tracing.schedule import TraceSchedule, trace_schedule
    from perfkit.transfer.bandwidth import measure_bandwidth
    from perfkit.transfer.offloader import Offloader
    from perfkit.transfer.planning import plan_offload
else:
    # Imported on first use, since most of them need torch.
    _HOMES = {
        "EventTimers": "recording.event_timers",
        "Offloader": "transfer.offloader",
        "TraceSchedule": "tracing.schedule",
        "measure_bandwidth": "transfer.bandwidth",
        "plan_offload": "transfer.planning",
        "trace_schedule": "tracing.schedule",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
