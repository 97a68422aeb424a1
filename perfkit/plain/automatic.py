"""With PERFKIT set: finding the loop of a script that uses no framework, by its optimizers."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from perfkit import api, settings
from perfkit.core import dynamo, heap, hydra
from perfkit.core.guard import Guard
from perfkit.core.patches import Function, Patches
from perfkit.plain.triggers import Triggers
from perfkit.startup import watch

if TYPE_CHECKING:
    from perfkit.plain.attachment import PlainAttachment

# A loop may make an optimizer in every step, as in meta-learning. Each search of the heap for its
# model takes a tenth of a second, and each new run a second, so both are bounded.
_MOST_SEARCHES = 64
_LEAST_STEPS_OF_A_RUN = 20


class _Finder:
    def __init__(self) -> None:
        self._new: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._triggers = Triggers(self._on_training)
        self._attachment: PlainAttachment | None = None
        self._hydra_folder: str | None = None
        self._searches = 0

    def install(self) -> None:
        Patches().wrap(torch.optim.Optimizer, "__init__", self._make_optimizer)
        watch.owner_listeners.append(self._triggers.clear)

    def _make_optimizer(self, init: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        init(optimizer, *args, **kwargs)
        if not dynamo.is_tracing():
            Guard().run("finding the training loop", self._on_optimizer, optimizer)

    def _on_optimizer(self, optimizer: Any) -> None:
        if self._is_ours_to_record():
            self._new[id(optimizer)] = optimizer
            self._triggers.set()

    def _is_ours_to_record(self) -> bool:
        if self._attachment and self._attachment.is_recording:
            return True
        return api.active is None and not watch.is_claimed() and settings.requested_by_environment()

    def _on_training(self) -> None:
        optimizers = list(self._new.values())
        self._new.clear()
        if optimizers and self._is_ours_to_record():
            guard = Guard()
            with guard.setting_up():
                guard.run("finding the training loop", self._record, optimizers)

    def _record(self, optimizers: list[Any]) -> None:
        from perfkit.plain.attachment import PlainAttachment
        from perfkit.settings.sources import read_sources

        attachment = self._attachment
        if attachment and attachment.is_recording and not self._is_over(attachment):
            attachment.add(self._models_of(optimizers, attachment.models), optimizers)
            return
        if attachment:
            attachment.finish()
        elif PlainAttachment.is_any_armed():
            return
        self._attachment = attachment = PlainAttachment(self, read_sources(None, {}))
        self._hydra_folder = hydra.job_folder()
        attachment.add(self._models_of(optimizers, []), optimizers)
        attachment.start()

    def _is_over(self, attachment: PlainAttachment) -> bool:
        """As between the trials of a sweep."""
        if hydra.job_folder() != self._hydra_folder:
            return True
        has_trained = api.active is not None and api.active.step >= _LEAST_STEPS_OF_A_RUN
        return has_trained and not attachment.models and self._searches < _MOST_SEARCHES

    def _models_of(self, optimizers: list[Any], known: list[Module]) -> list[Module]:
        """The outermost modules, other than those that are known, whose parameters these train."""
        groups = (group["params"] for each in optimizers for group in each.param_groups)
        trained = {id(p) for group in groups for p in group if isinstance(p, torch.nn.Parameter)}
        trained -= {id(parameter) for model in known for parameter in model.parameters()}
        if not trained or (known and self._searches >= _MOST_SEARCHES):
            return []
        self._searches += 1
        modules = [each for each in heap.instances_of(Module) if "_modules" in vars(each)]
        inner = {id(child) for module in modules for child in module.children()}
        roots = (module for module in modules if id(module) not in inner)
        return [root for root in roots if not trained.isdisjoint(map(id, root.parameters()))]


def install() -> None:
    _Finder().install()
