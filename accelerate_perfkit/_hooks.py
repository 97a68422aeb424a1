"""Accelerate's lifecycle, told to the backend. With _methods.py, it has every private name."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, data_loader

from accelerate_perfkit._methods import book_accelerator, warn_of_changed_names
from accelerate_perfkit._trainer_hooks import inside_followed_trainer
from perfkit.integration import (
    Attachment,
    Function,
    Job,
    Loop,
    Row,
    Training,
    Wrappers,
    as_failure,
    loggers_of,
    preceded_by,
    updates_so_far,
)
from perfkit.settings.sources import Sources

_LOADERS = ("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader")
_KINDS = ("models", "optimizers", "schedulers", "dataloaders")
_PREPARERS = ("prepare", "prepare_model", "prepare_optimizer", "prepare_data_loader")


class AcceleratorAttachment(Attachment):
    def __init__(self, accelerator: Accelerator, sources: Sources) -> None:
        super().__init__(accelerator, sources)
        # Every Accelerator shares these two, and a loop may go on when its own has been freed.
        self._state, self._gradient_state = accelerator.state, accelerator.gradient_state
        self._wrappers = Wrappers()
        self._preparing = self._loaded_state = False
        self._skipped_batches = 0
        self._seen: dict[str, list[weakref.ref[Any]]] = {}

    def _attach(self, accelerator: Accelerator) -> None:
        for name in _PREPARERS:
            self._own_patches.wrap(accelerator, name, self._prepare)
        self._own_patches.wrap(accelerator, "end_training", preceded_by(self._on_end_training))
        self._own_patches.wrap(accelerator, "free_memory", preceded_by(self._on_free_memory))
        self._own_patches.wrap(accelerator, "load_state", preceded_by(self._on_load_state))
        if self._prepared("models"):
            self._wrappers.search_heap()
        self._arm(to_train=bool(self._prepared("optimizers")))
        self._on_prepared()

    def _prepared(self, kind: str) -> list[Any]:
        """`free_memory` makes the accelerator forget them, but the loop may well go on."""
        alive = [reference() for reference in self._seen.get(kind, ())]
        listed = getattr(self._owner(), f"_{kind}", ())
        return list({id(item): item for item in (*alive, *listed) if item is not None}.values())

    def _note_prepared(self) -> None:
        self._seen = {kind: list(map(weakref.ref, self._prepared(kind))) for kind in _KINDS}

    def _prepare(self, prepare: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._preparing:  # `prepare` calls the other three.
            return prepare(*args, **kwargs)
        # First, so that an earlier run's report is out before this one's model is on the device.
        if to_train := any(isinstance(arg, torch.optim.Optimizer) for arg in args):
            self._seen = {}
        self._arm(to_train=to_train)
        self._start_at_first_forward(())
        self._preparing = True
        try:
            result = prepare(*args, **kwargs)
        finally:
            self._preparing = False
        self._wrappers.add(result if isinstance(result, tuple) else (result,))
        self._on_prepared()
        return result

    def _on_prepared(self) -> None:
        self._note_prepared()
        if self._started or not inside_followed_trainer():
            self._catch_up(has_loaders=bool(self._prepared("dataloaders")), models=self._models())

    def _on_end_training(self) -> None:
        # Trackers and the process group are still there, and a `finally` may have brought us.
        self._end(as_failure(sys.exc_info()[1]))

    def _on_free_memory(self) -> None:
        """Between passes over the data, this is how a script says that one training is over."""
        self._note_prepared()
        self._end_run_if_between_epochs()

    def _on_load_state(self) -> None:
        self._loaded_state = True

    def _watch_loaders(self) -> None:
        """By class, because `skip_first_batches` makes loaders that we never get to see."""
        for name in _LOADERS:
            self._armed_patches.wrap(getattr(data_loader, name, None), "__iter__", self._iter)

    def _iter(self, original: Callable[[Any], Iterator[Any]], loader: Any) -> Iterator[Any]:
        if not self._started:
            if inside_followed_trainer():
                return original(loader)
            self._skipped_batches = _skipped_by(loader)
        return self._iterate(loader, partial(original, loader))

    def _models(self) -> list[torch.nn.Module]:
        return list(dict.fromkeys(map(self._wrappers.outermost, self._prepared("models"))))

    def _first_step(self) -> int:
        updates = updates_so_far(self._prepared("optimizers"))
        if updates is not None:
            return updates
        if self._loaded_state:
            for wrapper in self._prepared("schedulers"):
                if getattr(wrapper, "step_with_optimizer", False):
                    each = 1 if wrapper.split_batches else self._state.num_processes
                    return max(int(getattr(wrapper.scheduler, "last_epoch", 0)) // each, 0)
        return int(self._skipped_batches // self._gradient_state.num_steps)

    def _describe_job(self) -> Job:
        accelerator = self._owner()
        state = accelerator or self._state
        parallelism = getattr(self._state, "parallelism_config", None)
        return Job(
            framework="accelerate",
            device=state.device,
            rank=state.process_index,
            world_size=state.num_processes,
            first_step=self._first_step(),
            skipped_batches=self._skipped_batches,
            models=self._models(),
            optimizers=self._prepared("optimizers"),
            ranks_per_replica=getattr(parallelism, "non_data_parallel_size", 1),
            user_owns_loop=True,
            ends_at_last_boundary=True,
            details={
                "strategy": state.distributed_type.value,
                "precision": state.mixed_precision,
                "accumulation": self._gradient_state.num_steps,
            },
            loggers=loggers_of(accelerator, "trackers", _log, wandb_run_attribute="run"),
        )

    def _hook_up(self, training: Training, loop: Loop) -> None:
        accelerator = self._owner()
        book_accelerator(training, accelerator)
        lists = [accelerator is None or hasattr(accelerator, f"_{kind}") for kind in _KINDS]
        if not all(lists) or not all(hasattr(data_loader, name) for name in _LOADERS):
            warn_of_changed_names(training)
        for scheduler in self._prepared("schedulers"):
            training.book(scheduler, "optimizer", "step")
        loop.watch_backward(accelerator, "backward")
        self._watch_prepared(loop)
        if not self._prepared("optimizers"):
            loop.watch_unknown_optimizers()

    def _watch_prepared(self, loop: Loop) -> None:
        gradient_state = self._gradient_state
        for model in self._models():
            loop.watch_model(model)
        for optimizer in self._prepared("optimizers"):
            loop.watch_optimizer(optimizer, lambda: gradient_state.sync_gradients)


def _log(tracker: Any, row: Row, step: int) -> None:
    tracker.log(row, step=step)


def _skipped_by(loader: Any) -> int:
    """The batches that `skip_first_batches` was asked to skip."""
    holders = (loader, getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None))
    return max(int(getattr(holder, "skip_batches", 0)) for holder in holders)
