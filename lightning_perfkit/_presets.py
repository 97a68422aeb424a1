"""Callbacks for those who want one thing. Each records the whole run, and shows only its part."""

from __future__ import annotations

from typing import Any

from lightning_perfkit._callback import PerfKitCallback
from perfkit.errors import PerfKitError
from perfkit.settings import TraceWindow


class StepTimerCallback(PerfKitCallback):
    """Phases, step times, throughput and findings. Takes `PerfKitCallback`'s arguments."""

    _topics = frozenset({"steps"})


class DataLoaderStatsCallback(PerfKitCallback):
    """Each rank's fetch times, and the slowest rank. Takes `PerfKitCallback`'s arguments."""

    _topics = frozenset({"dataloader"})


class BandwidthCallback(PerfKitCallback):
    """The bandwidth probes, before training. Takes `PerfKitCallback`'s arguments."""

    _topics = frozenset({"bandwidth"})

    def __init__(self, config: Any = None, **settings: Any) -> None:
        super().__init__(config, **{"bandwidth": True, **settings})


class TraceCallback(PerfKitCallback):
    """One trace window, such as `TraceCallback(start=10, end=13, level="level1")`.

    It takes a window's keys and `PerfKitCallback`'s arguments. `dir` is the run folder, as it is
    for the other callbacks, and `trace_dir` is the window's own.
    """

    _topics = frozenset({"traces"})

    def __init__(self, config: Any = None, *, trace_dir: str | None = None, **settings: Any):
        keys = (TraceWindow.model_fields.keys() - {"dir"}) & settings.keys()
        window = {key: settings.pop(key) for key in keys}
        if trace_dir is not None:
            window["dir"] = trace_dir
        if window:
            settings["trace"] = window
        super().__init__(config, **settings)
        if self._settings.enabled and not self._settings.trace:
            raise PerfKitError("TraceCallback needs a window: give start and end, or on_slowdown")
