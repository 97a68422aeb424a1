"""Calling the parts between steps, and only when one of them has something to do."""

from __future__ import annotations

from collections.abc import Callable

from perfkit.guard import Guard
from perfkit.recording.part import NEVER


class StepCalls:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        #: Each is a part's name, and its `between_steps`.
        self.listeners: list[tuple[str, Callable[[int], int]]] = []
        #: No call is needed before this step begins.
        self.due_step = 0
        self._is_nudged = False

    def nudge(self) -> None:
        """From any thread: call them as the next step begins."""
        self._is_nudged = True
        self.due_step = 0

    def call(self, step: int) -> None:
        self._is_nudged = False
        due_step = NEVER
        for part, listener in self.listeners:
            due_step = min(due_step, self._guard.run(part, listener, step) or NEVER)
        self.due_step = due_step
        if self._is_nudged:
            self.due_step = 0
