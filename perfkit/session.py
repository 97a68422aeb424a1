"""One recorded run in one process: it puts the parts together, starts them and ends them."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from perfkit import instruments
from perfkit.devices import get_device
from perfkit.guard import Guard, warn
from perfkit.job import Job
from perfkit.optional_parts import optional_parts
from perfkit.output.closing import ClosingReport
from perfkit.phases import BUFFERS
from perfkit.ranks import protocol, windows
from perfkit.ranks.gatherer import Gatherer
from perfkit.ranks.packets import Packets, WindowPacker
from perfkit.ranks.sender import Sender
from perfkit.recording import environment, locations
from perfkit.recording.collectives import CollectiveProbe
from perfkit.recording.gradients import GradientWatch
from perfkit.recording.journal import Journal
from perfkit.recording.models import describe_models, describe_optimizer, replicated
from perfkit.recording.part import Board, Part
from perfkit.recording.patches import Patches
from perfkit.recording.pauses import Pauses
from perfkit.recording.placement import Placement
from perfkit.recording.recorder import LEDGER, Recorder
from perfkit.recording.resources import Resources
from perfkit.recording.scope import Scope
from perfkit.recording.scribe import Scribe
from perfkit.recording.tape import IN_VALIDATION, OTHER
from perfkit.recording.watchdog import Watchdog
from perfkit.recording.worker import Worker
from perfkit.runs.layout import FORMAT, RunFolder
from perfkit.settings import Settings

_current: Session | None = None
_last_ended_s: float | None = None


def begin(settings: Settings, job: Job, hook_up: Callable[[Session], None]) -> Session | None:
    """Start recording on this thread, once `hook_up` has wrapped the framework.

    Gives None if perfkit could not start, or if this is a training inside another one's phase.
    """
    if _current:
        if _current.recorder.ledger.label != OTHER or not _current.recorder.on_training_thread:
            return None
        _current.finish()
    guard = Guard()
    session = guard.run("recording", Session, settings, job, guard)
    if session is None:
        return None
    try:
        guard.run("recording", session.start, hook_up)
    except BaseException as error:
        session.finish(error)
        raise
    if "recording" in guard.off:
        session.finish()
        return None
    return session


class Session:
    """The `Host` of the parts, and the adapter's handle on the run."""

    def __init__(self, settings: Settings, job: Job, guard: Guard) -> None:
        self.settings, self.job, self.guard = settings, job, guard
        self.rank, self.world_size = job.rank, job.world_size
        self.models, self.other_profiler, self.topics = job.models, job.other_profiler, job.topics
        self.device = get_device(job.device)
        self.recorder = Recorder(self.device, guard)
        self.phase_listeners = self.recorder.ledger.phase_listeners
        self.timer_listeners = self.recorder.timer_listeners
        #: Whatever is wrapped through this is put back when wall time ends.
        self.patches = Patches()
        #: Called on the training thread just before wall time ends.
        self.on_stop: list[Callable[[], Any]] = []
        self.board: Board = protocol.Board(job.world_size)
        self._notes: set[str] = set()
        self._pid = os.getpid()
        self._error_before = getattr(sys, "last_value", None)
        self._state = "new"
        self._placement = Placement(settings.dir, job.rank)
        self._journal = Journal(self._placement, guard, job.rank)
        guard.on_turn_off = self._on_turn_off
        self._resources = Resources(self)
        self._exchange = self._make_exchange()
        send = self._exchange.add if self._exchange else partial(self._publish, [0])
        self._scribe = Scribe(
            slots=self.recorder.slots,
            meter=self.recorder.meter,
            resources=self._resources,
            journal=self._journal,
            windows=WindowPacker(settings.every_n, lambda: self.recorder.has_device_clock, send),
            guard=guard,
            every_n=settings.every_n,
        )
        self._parts: list[Part] = []
        self._window_takers: list[Part] = []
        self._workers: dict[Part, Worker] = {self._scribe: Worker(self._scribe, guard)}
        self._scribe.wake = self._workers[self._scribe].wake
        self._report = ClosingReport(self, self._journal) if job.rank == 0 else None
        #: Adapters call this just before they close `backward`.
        self.after_backward: Callable[..., Any] | None = None

    def _make_exchange(self) -> Gatherer | Sender | None:
        store = protocol.default_store() if self.world_size > 1 else None
        if store is None:
            return None
        assert isinstance(self.board, protocol.Board)
        shared: dict[str, Any] = {
            "world_size": self.world_size,
            "board": self.board,
            "placement": self._placement,
        }
        keys = protocol.Keys.for_next_run()
        if self.rank == 0:
            every_n = self.settings.every_n
            return Gatherer(
                store, keys, every_n=every_n, guard=self.guard, deliver=self._publish, **shared
            )
        sender = Sender(store, keys, rank=self.rank, dropped=self._journal.dropped, **shared)
        self._journal.relay = sender.relay
        return sender

    def _make_parts(self) -> list[Part]:
        ledger = self.recorder.ledger
        pauses = Pauses(self, ledger)
        callers = () if self.job.user_owns_loop else locations.frames(sys._getframe())
        watchdog = Watchdog(
            self, ledger, pauses, self.recorder.progress, locations.users_among(callers)
        )
        parts: list[Part] = [pauses, watchdog]
        if self.world_size > 1:
            parts.append(CollectiveProbe(self))
        # A launcher gets even a lone rank wrapped in DDP, which then has nobody to talk to.
        if self.world_size > 1 and (ddp_models := replicated(self.models)):
            gradients = GradientWatch(self, ledger, ddp_models)
            self.after_backward = self.guarded(gradients.name, gradients.after_backward)
            parts.append(gradients)
            for model in ddp_models:
                self.patches.wrap(model, "_sync_buffers", self.recorder.booking(BUFFERS))
        for name, make in optional_parts(self.settings, self.job):
            parts.extend(self.guard.run(name, make, self) or ())
        return parts

    def start(self, hook_up: Callable[[Session], None]) -> None:
        global _current
        _current = self
        self._state = "running"
        atexit.register(self._finish_at_exit)
        # A child of multiprocessing, such as a spawned rank, may never run atexit's functions.
        self._finalizer = multiprocessing.util.Finalize(None, self._finish_at_exit, exitpriority=9)
        self._write_header()
        self.guard.setting_up = True
        self._placement.check()
        self._parts = self._make_parts()
        self.guard.setting_up = False
        if self.rank == 0:
            self._window_takers = [part for part in self._parts if _overrides(part, "on_window")]
        for part in (self._exchange, self._report, *self._parts):
            if part and _overrides(part, "tick", "close"):
                self._workers[part] = Worker(part, self.guard)
        for worker in self._workers.values():
            worker.start()
        self._each("prepare")
        hook_up(self)
        self.recorder.step_calls.listeners += [
            (part.name, part.between_steps)
            for part in self._parts
            if _overrides(part, "between_steps")
        ]
        since_s = None if _last_ended_s is None else time.monotonic() - _last_ended_s
        self.write("start", startup_s=round(since_s or environment.process_age_s(), 3))
        instruments.active = self.recorder
        sample_memory = self.guarded("device memory", self._resources.sample_device)
        self.recorder.start(self.job.first_step, self._scribe.spools, sample_memory)
        self._each("begin", self.job.first_step)

    def _write_header(self) -> None:
        job = self.job
        self.write(
            "header",
            format=FORMAT,
            id=self._placement.id,
            rank=job.rank,
            world_size=job.world_size,
            started=time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            first_step=job.first_step,
            settings=self.settings.as_record(),
            environment={
                "framework": job.framework,
                "ranks_per_replica": job.ranks_per_replica,
                **environment.describe_environment(self.device),
                **describe_models(job.models),
                "optimizers": [describe_optimizer(optimizer) for optimizer in job.optimizers],
                **job.details,
            },
        )

    def _on_turn_off(self, part: str, reason: str) -> None:
        self.write("off", part=part, reason=reason)
        if part == LEDGER:  # No boundary will come now, which must not look like a hang.
            self.recorder.ledger.thread = None

    def _each(self, method: str, *args: Any) -> None:
        for part in self._parts:
            self.guard.run(part.name, getattr(part, method), *args)

    def _publish(self, ranks: list[int], packets: Packets) -> None:
        if self._window_takers:
            window = windows.merge(
                ranks,
                packets,
                every_n=self.settings.every_n,
                world_size=self.world_size,
                ranks_per_replica=self.job.ranks_per_replica,
                peak_tflops=self.settings.peak_tflops,
            )
            for part in self._window_takers:
                self.guard.run(part.name, part.on_window, window)

    def stop(self, error: BaseException | None = None) -> None:
        """End wall time and take our hooks out. `finish` does the rest."""
        global _current, _last_ended_s
        if self._state != "running" or os.getpid() != self._pid:
            return
        self._state = "stopped"
        _current = instruments.active = None
        _last_ended_s = time.monotonic()
        self.recorder.progress.failed = error is not None
        self._scribe.ending = {
            "status": "finished" if error is None else "failed",
            "error": None if error is None else type(error).__name__,
        }
        for function in self.on_stop:
            function()
        if self.recorder.ledger.thread is not None:
            stop = partial(self.recorder.stop, at_last_boundary=self.job.ends_at_last_boundary)
            if self.guard.run("stopping", stop) is False:
                self.note("The device had not finished the last steps when the run ended.")
        self.guard.run("unwrapping", self.patches.undo)
        self._each("end")
        for part in self._parts:
            self.guard.run(f"unhooking {part.name}", part.release)

    def finish(self, error: BaseException | None = None) -> None:
        """Write what is left, and on rank 0 print the report. Every wait here is bounded."""
        self.stop(error)
        if self._state != "stopped" or os.getpid() != self._pid:
            return
        self._state = "finished"
        atexit.unregister(self._finish_at_exit)
        self._finalizer.cancel()
        if isinstance(self._exchange, Gatherer):
            self._exchange.waits_at_end = not self.recorder.progress.failed
        watchdogs = [part for part in self._parts if isinstance(part, Watchdog)]
        self._close(*watchdogs, self._scribe, self._exchange)
        if isinstance(self._exchange, Gatherer):
            self._journal.dropped["live windows"] += self._exchange.undelivered
        if self._report:
            self._close(self._report)
            self.guard.run(self._report.name, self._report.print)
            self._each("on_report", self._report.summary)
        while self._workers:
            self._workers.popitem()[1].stop()

    def _close(self, *parts: Part | None) -> None:
        for part in parts:
            if part in self._workers:
                self._workers.pop(part).stop()

    def _finish_at_exit(self) -> None:
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        if error is self._error_before or (isinstance(error, SystemExit) and not error.code):
            error = None
        self.finish(error)
        if isinstance(error, KeyboardInterrupt):
            _restore_interrupt_flag()

    @property
    def is_running(self) -> bool:
        return self._state == "running"

    # The rest is what `Host` describes.

    @property
    def step(self) -> int:
        tape = self.recorder.ledger.tape
        return max(tape.step + tape.ends_step, self.job.first_step)

    @property
    def in_validation(self) -> bool:
        return bool(self.recorder.ledger.label & IN_VALIDATION)

    def recent_steps(self, most: int) -> Sequence[tuple[int, float]]:
        return self._scribe.recent.latest(most)

    def run_folder(self, wait_s: float = 0.0) -> RunFolder | None:
        return self._placement.folder(wait_s)

    def write(self, kind: str, /, **fields: Any) -> None:
        self._journal.write(kind, **fields)

    def note(self, message: str, *, warning: bool = False) -> None:
        if message not in self._notes:
            self._notes.add(message)
            self.write("note", message=message)
            if warning:
                warn(message)

    def booked_to(self, slot: str) -> AbstractContextManager[None]:
        return Scope(self.recorder.begin_phase, slot)

    def nudge(self) -> None:
        self.recorder.step_calls.nudge()

    def leave_out(self, step: int) -> None:
        self._scribe.left_out.add(step)

    def timer(self, name: str) -> AbstractContextManager[Any]:
        return instruments.timer(name)

    def finish_first_at_exit(self) -> None:
        if self.is_running:
            atexit.unregister(self._finish_at_exit)
            atexit.register(self._finish_at_exit)

    def guarded(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return self.guard.wrap(part, function)


def _overrides(part: Part, *methods: str) -> bool:
    return any(getattr(type(part), name) is not getattr(Part, name) for name in methods)


def _restore_interrupt_flag() -> None:
    """CPython exits with SIGINT's code if the last source text that it ran was interrupted.

    The report's imports run more (each dataclass does), which would make that code 1.
    """
    with contextlib.suppress(KeyboardInterrupt):
        exec("raise KeyboardInterrupt")


def _forget_in_child() -> None:
    """A forked loader worker has a copy of the session, but none of its threads."""
    global _current
    if _current:
        _current.recorder.ledger.thread = None
        _current = instruments.active = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
