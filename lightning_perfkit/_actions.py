"""The actions that Lightning reports to its profiler, as phases. Their names are private to it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any, cast

from torch.compiler import is_dynamo_compiling

from perfkit.recording import dynamo
from perfkit.recording.ledger import Ledger
from perfkit.recording.patches import Function
from perfkit.recording.tape import DATA
from perfkit.session import Session

_ACTION = re.compile(r"\[(\w+)\](.*)\.(\w+)", re.DOTALL)
_PLAIN_ACTIONS = {"optimizer_step": "optimizer"}
_STRATEGY_ACTIONS = {"training_step": "forward", "batch_to_device": "h2d"}
_MODULE_ACTIONS = {
    "optimizer_step": "optimizer",
    "optimizer_zero_grad": "optimizer",
    "lr_scheduler_step": "optimizer",
    "on_before_batch_transfer": "data",
}
# A module's own hooks of these kinds are a part of the phase around them.
_NOT_CALLBACKS = re.compile(r"on_validation|on_after_batch_transfer|on_save_checkpoint")


class _Nothing:
    """Most actions are no phase. `format` is a function in C that takes anything and is falsy."""

    __enter__ = __exit__ = "".format


_NOTHING = cast(AbstractContextManager[None], _Nothing())


class _Span:
    def __init__(self, label: int, ledger: Ledger) -> None:
        self.label, self.ledger = label, ledger

    def __enter__(self) -> None:
        self.ledger.open(self.label)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.ledger.close(self.label)


class _Fetch(_Span):
    def __init__(self, ledger: Ledger, on_fetch: Callable[[], Any]) -> None:
        super().__init__(DATA, ledger)
        self.on_fetch = on_fetch

    def __enter__(self) -> None:
        self.on_fetch()
        self.ledger.open(DATA)


class Actions:
    """Listens on the Trainer's own profiler, so a profiler of the user's works as before."""

    def __init__(
        self, session: Session, trainer: Any, ours: Collection[Any], on_fetch: Callable[[], Any]
    ) -> None:
        self._ledger = session.recorder.ledger
        self._trainer = trainer
        self._ours = ours
        self._on_fetch = on_fetch
        self._spans: dict[str, AbstractContextManager[None]] = {}
        self._learn = session.guarded("Lightning's actions", self._span_for)
        self._ignored: str | None = None
        self.slots_seen: set[str] = set()
        self.has_seen_a_fetch = False

        profiler = trainer.profiler
        session.patches.wrap(profiler, "start", self._starting)
        session.patches.wrap(profiler, "stop", self._stopping)
        if type(profiler).__name__ == "PassThroughProfiler":
            session.patches.wrap(profiler, "profile", self._profiling)
        dynamo.never_compile(_Span.__enter__, _Span.__exit__, _Fetch.__enter__, nor_callees=True)

    def ignore_optimizer(self) -> None:
        """Its step holds forward, which without an action of its own would be booked to it."""
        self._ignored = "optimizer"
        self._spans.clear()

    def _span(self, action: str) -> AbstractContextManager[None]:
        span = self._spans.get(action)
        if span is None:
            span = self._spans[action] = self._learn(action) or _NOTHING
        return span

    def _starting(self, start: Function) -> Function:
        def started(*args: Any, **kwargs: Any) -> None:
            start(*args, **kwargs)
            if not is_dynamo_compiling():
                self._span(kwargs.get("action_name") or args[-1]).__enter__()

        dynamo.never_compile(started, nor_callees=True)
        return started

    def _stopping(self, stop: Function) -> Function:
        def stopped(*args: Any, **kwargs: Any) -> None:
            if not is_dynamo_compiling():
                self._span(kwargs.get("action_name") or args[-1]).__exit__(None, None, None)
            stop(*args, **kwargs)

        dynamo.never_compile(stopped, nor_callees=True)
        return stopped

    def _profiling(self, profile: Function) -> Function:
        """With no profiler to tell, this is cheaper than the generator that it stands in for."""
        spans = self._spans

        def profiled(profiler: Any, action_name: str) -> Any:
            if is_dynamo_compiling():
                return profile(profiler, action_name)
            return spans.get(action_name) or self._span(action_name)

        dynamo.never_compile(profiled, nor_callees=True)
        return profiled

    def _span_for(self, action: str) -> _Span | None:
        slot = self._slot_for(action)
        if slot is None or slot == self._ignored:
            return None
        self.slots_seen.add(slot)
        if action.endswith("train_dataloader_next"):
            self.has_seen_a_fetch = True
            return _Fetch(self._ledger, self._on_fetch)
        return _Span(self._ledger.slots.label(slot), self._ledger)

    def _slot_for(self, action: str) -> str | None:
        match = _ACTION.fullmatch(action)
        if not match:
            return _PLAIN_ACTIONS.get(action)
        kind, owner, hook = match.groups()
        if hook == "train_dataloader_next":
            return "data"
        if kind == "Strategy":
            return _STRATEGY_ACTIONS.get(hook)
        if kind == "Callback":
            for callback in self._trainer.callbacks:
                if callback.state_key == owner and _overrides(callback, hook):
                    is_ours = any(callback is own for own in self._ours)
                    return None if is_ours else f"callbacks/{type(callback).__name__}"
            return None
        module = getattr(self._trainer, "datamodule" if "Data" in kind else "lightning_module")
        if hook == "on_before_batch_transfer" and not _overrides(module, hook):
            return None
        if hook in _MODULE_ACTIONS:
            return _MODULE_ACTIONS[hook]
        if hook.startswith("on_") and not _NOT_CALLBACKS.match(hook) and _overrides(module, hook):
            return f"callbacks/{owner}"
        return None


def _overrides(instance: Any, hook: str) -> bool:
    """An empty hook that is merely inherited gets no boundary, and so costs no device event."""
    home = getattr(getattr(instance, hook, None), "__module__", None) or ""
    return not home.endswith((".callbacks.callback", ".core.hooks", ".core.module"))
