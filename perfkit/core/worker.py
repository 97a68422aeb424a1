"""Work that runs beside training, on a thread of its own."""

from __future__ import annotations

import threading
import time

from perfkit.core import address_space, locations
from perfkit.core.guard import Guard

_MOST_FINALIZING_S, _POLL_S = 60.0, 0.05


class BackgroundTask:
    """If one of its methods raises, none of them is called again."""

    #: What warnings and the report call it.
    name = "a background task"
    #: Seconds between ticks.
    period_s = 0.5
    #: How long the end of the run waits for `close`.
    close_within_s = 1.0

    def tick(self) -> None:
        """On the task's own thread: at once, then every `period_s`."""

    def close(self) -> None:
        """On the task's own thread, last of all."""


class Worker:
    """Each task gets its own thread, so that one frozen file system or store stops nothing else.

    The thread is a daemon: one that is stuck in a call must not keep the process alive.
    """

    def __init__(self, task: BackgroundTask, guard: Guard) -> None:
        self.task = task
        self._guard = guard
        self._stopping = False
        #: Released to wake the thread. An event would take several calls in Python for that.
        self._asleep = threading.Lock()
        self._asleep.acquire()
        self._thread = threading.Thread(target=self._run, name=f"perfkit {task.name}", daemon=True)

    def start(self) -> None:
        address_space.spare()
        self._thread.start()

    def _run(self) -> None:
        task = self.task
        tick = self._guard.wrap(task.name, task.tick)
        while not self._stopping and task.name not in self._guard.off:
            tick()
            self._asleep.acquire(True, task.period_s)
        self._guard.run(task.name, task.close)

    def stop(self) -> None:
        """Have the task close, and wait a bounded time for that."""
        if not self._stopping:
            self._stopping = True
            self._asleep.release()
        self._wait_for_finalizers()
        if self._thread.is_alive():
            limit_s = self.task.close_within_s
            self._thread.join(limit_s)
            if self._thread.is_alive():
                self._guard.turn_off(self.task.name, f"it did not finish within {limit_s:g} s")

    def _wait_for_finalizers(self) -> None:
        """A collection on this thread may be freeing the job's objects, such as a loader and its
        workers. That is not the task's time, and without us the job would have spent it itself."""
        deadline_s = time.monotonic() + _MOST_FINALIZING_S
        while time.monotonic() < deadline_s and any(
            code.co_name == "__del__" for code, _, _ in locations.positions(self._thread.ident)
        ):
            self._thread.join(_POLL_S)
