"""The exposed part of DDP's all-reduce: from the last gradient to the end of backward."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from perfkit.phases import GRADIENTS
from perfkit.recording.ledger import Ledger
from perfkit.recording.part import Host, Part

# Backward passes between two checks that the same gradient is still the last.
_RELEARN_EVERY = 500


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
        relearn = self._backwards % _RELEARN_EVERY == 0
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
        self._handles: dict[int, Any] = {}
        # More than one where backward passes take turns, as a GAN's do.
        self._lasts: set[int] = set()

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        self.last = parameter
        self._ledger.mark()

    def hook_all(self, *, forget: bool) -> None:
        if forget:
            self._lasts.clear()
        for parameter in self.ddp.parameters():
            if parameter.requires_grad and id(parameter) not in self._handles:
                handle = parameter.register_post_accumulate_grad_hook(self._hook)
                self._handles[id(parameter)] = handle

    def hook_last(self) -> None:
        self._lasts.add(id(self.last))
        if len(self._handles) > len(self._lasts):
            self.unhook(keep=self._lasts)
        self.last = None

    def unhook(self, keep: Collection[int] = ()) -> None:
        for key in [key for key in self._handles if key not in keep]:
            self._handles.pop(key).remove()
