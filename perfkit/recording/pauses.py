"""Garbage collection and compilation, which interrupt whichever phase is open."""

from __future__ import annotations

import gc
import weakref
from typing import Any

from perfkit.recording import dynamo
from perfkit.recording.ledger import Ledger
from perfkit.recording.part import NEVER, Host, Part
from perfkit.recording.tape import COMPILE, GC


class Pauses(Part):
    """The callbacks fire on any thread, even in the middle of a ledger update, so they only
    append an interval: no lock, and no device call."""

    name = "gc and compile timing"

    def __init__(self, host: Host, ledger: Ledger) -> None:
        self._host = host
        self._clock_ns = ledger.clock_ns
        self._pauses = ledger.pauses
        self._gc_start_ns = 0
        self._registered: list[Any] = []
        self._compile_start_ns: int | None = None

    @property
    def compiling(self) -> bool:
        return self._compile_start_ns is not None

    def begin(self, step: int) -> None:
        dynamo.never_compile(Pauses._on_gc, nor_callees=True)
        gc.callbacks.append(self._on_gc)
        self.between_steps(step)

    def between_steps(self, step: int) -> int:
        """Dynamo may be loaded late, and a reset drops its callbacks."""
        if not self._registered:
            on_start, nudge = self._on_compile_start, self._host.nudge
            self._registered = dynamo.watch_compiles(on_start, self._on_compile_end)
            # Dynamo alone holds that bound method, so this is called when it lets go.
            self._on_reset = weakref.ref(on_start, lambda _: nudge())
        return NEVER if self._registered else step + 1

    def release(self) -> None:
        if self._on_gc in gc.callbacks:
            gc.callbacks.remove(self._on_gc)
        dynamo.unwatch_compiles(self._on_compile_start, self._on_compile_end)

    def _on_gc(self, moment: str, _: dict[str, int]) -> None:
        if moment == "start":
            self._gc_start_ns = self._clock_ns()
        elif self._gc_start_ns:
            self._pauses.append((self._gc_start_ns, self._clock_ns(), GC))

    def _on_compile_start(self, *_: Any) -> None:
        self._compile_start_ns = self._clock_ns()

    def _on_compile_end(self, *details: Any) -> None:
        start_ns, self._compile_start_ns = self._compile_start_ns, None
        if start_ns is None:
            return
        end_ns = self._clock_ns()
        self._pauses.append((start_ns, end_ns, COMPILE))
        # Older releases of torch pass no details.
        trigger = getattr(details[0], "callback_trigger", None) if details else None
        self._host.write(
            "compile",
            step=self._host.step,
            seconds=round((end_ns - start_ns) / 1e9, 6),
            trigger=getattr(trigger, "name", "dynamo").lower(),
            id=getattr(details[0], "compile_id", None) if details else None,
        )
