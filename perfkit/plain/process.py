"""What PERFKIT does in a process as that imports torch. The start-up hook calls both functions."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Sequence
from typing import Any

from perfkit import settings
from perfkit.core import dynamo
from perfkit.core.errors import PerfKitError
from perfkit.core.guard import Guard
from perfkit.settings import environment
from perfkit.startup import early, silence, watch


def before_torch(marks: Sequence[early.Mark], began_s: float) -> None:
    if settings.requested_by_environment():
        earlier_s = early.seconds_by_place(marks, began_s, time.monotonic())
        watch.watch_process(earlier_s, environment.USUAL_HANG_AFTER_S)


def after_torch() -> None:
    if not settings.requested_by_environment() or not _is_enabled():
        watch.stop()
        return
    silence.explain_at_exit(has_owner=False)
    _watch_optimizers()


def _watch_optimizers() -> None:
    """It may be a module of ours that is importing torch, so none that needs torch is used yet."""
    optimizer_class = sys.modules["torch"].optim.Optimizer
    stock_init = optimizer_class.__init__

    @functools.wraps(stock_init)
    def init(optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        stock_init(optimizer, *args, **kwargs)
        if not dynamo.is_tracing():
            Guard().run("finding the training loop", _on_optimizer, optimizer)

    dynamo.never_compile(init, nor_callees=False)
    optimizer_class.__init__ = init


def _on_optimizer(optimizer: Any) -> None:
    from perfkit.plain import automatic

    automatic.finder().on_optimizer(optimizer)


def _is_enabled() -> bool:
    if environment.environment_value().lower() in environment.ON_WORDS:
        return True  # A loader's worker does not pay for importing the settings.
    try:
        resolved = settings.resolve()
    except PerfKitError:
        return True  # It is raised where a training starts. This process may have none.
    watch.set_hang_after(resolved.hang_after_s)
    return resolved.enabled
