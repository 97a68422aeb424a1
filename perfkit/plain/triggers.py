"""The first sign that a loop is training: a fetch, a forward with gradients, or a backward."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import dataloader, get_worker_info

from perfkit.core import dynamo, module_calls
from perfkit.core.patches import Function, Patches


class Triggers:
    """Calls `begin` once, just before the first of them, and then leaves nothing behind."""

    def __init__(self, begin: Callable[[], object]) -> None:
        self._begin = begin
        self._patches = Patches()
        #: The process and the thread that set them. None while they are not set.
        self._home: tuple[int, int] | None = None

    def set(self) -> None:
        self.clear()
        self._home = os.getpid(), threading.get_ident()
        self._wrap(torch.autograd, "backward", on_any_thread=True)
        # Another thread may only be prefetching.
        self._wrap(dataloader.DataLoader, "__iter__", on_any_thread=False)
        self._wrap(dataloader._BaseDataLoaderIter, "__next__", on_any_thread=False)
        module_calls.listen(self._on_module_call)

    def clear(self) -> None:
        self._home = None
        self._patches.undo()
        module_calls.forget(self._on_module_call)

    def fire(self, *, on_any_thread: bool) -> bool:
        """True if this call was the one."""
        if self._home is None or self._home[0] != os.getpid() or get_worker_info() is not None:
            return False
        if dynamo.is_making_a_graph() or not (
            on_any_thread or self._home[1] == threading.get_ident()
        ):
            return False
        self.clear()
        self._begin()
        return True

    def _wrap(self, owner: Any, name: str, *, on_any_thread: bool) -> None:
        def trigger(function: Function, /, *args: Any, **kwargs: Any) -> Any:
            if not dynamo.is_tracing() and self.fire(on_any_thread=on_any_thread):
                function = getattr(owner, name)  # As the run has now wrapped it.
            return function(*args, **kwargs)

        dynamo.never_compile(trigger, nor_callees=False)
        dynamo.never_compile(Triggers.fire, nor_callees=True)
        self._patches.wrap(owner, name, trigger)

    def _on_module_call(self, module: torch.nn.Module) -> None:
        if torch.is_grad_enabled() and any(each.requires_grad for each in module.parameters()):
            self.fire(on_any_thread=False)
