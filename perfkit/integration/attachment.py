"""Starting and ending the run of a loop that the user writes, where no framework does."""

from __future__ import annotations

import os
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import torch

from perfkit.core import dynamo
from perfkit.core.job import Job
from perfkit.core.patches import Function, Patches
from perfkit.integration.handle import Handle
from perfkit.integration.loop import Loop
from perfkit.integration.training import Training
from perfkit.session import current
from perfkit.settings.sources import Sources


class Attachment(Handle):
    """For a loop that the user writes. Only one in a process is armed, and waits for a fetch."""

    _armed: ClassVar[Attachment | None] = None

    def __init__(self, owner: Any, sources: Sources) -> None:
        super().__init__(owner, sources)
        self._training: Training | None = None
        self._loop: Loop | None = None
        self._thread = threading.current_thread()
        self._started = self._means_to_train = False
        #: Stay for as long as the attachment is armed, and until recording starts.
        self._armed_patches = Patches()
        self._start_triggers = Patches()

    @staticmethod
    def is_any_armed() -> bool:
        return Attachment._armed is not None

    @abstractmethod
    def _watch_loaders(self) -> None:
        """Have the loaders' iterators pass through `_iterate`, by way of `_armed_patches`."""

    @abstractmethod
    def _describe_job(self) -> Job | None:
        """None if all that there was to train has been freed."""

    @abstractmethod
    def _hook_up(self, training: Training, loop: Loop) -> None:
        """Wrap the rest of the framework."""

    @abstractmethod
    def _watch_prepared(self, loop: Loop) -> None:
        """Have `loop` watch every model and optimizer that the framework has by now."""

    def _catch_up(self, *, has_loaders: bool, models: Iterable[torch.nn.Module]) -> None:
        """The framework has been given more models, optimizers or loaders."""
        if self._training and self._loop:
            self._training.guarded(self._watch_prepared)(self._loop)
        elif has_loaders:
            self._start_at_first_backward(self._owner())
        else:
            self._start_at_first_forward(models)

    def _end_run_if_between_epochs(self) -> None:
        """The script has said that a training is over. It may go on to another."""
        is_training = self._training and not self._training.is_between_epochs
        if Attachment._armed is self and not is_training:
            self._disarm(None)
            self._arm(to_train=False)

    def _arm(self, *, to_train: bool) -> None:
        """With `to_train`, take over from any other attachment, whose run is then over.

        Some libraries make an Accelerator of their own in mid-training, just to ask for the rank.
        """
        if not self._settings.enabled:
            return
        with current.lock():
            armed = Attachment._armed
            if armed not in (None, self) and not to_train:
                return
            if armed is not self:
                if armed and armed._trains_on_another_thread():
                    current.warn_of_other_thread()
                    return
                if armed:
                    armed._disarm(None)
                Attachment._armed = self
                self._thread = threading.current_thread()
                self._watch_loaders()
            self._means_to_train |= to_train

    def _trains_on_another_thread(self) -> bool:
        is_in_use = (self._started or self._means_to_train) and self._owner() is not None
        return is_in_use and current.is_other_live_thread(self._thread)

    def _disarm(self, error: BaseException | None) -> None:
        with current.lock():
            if Attachment._armed is self:
                Attachment._armed = None
            self._start_triggers.undo()
            self._armed_patches.undo()
            training, self._training, self._loop = self._training, None, None
            self._started = self._means_to_train = False
            if training:
                training.finish(error)

    def _end(self, error: BaseException | None) -> None:
        super()._end(error)
        self._disarm(error)

    def _iterate(self, loader: Any, make_iterator: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        if threading.current_thread() is self._thread:  # Another may only be prefetching.
            self._start()
        return self._loop.iterate(loader, make_iterator) if self._loop else make_iterator()

    def _start_at_first_forward(self, models: Iterable[torch.nn.Module]) -> None:
        """For a loop with no loader of ours. With no models, this takes the triggers away."""
        self._start_triggers.undo()
        if Attachment._armed is self and not self._started:
            for model in models:
                self._start_triggers.wrap_call(model, self._start_trigger_for(model))

    def _start_at_first_backward(self, owner: Any) -> None:
        """For a loop that has loaders of ours, in case its training batches come from elsewhere."""

        reference: Callable[[], Any] = weakref.ref(owner)

        def start_trigger(backward: Function, /, *args: Any, **kwargs: Any) -> Any:
            return (reference().backward if self._start() else backward)(*args, **kwargs)

        dynamo.never_compile(start_trigger, nor_callees=False)
        self._start_triggers.undo()
        if Attachment._armed is self and not self._started:
            self._start_triggers.wrap(owner, "backward", start_trigger)

    def _start_trigger_for(self, model: torch.nn.Module) -> Function:
        reference: Callable[[], Any] = weakref.ref(model)

        def start_trigger(call: Function, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled() or not self._start():
                return call(*args, **kwargs)
            return reference()._wrapped_call_impl(*args, **kwargs)

        dynamo.never_compile(start_trigger, nor_callees=False)
        return start_trigger

    def _start(self) -> bool:
        """Start on this thread. True if this call was the one to try."""
        if self._started or os.getpid() != self._pid:
            return False
        with current.lock():
            if self._started or Attachment._armed is not self:
                return False
            self._started, self._thread = True, threading.current_thread()
            self._start_triggers.undo()
            self._training = Training.begin(self._settings, self._describe_job, self._make_loop)
            if self._training is None:
                self._loop = None
            else:
                self._result = self._training.result
        return True

    def _make_loop(self, training: Training) -> None:
        self._loop = training.follow_loop()
        self._hook_up(training, self._loop)


def updates_so_far(optimizers: Iterable[Any]) -> int | None:
    """The step that optimizers such as Adam keep in their state, which a resume restores."""
    steps = []
    for optimizer in optimizers:
        state = getattr(optimizer, "state", None) or {}
        first = next(iter(state.values()), None)
        if isinstance(first, dict) and "step" in first:
            steps.append(int(first["step"]))
    return max(steps, default=None)
