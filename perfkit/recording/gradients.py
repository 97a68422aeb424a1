"""The exposed part of DDP's all-reduce: from the last gradient to the end of backward."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from perfkit.phases import GRADIENTS
from perfkit.recording.ledger import Ledger
from perfkit.recording.part import Host, Part

# Backward passes between two checks that the same gradient is still the last. A check hooks every
# parameter, so they come more rarely the more there are, and a step's share of them does not grow.
_LEAST_RELEARN_EVERY = 500
_BACKWARDS_A_PARAMETER = 10


class GradientWatch(Part):
    """A hook on every parameter costs too much, so it learns the last one and hooks only that.

    DDP's communication hook is no substitute: a model can have only one, and registering it
    changes the weights in their last bits.
    """

    name = "all-reduce timing"

    def __init__(self, host: Host, ledger: Ledger, models: Sequence[DistributedDataParallel]):
        self._ledger = ledger
        self._label = ledger.slots.label(GRADIENTS)
        self._models = [_Model(host, ledger, model) for model in models]
        self._backwards = 0
        tensors = sum(p.requires_grad for model in models for p in model.parameters())
        self._relearn_every = max(_LEAST_RELEARN_EVERY, _BACKWARDS_A_PARAMETER * tensors)

    def begin(self, step: int) -> None:
        for model in self._models:
            model.hook_all(forget=True)

    def after_backward(self, always_reduces: bool = False) -> None:
        """On the training thread, just before `backward` is closed."""
        self._backwards += 1
        fired = [model for model in self._models if model.last is not None]
        reduced = any(always_reduces or model.ddp.require_backward_grad_sync for model in fired)
        self._ledger.book_since_mark(self._label if reduced else None)
        for model in fired:
            model.hook_last()
        relearn = self._backwards % self._relearn_every == 0
        if relearn or not fired:
            for model in self._models:
                model.hook_all(forget=relearn)

    def release(self) -> None:
        for model in self._models:
            model.unhook()


class _Model:
    def __init__(self, host: Host, ledger: Ledger, ddp: DistributedDataParallel) -> None:
        self.ddp = ddp
        #: The last hooked parameter to get its gradient in this backward pass.
        self.last: torch.Tensor | None = None
        self._ledger = ledger
        self._hook = host.guarded(GradientWatch.name, self._on_gradient)
        #: Both by the parameter's id. There is more than one last parameter where backward passes
        #: take turns, as a GAN's do.
        self._on_lasts: dict[int, Any] = {}
        self._probes: dict[int, tuple[torch.Tensor, Any]] = {}

    def _on_gradient(self, parameter: torch.Tensor, _: object = None) -> None:
        self.last = parameter
        self._ledger.mark()

    def hook_all(self, *, forget: bool) -> None:
        """With plain tensor hooks. A post-accumulate hook cannot be removed wholly: what stays of
        it takes the GIL once for its parameter in every backward."""
        if forget:
            self.unhook()
        for parameter in self.ddp.parameters():
            key = id(parameter)
            if parameter.requires_grad and key not in self._probes and key not in self._on_lasts:
                handle = parameter.register_hook(partial(self._hook, parameter))
                self._probes[key] = parameter, handle

    def hook_last(self) -> None:
        last, self.last = self.last, None
        if last is not None and id(last) not in self._on_lasts:
            self._on_lasts[id(last)] = last.register_post_accumulate_grad_hook(self._hook)
        self._remove_probes()

    def unhook(self) -> None:
        self._remove_probes()
        while self._on_lasts:
            self._on_lasts.popitem()[1].remove()

    def _remove_probes(self) -> None:
        while self._probes:
            parameter, handle = self._probes.popitem()[1]
            handle.remove()
            if not parameter._backward_hooks:
                parameter._backward_hooks = None  # Even an empty dictionary would be called.
