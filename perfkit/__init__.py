"""Shows where every millisecond of a training run goes."""

from typing import TYPE_CHECKING

from perfkit.api import count, phase, timer
from perfkit.core.errors import PerfKitError, PerfKitWarning
from perfkit.core.lazy import import_name

__version__ = "0.1.0"

__all__ = [
    "EventTimers",
    "Offloader",
    "PerfKitError",
    "PerfKitWarning",
    "TraceSchedule",
    "attach",
    "count",
    "measure_bandwidth",
    "phase",
    "plan_offload",
    "read_report",
    "timer",
    "trace_schedule",
]

if TYPE_CHECKING:
    from perfkit.analysis.report import read_report
    from perfkit.plain.attachment import attach
    from perfkit.recording.event_timers import EventTimers
    from perfkit.tracing.schedule import TraceSchedule, trace_schedule
    from perfkit.transfer.bandwidth import measure_bandwidth
    from perfkit.transfer.offloader import Offloader
    from perfkit.transfer.planning import plan_offload
else:
    # Imported on first use, since most of them need torch.
    _MODULES = {
        "EventTimers": "recording.event_timers",
        "Offloader": "transfer.offloader",
        "TraceSchedule": "tracing.schedule",
        "attach": "plain.attachment",
        "measure_bandwidth": "transfer.bandwidth",
        "plan_offload": "transfer.planning",
        "read_report": "analysis.report",
        "trace_schedule": "tracing.schedule",
    }

    def __getattr__(name):
        return import_name(__name__, _MODULES, name)
