"""Following a training loop that the user wrote, where nothing says what a batch is for."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from threading import get_ident
from typing import Any

import torch
from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from perfkit.recording import batches, dynamo
from perfkit.recording.ledger import Position
from perfkit.recording.patches import Function, wrap_call
from perfkit.recording.recorder import LEDGER
from perfkit.recording.tape import BACKWARD, DATA, FORWARD, IN_VALIDATION, OPTIMIZER, VALIDATION
from perfkit.session import Session

_NO_FORWARD, _EVALUATING, _LEARNING = range(3)


@dataclass(eq=False)
class _Pass:
    """One iteration over a loader."""

    loader: Any
    backwards_before: int
    start: Position | None = None
    has_batches: bool = False
    has_trained: bool = False
    has_ended: bool = False


class Loop:
    """A batch is training if a backward follows it. Otherwise it is rebooked as validation.

    The adapter passes each loader's iterator through `iterate`, and has the models, optimizers and
    the framework's `backward` watched.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._recorder = recorder = session.recorder
        self._ledger = recorder.ledger
        self._optimizers: set[int] = set()
        self._updated: set[int] = set()
        self._watched_models: set[int] = set()
        self._trained_models: set[int] = set()
        self._described: weakref.WeakSet[Any] = weakref.WeakSet()
        self._backwards = self._open_passes = 0
        self._has_trained_on_a_fetch = False
        # What has happened since the last backward, or the last batch found to be validation.
        #: The pass of each batch. These are counted as training until they turn out not to be.
        self._undecided: list[_Pass] = []
        self._counted_before = (0, 0, 0)
        self._undecided_from: Position | None = None
        self._forward = _NO_FORWARD
        self._pass_without_backward: tuple[Position, Position] | None = None

        self._before_fetch = session.guarded(LEDGER, self._on_fetch)
        self._after_pass = session.guarded(LEDGER, self._on_pass_end)
        self._before_forward = session.guarded(LEDGER, self._on_forward)
        self._before_backward = session.guarded(LEDGER, self._on_backward)
        self._credit = session.guarded(LEDGER, self._credit_training)
        self._before_update = session.guarded(LEDGER, self._on_update)
        session.on_stop.append(session.guarded(LEDGER, self._on_stop))

    def iterate(self, loader: Any, make_iterator: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Yield a loader's batches, booking each fetch."""
        this = _Pass(loader, self._backwards)
        before, close, saw_batch = self._before_fetch, self._ledger.close, self._recorder.saw_batch
        iterator, exhausted = None, False
        try:
            while True:
                watched = before(this)
                try:
                    if iterator is None:
                        iterator = make_iterator()
                    # Popped as it is yielded: a name here would keep the batch alive for longer.
                    box = [next(iterator)]
                except StopIteration:
                    exhausted = True
                    return
                finally:
                    close(DATA)
                if watched:
                    this.has_batches = True
                    self._undecided.append(this)
                    saw_batch(box[0])
                yield box.pop()
        finally:
            self._after_pass(this, exhausted)

    def watch_model(self, model: torch.nn.Module) -> None:
        if id(model) in self._watched_models:
            return
        self._watched_models.add(id(model))
        before, close, open_ = self._before_forward, self._ledger.close, self._ledger.open
        recorder, trained, key = self._recorder, self._trained_models, id(model)

        def make_wrapper(call: Function) -> Function:
            def forward(*args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling():
                    return call(*args, **kwargs)
                if recorder.step_is_done or not (
                    key in trained and model.training and is_grad_enabled()
                ):
                    label = before(model) or FORWARD
                elif open_(label := FORWARD):
                    self._forward = _LEARNING
                try:
                    return call(*args, **kwargs)
                finally:
                    close(label)

            dynamo.never_compile(forward, nor_callees=False)
            return forward

        wrap_call(self._session.patches, model, make_wrapper)

    def watch_backward(self, owner: Any, name: str) -> None:
        session, before, credit = self._session, self._before_backward, self._credit
        recorder, open_, close = self._recorder, self._ledger.open, self._ledger.close

        def make_wrapper(function: Function) -> Function:
            def backward(*args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling():
                    return function(*args, **kwargs)
                if recorder.step_is_done or self._forward != _LEARNING:
                    before()
                elif open_(BACKWARD):
                    credit()
                try:
                    return function(*args, **kwargs)
                finally:
                    if session.after_backward:
                        session.after_backward()
                    close(BACKWARD)

            dynamo.never_compile(backward, nor_callees=False)
            return backward

        session.patches.wrap(owner, name, make_wrapper)

    def watch_optimizer(self, optimizer: Any, updates: Callable[[], bool] = lambda: True) -> None:
        """`updates` says whether a call of `step` now would act, or is one of an accumulation."""
        key, recorder, before = id(optimizer), self._recorder, self._before_update
        if key in self._optimizers:
            return
        self._optimizers.add(key)
        open_, close = self._ledger.open, self._ledger.close

        def make_wrapper(function: Function) -> Function:
            def step(*args: Any, **kwargs: Any) -> Any:
                if not updates():
                    return function(*args, **kwargs)
                if is_dynamo_compiling():
                    result = function(*args, **kwargs)
                else:
                    if recorder.step_is_done or self._undecided or len(self._optimizers) > 1:
                        before(key)
                    else:
                        open_(OPTIMIZER)
                    try:
                        result = function(*args, **kwargs)
                    finally:
                        close(OPTIMIZER)
                recorder.step_is_done = True  # Compiled code replays this, so its steps count too.
                return result

            dynamo.never_compile(step, nor_callees=False)
            return step

        self._session.patches.wrap(optimizer, "step", make_wrapper)
        self._session.patches.wrap(optimizer, "zero_grad", recorder.booking("optimizer"))

    def watch_unknown_optimizers(self) -> None:
        """For a loop whose optimizer the framework was never given."""

        def before(optimizer: Any, *_: Any) -> None:
            if not is_dynamo_compiling():
                self._optimizers.add(id(optimizer))
                self._before_update(id(optimizer))

        def after(*_: Any) -> None:
            self._recorder.close(OPTIMIZER)
            self._recorder.step_is_done = True

        self._session.on_stop += [
            register_optimizer_step_pre_hook(before).remove,
            register_optimizer_step_post_hook(after).remove,
        ]

    # These leave alone other threads, and what the user has already called validation. A step pays
    # about half a microsecond for each function that it passes through, so the wrappers above go
    # round them where they would only open the phase, and small helpers are spelt out.

    def _on_fetch(self, this: _Pass) -> bool:
        ledger = self._ledger
        if get_ident() != ledger.thread or ledger.label & IN_VALIDATION:
            if self._recorder.on_training_thread:
                self._recorder.moved()
            return False
        if self._undecided or self._pass_without_backward:
            self._settle()
            if self._undecided and this.loader not in self._described:
                self._keep_training_batches()
        if self._updated and self._recorder.step_is_done:
            self._updated.clear()
        self._recorder.next_batch()
        ledger.open(DATA)
        tape = ledger.tape
        if self._undecided_from is None:
            self._undecided_from = tape, len(tape.labels) - 1
        if not (self._undecided and tape.batches):
            self._counted_before = tape.batches, tape.samples, tape.batch_bytes
        if this.start is None:
            this.start = ledger.position
            self._open_passes += 1
            self._recorder.progress.out_of_data = False
        if not is_grad_enabled():
            self._forward = max(self._forward, _EVALUATING)
        return True

    def _on_pass_end(self, this: _Pass, exhausted: bool) -> None:
        ledger, this.has_ended = self._ledger, True
        if this.start is None or get_ident() != ledger.thread or ledger.label & IN_VALIDATION:
            return
        self._open_passes -= 1
        self._recorder.progress.out_of_data = not self._open_passes
        if self._backwards > this.backwards_before:
            if not self._undecided:  # The fetch that found the end belongs to the training pass.
                self._undecided_from = None
        elif this.has_batches and (exhausted or self._forward != _NO_FORWARD):
            ledger.cross(ledger.label)
            self._pass_without_backward = (this.start, ledger.position)
            if self._forward == _EVALUATING or this not in self._undecided:
                self._settle()

    def _on_stop(self) -> None:
        self._settle()
        if self._backwards and not self._has_trained_on_a_fetch:
            self._session.note(
                "No training batch came from a prepared loader on the training thread, so the time "
                "to get one is in `other`."
            )

    def _settle(self) -> None:
        """No backward came for what is undecided, so rebook what looks like evaluation."""
        ledger = self._ledger
        if self._pass_without_backward:
            ledger.book_as_validation(*self._pass_without_backward)
        elif self._forward == _EVALUATING and self._undecided_from:
            ledger.book_as_validation(self._undecided_from, (ledger.tape, len(ledger.tape.labels)))
        else:
            return
        if self._undecided and (tape := ledger.tape).batches:
            tape.batches, tape.samples, tape.batch_bytes = self._counted_before
        self._undecided.clear()
        self._undecided_from = self._pass_without_backward = None
        self._forward = _NO_FORWARD

    def _keep_training_batches(self) -> None:
        """A loader that has never trained cuts in between a training batch and its backward."""
        if all(each.loader in self._described and not each.has_ended for each in self._undecided):
            self._credit_training(backwards=0)

    def _on_forward(self, model: torch.nn.Module) -> int:
        ledger, label = self._ledger, FORWARD
        if get_ident() == ledger.thread and not ledger.label & IN_VALIDATION:
            if is_grad_enabled() and model.training:
                self._forward = _LEARNING
                self._trained_models.add(id(model))
            elif self._undecided:
                self._forward = max(self._forward, _EVALUATING)
            elif id(model) in self._trained_models and not (model.training or is_grad_enabled()):
                label = VALIDATION  # Evaluation on data that came from no loader of ours.
                self._recorder.moved()
            if self._recorder.step_is_done and is_grad_enabled():
                self._end_step_without_fetch()
        ledger.open(label)
        return label

    def _on_backward(self) -> None:
        ledger = self._ledger
        ours = get_ident() == ledger.thread and not ledger.label & IN_VALIDATION
        if ours and self._recorder.step_is_done:
            self._end_step_without_fetch()
        ledger.open(BACKWARD)
        if ours:
            if self._forward == _NO_FORWARD and self._undecided:
                ledger.book_other_since_fetch(FORWARD)
                self._session.note(
                    "No prepared model was called directly, so `forward` is all the time between "
                    "a batch's arrival and backward."
                )
            self._credit_training()

    def _on_update(self, optimizer: int) -> None:
        ledger = self._ledger
        if get_ident() == ledger.thread and not ledger.label & IN_VALIDATION:
            if len(self._optimizers) == 1 or (
                optimizer in self._updated and not self._has_trained_on_a_fetch
            ):
                self._next_batch()
            self._updated.add(optimizer)
            if self._undecided:  # The loop called `backward` on the loss itself.
                self._credit_training()
        ledger.open(OPTIMIZER)

    def _credit_training(self, backwards: int = 1) -> None:
        self._backwards += backwards
        for this in self._undecided:
            if not this.has_trained:
                this.has_trained = self._has_trained_on_a_fetch = True
                self._ledger.tape.starts_epoch = True
                if this.loader not in self._described:
                    self._described.add(this.loader)
                    self._session.write("loader", **batches.describe_loader(this.loader))
        self._undecided.clear()
        self._undecided_from = self._pass_without_backward = None
        self._forward = _NO_FORWARD

    def _end_step_without_fetch(self) -> None:
        """Several optimizers share a batch's step, so with a loader only a fetch ends it."""
        if len(self._optimizers) == 1 or (
            not self._has_trained_on_a_fetch and self._updated == self._optimizers
        ):
            self._next_batch()

    def _next_batch(self) -> None:
        if self._recorder.step_is_done:
            self._updated.clear()
        self._recorder.next_batch()
