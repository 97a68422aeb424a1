"""Calling the monitors between steps, each only when it has something to do."""

from __future__ import annotations

from collections.abc import Callable

from perfkit.core.monitor import NEVER

#: Gives the next step at which it needs a call, or None if it is off.
Listener = Callable[[int], int | None]


class StepCalls:
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        #: No call is needed before this step begins.
        self.due_step = 0
        self._is_requested = True
        #: By each listener's place, so that clearing `listeners` lets go of them.
        self._due_steps: list[int] = []

    def call_at_next_step(self) -> None:
        """From any thread: call them all as the next step begins."""
        self._is_requested = True
        self.due_step = 0

    def call(self, step: int) -> None:
        if self._is_requested:
            self._is_requested = False
            self._due_steps = [step] * len(self.listeners)
        due_steps = self._due_steps
        for place, (listener, due_step) in enumerate(zip(self.listeners, due_steps, strict=False)):
            if due_step <= step:
                due_steps[place] = listener(step) or NEVER
        self.due_step = min(due_steps, default=NEVER)
        if self._is_requested:
            self.due_step = 0
