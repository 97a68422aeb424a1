"""Accelerate's lifecycle, told to the backend. With _methods.py, it has every private name."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, data_loader

from accelerate_perfkit._methods import book_accelerator, warn_of_changed_names
from accelerate_perfkit._trackers import publishing_parts
from accelerate_perfkit._trainer_hooks import inside_followed_trainer
from perfkit.attachment import Attachment, as_failure, updates_so_far
from perfkit.job import Job
from perfkit.loop import Loop
from perfkit.recording.models import Wrappers
from perfkit.recording.patches import Function
from perfkit.recording.recorder import LEDGER
from perfkit.session import Session
from perfkit.settings.sources import Sources

_LOADERS = ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader")
_KINDS = ("models", "optimizers", "schedulers", "dataloaders")
_PREPARERS = ("prepare", "prepare_model", "prepare_optimizer", "prepare_data_loader")


class AcceleratorAttachment(Attachment):
    def __init__(self, accelerator: Accelerator, sources: Sources) -> None:
        super().__init__(accelerator, sources)
        self._accelerator = accelerator
        self._wrappers = Wrappers()
        self._preparing = self._loaded_state = False
        self._skipped_batches = 0
        self._forgotten: dict[str, list[weakref.ref[Any]]] = {}

    def _attach(self) -> None:
        accelerator = self._accelerator
        for name in _PREPARERS:
            self._own_patches.wrap(accelerator, name, self._watching_prepare)
        self._own_patches.wrap(accelerator, "end_training", self._ending_first)
        self._own_patches.wrap(accelerator, "free_memory", self._disarming_first)
        self._own_patches.wrap(accelerator, "load_state", self._noting_load)
        if self._prepared("models"):
            self._wrappers.search_heap()
        # Some libraries make an Accelerator of their own in mid-training, just to ask for the rank.
        if self._prepared("optimizers") or Attachment._armed is None:
            self._arm()
        self._catch_up()

    def _prepared(self, kind: str) -> list[Any]:
        """`free_memory` makes the accelerator forget them, but the loop may well go on."""
        alive = [reference() for reference in self._forgotten.get(kind, ())]
        listed = getattr(self._accelerator, f"_{kind}", ())
        return list({id(item): item for item in (*alive, *listed) if item is not None}.values())

    def _watching_prepare(self, prepare: Function) -> Function:
        def watched(*args: Any, **kwargs: Any) -> Any:
            # First, so that an earlier run lets go of its model before this one's is on the device.
            if Attachment._armed is None or any(isinstance(a, torch.optim.Optimizer) for a in args):
                self._arm()
                self._forgotten = {}
            if self._preparing:  # `prepare` calls the other three.
                return prepare(*args, **kwargs)
            self._start_at_first_forward(())
            self._preparing = True
            try:
                result = prepare(*args, **kwargs)
            finally:
                self._preparing = False
            self._wrappers.add(result if isinstance(result, tuple) else (result,))
            self._catch_up()
            return result

        return watched

    def _catch_up(self) -> None:
        if self._session and self._loop:
            self._session.guard.run(LEDGER, self._watch_prepared, self._loop)
        elif inside_followed_trainer():
            return
        elif self._prepared("dataloaders"):
            self._start_at_first_backward(self._accelerator)
        else:
            self._start_at_first_forward(self._models())

    def _ending_first(self, end_training: Function) -> Function:
        def end(*args: Any, **kwargs: Any) -> Any:
            # Trackers and the process group are still there, and a `finally` may have brought us.
            self._end(as_failure(sys.exc_info()[1]))
            return end_training(*args, **kwargs)

        return end

    def _disarming_first(self, free_memory: Function) -> Function:
        def free(*args: Any, **kwargs: Any) -> Any:
            self._forgotten = {
                kind: list(map(weakref.ref, self._prepared(kind))) for kind in _KINDS
            }
            # A run holds on to its model, so it ends here, unless an epoch is under way.
            if Attachment._armed is self and (
                not self._session or self._session.recorder.progress.out_of_data
            ):
                self._disarm(None)
                self._arm()
            return free_memory(*args, **kwargs)

        return free

    def _noting_load(self, load_state: Function) -> Function:
        def load(*args: Any, **kwargs: Any) -> Any:
            self._loaded_state = True
            return load_state(*args, **kwargs)

        return load

    def _watch_loaders(self) -> None:
        """By class, because `skip_first_batches` makes loaders that we never get to see."""

        def make_wrapper(original: Function) -> Function:
            def __iter__(loader: Any) -> Iterator[Any]:
                if not self._started:
                    if inside_followed_trainer():
                        return original(loader)  # type: ignore[no-any-return]
                    self._skipped_batches = _skipped_by(loader)
                return self._iterate(loader, partial(original, loader))

            return __iter__

        for name in _LOADERS:
            self._armed_patches.wrap(getattr(data_loader, name, None), "__iter__", make_wrapper)

    def _models(self) -> list[torch.nn.Module]:
        return list(dict.fromkeys(map(self._wrappers.outermost, self._prepared("models"))))

    def _first_step(self) -> int:
        updates = updates_so_far(self._prepared("optimizers"))
        if updates is not None:
            return updates
        if self._loaded_state:
            for wrapper in self._prepared("schedulers"):
                if getattr(wrapper, "step_with_optimizer", False):
                    each = 1 if wrapper.split_batches else self._accelerator.num_processes
                    return max(int(getattr(wrapper.scheduler, "last_epoch", 0)) // each, 0)
        return int(self._skipped_batches // self._accelerator.gradient_accumulation_steps)

    def _describe_job(self) -> Job:
        accelerator = self._accelerator
        parallelism = getattr(accelerator.state, "parallelism_config", None)
        return Job(
            framework="accelerate",
            device=accelerator.device,
            rank=accelerator.process_index,
            world_size=accelerator.num_processes,
            first_step=self._first_step(),
            models=self._models(),
            optimizers=self._prepared("optimizers"),
            ranks_per_replica=getattr(parallelism, "non_data_parallel_size", 1),
            user_owns_loop=True,
            ends_at_last_boundary=True,
            details={
                "strategy": accelerator.distributed_type.value,
                "precision": accelerator.mixed_precision,
                "accumulation": accelerator.gradient_accumulation_steps,
            },
            parts=lambda host: publishing_parts(host, accelerator),
        )

    def _hook_up(self, session: Session, loop: Loop) -> None:
        accelerator = self._accelerator
        book_accelerator(session, accelerator)
        lists = [hasattr(accelerator, f"_{kind}") for kind in _KINDS]
        if not all(lists) or not all(hasattr(data_loader, name) for name in _LOADERS):
            warn_of_changed_names(session)
        for scheduler in self._prepared("schedulers"):
            session.patches.wrap(scheduler, "step", session.recorder.booking("optimizer"))
        loop.watch_backward(accelerator, "backward")
        self._watch_prepared(loop, session.models)
        if not self._prepared("optimizers"):
            loop.watch_unknown_optimizers()

    def _watch_prepared(self, loop: Loop, models: Sequence[torch.nn.Module] = ()) -> None:
        gradient_state = self._accelerator.gradient_state
        for model in models or self._models():
            loop.watch_model(model)
        for optimizer in self._prepared("optimizers"):
            loop.watch_optimizer(optimizer, lambda: gradient_state.sync_gradients)


def _skipped_by(loader: Any) -> int:
    """The batches that `skip_first_batches` was asked to skip."""
    holders = (loader, getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None))
    return max(int(getattr(holder, "skip_batches", 0)) for holder in holders)
