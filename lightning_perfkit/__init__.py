"""perfkit for PyTorch Lightning: `Trainer(callbacks=[PerfKitCallback()])`."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "BandwidthCallback",
    "DataLoaderStatsCallback",
    "PerfKitCallback",
    "StepTimerCallback",
    "TraceCallback",
    "attach",
    "npu",
]

if TYPE_CHECKING:
    from lightning_perfkit import npu
    from lightning_perfkit._callback import PerfKitCallback
    from lightning_perfkit._fabric import attach
    from lightning_perfkit._presets import (
        BandwidthCallback,
        DataLoaderStatsCallback,
        StepTimerCallback,
        TraceCallback,
    )
else:
    # Lightning imports this package for every Trainer, whether or not perfkit is on.
    _HOMES = {"PerfKitCallback": "_callback", "attach": "_fabric"}

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "npu":
            return import_module(f"{__name__}.npu")
        return getattr(import_module(f"{__name__}.{_HOMES.get(name, '_presets')}"), name)
