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
    "count",
    "phase",
    "timer",
]

if TYPE_CHECKING:
    from perfkit.recording.event_timers import EventTimers
    from perfkit.transfer.offloader import Offloader
else:
    # Imported on first use, since most of them need torch.
    _HOMES = {
        "EventTimers": "recording.event_timers",
        "Offloader": "transfer.offloader",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
