"""For a trainer that starts loader workers before its training can be recorded."""

from __future__ import annotations

from perfkit.core.guard import Guard
from perfkit.monitors.workers import hook


class EarlyWorkers:
    """Workers that start from now on are seen by a training that begins before `release`."""

    _hold: hook.Hold | None = None

    def __init__(self) -> None:
        self._hold = Guard().run(hook.FEATURE, hook.Hold) if hook.IS_OFFERED else None

    def release(self) -> None:
        hold, self._hold = self._hold, None
        if hold:
            hold.close()

    __del__ = release
