"""For a trainer that starts loader workers before its training can be recorded."""

from __future__ import annotations

from perfkit.core.guard import Guard
from perfkit.monitors.workers import hook


class EarlyWorkers:
    """Workers that start from now on are seen by a training that begins before `release`."""

    def __init__(self) -> None:
        self._hook = Guard().run(hook.FEATURE, hook.Hook.hold, self) if hook.IS_OFFERED else None

    def release(self) -> None:
        held, self._hook = self._hook, None
        if held:
            held.release(self)
            held.close()

    __del__ = release
