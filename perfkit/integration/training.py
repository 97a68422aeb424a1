"""A training that is being recorded, with a verb for each thing that an adapter can report."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from perfkit.core.dynamo import never_compile
from perfkit.core.guard import Guard
from perfkit.core.job import Job
from perfkit.core.patches import Function, followed_by, preceded_by
from perfkit.integration.loop import Loop
from perfkit.integration.spans import FetchSpan, PhaseSpan
from perfkit.recording.recorder import LEDGER
from perfkit.session import current
from perfkit.session.session import Session
from perfkit.settings import Settings
from perfkit.startup import silence

_RECORDING = "recording"


class Training:
    """No verb raises for a fault of perfkit's. Every wrapper is taken off when the training stops.

    A `slot` is a phase, or a phase and a detail such as `callbacks/EarlyStopping`.
    """

    @classmethod
    def begin(
        cls,
        settings: Settings,
        describe_job: Callable[[], Job | None],
        hook_up: Callable[[Training], object],
        clock_ns: Callable[[], int] = time.perf_counter_ns,
    ) -> Training | None:
        """Start recording on this thread, once `hook_up` has wrapped the framework.

        Gives None if there is no job, if perfkit could not start, or if another training is being
        recorded. A bad setting raises `PerfKitError`.
        """
        with current.lock():
            job = Guard().run(_RECORDING, describe_job)
            if job is None or not current.make_way():
                return None
            silence.cancel()  # Should this fail, its own warning says why.
            session = Guard().run(_RECORDING, Session, settings, job, clock_ns)
            if session is None:
                return None
            training = cls(session)
            try:
                session.guard.run(_RECORDING, session.start, partial(hook_up, training))
            except BaseException as error:
                session.finish(error)
                raise
            if _RECORDING in session.guard.off:
                session.finish()
                return None
            return training

    def __init__(self, session: Session) -> None:
        self.world_size = session.context.world_size
        self._session, self._recorder = session, session.recorder
        self.result = session.result
        self._count_updates: Callable[[], int] = int
        self._updates = 0
        #: Counts a training batch's samples and tokens. A second argument says how many of its
        #: rows make one sample.
        self.saw_batch: Callable[..., object] = self._recorder.saw_batch
        never_compile(
            PhaseSpan.__enter__, PhaseSpan.__exit__, FetchSpan.__enter__, nor_callees=True
        )

    # Booking time to phases.

    def book(self, owner: Any, slot: str, *names: str) -> bool:
        """Book each call of these methods of `owner` to `slot`. False if it lacks one."""
        found = [self.wrap(owner, name, self._recorder.booking(slot)) for name in names]
        return all(found)

    def book_backward(self, owner: Any, name: str, *, always_reduces: bool = False) -> bool:
        """`always_reduces` says that gradients are reduced whatever DDP's own flag says."""
        wrapper = self._recorder.booking_backward(always_reduces=always_reduces)
        return self.wrap(owner, name, wrapper)

    def book_while_inspecting(self, owner: Any, slot: str, name: str) -> bool:
        """As `book`, in the inspected step alone, which no statistic has."""
        recorder, booked = self._recorder, self._recorder.booking(slot)

        def wrapper(function: Function, /, *args: Any, **kwargs: Any) -> Any:
            if recorder.workload.inspected_step == recorder.step:
                return booked(function, *args, **kwargs)
            return function(*args, **kwargs)

        return self.wrap(owner, name, wrapper)

    def begin_phase(self, slot: str) -> None:
        self._recorder.open(self._recorder.slots.label(slot))

    def end_phase(self, slot: str) -> None:
        self._recorder.close(self._recorder.slots.label(slot))

    def phase(self, slot: str) -> AbstractContextManager[None]:
        """To keep, and to enter each time."""
        return PhaseSpan(self._recorder.ledger, self._recorder.slots.label(slot))

    def fetch(self, on_fetch: Callable[[], object]) -> AbstractContextManager[None]:
        """As `phase("data")`, but it first calls `on_fetch`."""
        return FetchSpan(self._recorder.ledger, on_fetch)

    # Saying what happens.

    def count_updates_with(self, count: Callable[[], int]) -> None:
        """Any rise of the framework's count is one step, however many optimizers were updated."""
        self._count_updates, self._updates = count, count()
        self._session.on_stop.append(self.guarded(self._note_last_update))

    def _note_last_update(self) -> None:
        self._recorder.step_is_done |= self._count_updates() != self._updates

    def next_batch(self) -> None:
        """A training batch is about to be fetched. That ends the step, if it has had its update."""
        try:  # Not `guarded`, whose extra call each step would pay for.
            if (updates := self._count_updates()) != self._updates:
                self._updates = updates
                self._recorder.step_is_done = True
            self._recorder.next_batch()
        except Exception as error:  # noqa: BLE001
            self._session.guard.fail(LEDGER, error)

    def saw_prompts(self, batches: int) -> None:
        """These were fetched, but what is trained on is yet to be made from them."""
        self._recorder.ledger.timeline.batches += batches

    def saw_rollout(self, batch: Any) -> None:
        """What is trained on in place of one batch of `saw_prompts`."""
        timeline = self._recorder.ledger.timeline
        fetched = timeline.batches
        self.saw_batch(batch)
        timeline.batches = fetched

    def saw_validation_batch(self) -> None:
        if self._recorder.on_training_thread:
            self._session.guard.run(LEDGER, self._recorder.moved)

    def saw_loader(self, loader: Any) -> None:
        """One that training batches come from."""
        self._session.context.saw_loader(loader)

    def epoch_begins(self) -> None:
        self.next_batch()
        self._recorder.progress.out_of_data = False
        self._recorder.ledger.timeline.starts_epoch = True

    def data_ran_out(self) -> None:
        self._recorder.progress.out_of_data = True

    @property
    def is_between_epochs(self) -> bool:
        return self._recorder.progress.out_of_data

    def note(self, message: str, *, warning: bool = False) -> None:
        """Put a sentence in the report, once, and if asked, give it as a warning too."""
        self._session.context.note(message, warning=warning)

    # Hearing from the framework.

    def follow_loop(self) -> Loop:
        """For a loop of the user's, in place of the verbs above."""
        return Loop(self._session)

    def before(self, owner: Any, name: str, ours: Callable[[], object]) -> bool:
        """Call `ours` before each call of that method. False if there is none."""
        return self.wrap(owner, name, preceded_by(self.guarded(ours)))

    def after(self, owner: Any, name: str, ours: Callable[[Any], object]) -> bool:
        """Call `ours` with the result of each call of that method. False if there is none."""
        return self.wrap(owner, name, followed_by(self.guarded(ours)))

    def wrap(self, owner: Any, name: str, wrapper: Function) -> bool:
        """Make `owner.name(...)` call `wrapper(original, ...)`. False if there is no such method.

        A later wrapper goes around an earlier one.
        """
        return self._session.patches.wrap(owner, name, wrapper)

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """For a library's module or class, or an object of ours. Never for one of the user's."""
        self._session.patches.set(owner, name, value)

    def guarded(self, function: Callable[..., Any], feature: str = LEDGER) -> Callable[..., Any]:
        """For an adapter's own code: if it raises, `feature` is turned off and the job goes on."""
        return self._session.guard.wrap(feature, function)

    # Ending.

    def stop(self, error: BaseException | None = None) -> None:
        """End wall time, where the report should wait for the framework to tidy up."""
        self._session.stop(error)

    def finish_quietly(self, why: str) -> None:
        """End a try that the framework gives up for another. It is no failure, and prints none."""
        self.note(why)
        self._session.prints_report = False
        self._session.finish()

    def finish(
        self, error: BaseException | None = None, close_progress_bar: Callable[[], object] = tuple
    ) -> None:
        """Stop, end the record and print the report, on a line of its own under the bar."""
        try:
            self._session.stop(error)
            self._session.guard.run("closing the progress bar", close_progress_bar)
        finally:
            self._session.finish(error)
