"""A part's background thread."""

from __future__ import annotations

import threading

from perfkit.guard import Guard
from perfkit.recording.part import Part


class Worker:
    """Each part gets its own thread, so that one frozen file system or store stops nothing else.

    The thread is a daemon: one that is stuck in a call must not keep the process alive.
    """

    def __init__(self, part: Part, guard: Guard) -> None:
        self._part = part
        self._guard = guard
        self._stopping = False
        #: Released to wake the thread. An event would take several calls in Python for that.
        self._asleep = threading.Lock()
        self._asleep.acquire()
        self._thread = threading.Thread(target=self._run, name=f"perfkit {part.name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        try:  # noqa: SIM105, as `suppress` costs three more calls on the training thread.
            self._asleep.release()
        except RuntimeError:  # It has been woken already.
            pass

    def _run(self) -> None:
        part = self._part
        tick = self._guard.wrap(part.name, part.tick)
        while not self._stopping and part.name not in self._guard.off:
            tick()
            self._asleep.acquire(True, part.period_s)
        self._guard.run(part.name, part.close)

    def stop(self) -> None:
        """Have the part close, and wait a bounded time for that."""
        self._stopping = True
        self.wake()
        if self._thread.is_alive():
            limit_s = self._part.close_within_s
            self._thread.join(limit_s)
            if self._thread.is_alive():
                self._guard.turn_off(self._part.name, f"it did not finish within {limit_s:g} s")
