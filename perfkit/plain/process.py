"""What PERFKIT does in a process as that imports torch. The start-up hook calls both functions."""

from __future__ import annotations

import time
from collections.abc import Sequence

from perfkit import settings
from perfkit.core.errors import PerfKitError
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
    from perfkit.plain import automatic

    silence.explain_at_exit(has_owner=False)
    automatic.install()


def _is_enabled() -> bool:
    if environment.environment_value().lower() in environment.ON_WORDS:
        return True  # A loader's worker does not pay for importing the settings.
    try:
        resolved = settings.resolve()
    except PerfKitError:
        return True  # It is raised where a training starts. This process may have none.
    watch.set_hang_after(resolved.hang_after_s)
    return resolved.enabled
