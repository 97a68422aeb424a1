"""Fabric's lifecycle, told to the backend. Every private name of Fabric's is here."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch

from lightning_perfkit._loggers import publishing_parts
from perfkit.attachment import Attachment, Handle, as_failure, callers_in, updates_so_far
from perfkit.errors import PerfKitError
from perfkit.job import Job
from perfkit.loop import Loop
from perfkit.phases import COLLECTIVES
from perfkit.recording.patches import Function
from perfkit.recording.recorder import LEDGER
from perfkit.session import Session
from perfkit.settings.sources import Config, Sources, read_sources

_NAMESPACES = ("lightning.fabric", "lightning_fabric")
_SETUPS = ("setup", "setup_module", "setup_optimizers", "setup_dataloaders")
_METHODS = {
    "h2d": ("to_device",),
    "optimizer": ("clip_gradients",),
    "checkpoint": ("save", "load", "load_raw"),
    "logging": ("log_dict",),
}
_COLLECTIVES = ("barrier", "broadcast", "all_gather", "all_reduce")
_MODULE, _OPTIMIZER, _LOADER = _KINDS = ("_FabricModule", "_FabricOptimizer", "_FabricDataLoader")


def attach(fabric: Any, config: Config = None, **settings: Any) -> Handle:
    """Record the training that runs through `fabric`. Call it before or after `launch` or `setup`.

    `settings` win over `config`, a YAML file's path or a mapping. The run starts at the first
    fetch, and ends with the function given to `launch`, at exit, or at `finish()` on the result,
    which is a context manager too. Attaching twice records one run.
    """
    if _namespace_of(fabric) is None:
        hint = "; a Trainer takes PerfKitCallback" if hasattr(fabric, "fit_loop") else ""
        raise PerfKitError(f"attach takes a Fabric, not {type(fabric).__name__}{hint}")
    return FabricAttachment.of(fabric, read_sources(config, settings))


def attach_to_caller() -> None:
    """For the entry point, which Fabric's constructor calls with no arguments."""
    for namespace in _NAMESPACES:
        for fabric, method in callers_in(f"{namespace}.fabric"):
            if method == "__init__":
                attach(fabric)


def _namespace_of(candidate: object) -> str | None:
    classes = {(cls.__module__, cls.__name__) for cls in type(candidate).__mro__}
    return next((name for name in _NAMESPACES if (f"{name}.fabric", "Fabric") in classes), None)


def _run_launched(
    fabric: Any, sources: Sources, function: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """What `launch` runs. It pickles, and so brings the settings to a process that is spawned."""
    run = partial(type(fabric)._wrap_with_setup, fabric, function, *args, **kwargs)
    if getattr(function, "__name__", None) == "_do_nothing":  # A bare `launch()`.
        return run()
    attachment = FabricAttachment.of(fabric, sources)
    try:
        result = run()
    except BaseException as error:
        attachment._disarm(as_failure(error))
        raise
    attachment._disarm(None)
    return result


class FabricAttachment(Attachment):
    def __init__(self, fabric: Any, sources: Sources) -> None:
        super().__init__(fabric, sources)
        self._fabric = fabric
        self._wrappers = import_module(f"{_namespace_of(fabric)}.wrappers")
        # A Fabric does not keep what it has set up alive, and so neither do we.
        self._set_up: dict[str, weakref.WeakValueDictionary[int, Any]] = {
            kind: weakref.WeakValueDictionary() for kind in _KINDS
        }

    def _attach(self) -> None:
        for name in _SETUPS:
            self._own_patches.wrap(self._fabric, name, self._watching_setup)
        self._follow_into_launch()
        if getattr(self._fabric, "_models_setup", 0):
            self._note(gc.get_objects())
        self._catch_up()

    def _add_sources(self, sources: Sources) -> None:
        super()._add_sources(sources)
        if self._settings.enabled:
            self._follow_into_launch()
            self._catch_up()

    def _follow_into_launch(self) -> None:
        launched = partial(_run_launched, self._fabric, self._sources)
        self._own_patches.set(self._fabric, "_wrap_with_setup", launched)

    def _watching_setup(self, setup: Function) -> Function:
        def watched(*args: Any, **kwargs: Any) -> Any:
            self._start_at_first_forward(())
            result = setup(*args, **kwargs)
            self._note(result if isinstance(result, tuple | list) else (result,))
            self._catch_up()
            return result

        return watched

    def _note(self, candidates: Iterable[Any]) -> None:
        bases = tuple(getattr(self._wrappers, kind) for kind in _KINDS)
        strategy = self._fabric.strategy
        for item in candidates:
            # Not `isinstance`, which would wake every lazy proxy on the heap.
            mro = type(item).__mro__
            for kind, base in zip(_KINDS, bases, strict=True):
                if base in mro and vars(item).get("_strategy", strategy) is strategy:
                    self._set_up[kind][id(item)] = item

    def _all(self, kind: str) -> list[Any]:
        return list(self._set_up[kind].values())

    def _models(self) -> list[torch.nn.Module]:
        """Inside Fabric's wrapper, which `training_step` and marked methods go around."""
        return [module._forward_module for module in self._all(_MODULE)]

    def _catch_up(self) -> None:
        if self._all(_OPTIMIZER) or Attachment._armed is None:
            self._arm()
        if self._session and self._loop:
            self._session.guard.run(LEDGER, self._watch_set_up, self._loop)
        elif self._all(_LOADER):
            self._start_at_first_backward(self._fabric)
        else:
            self._start_at_first_forward(self._models())

    def _watch_loaders(self) -> None:
        def make_wrapper(original: Function) -> Function:
            def __iter__(loader: Any) -> Iterator[Any]:
                return self._iterate(loader._dataloader, partial(original, loader))

            return __iter__

        self._armed_patches.wrap(getattr(self._wrappers, _LOADER), "__iter__", make_wrapper)

    def _describe_job(self) -> Job:
        fabric, strategy = self._fabric, self._fabric.strategy
        replicas = (getattr(strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas")
        return Job(
            framework="fabric",
            device=fabric.device,
            rank=fabric.global_rank,
            world_size=fabric.world_size,
            first_step=updates_so_far(self._all(_OPTIMIZER)) or 0,
            models=self._models(),
            optimizers=[wrapper.optimizer for wrapper in self._all(_OPTIMIZER)],
            ranks_per_replica=fabric.world_size // (replicas or fabric.world_size),
            user_owns_loop=True,
            ends_at_last_boundary=True,
            details={
                "strategy": type(strategy).__name__,
                "precision": str(strategy.precision.precision),
            },
            parts=lambda host: publishing_parts(host, fabric),
        )

    def _hook_up(self, session: Session, loop: Loop) -> None:
        fabric, wrap, booking = self._fabric, session.patches.wrap, session.recorder.booking
        for slot, names in _METHODS.items():
            for name in names:
                wrap(fabric, name, booking(slot))
        wrap(self._wrappers, "move_data_to_device", booking("h2d"))
        for logger in fabric.loggers:
            for name in ("log_metrics", "save"):
                wrap(logger, name, booking(f"logging/{type(logger).__name__}"))
        for callback in getattr(fabric, "_callbacks", ()):
            # Fabric counts a LightningModule among its callbacks.
            if not isinstance(callback, torch.nn.Module):
                for hook in [name for name in dir(type(callback)) if name.startswith("on_")]:
                    wrap(callback, hook, booking(f"callbacks/{type(callback).__name__}"))
        if session.world_size > 1:
            for name in _COLLECTIVES:
                wrap(fabric, name, booking(COLLECTIVES))
        loop.watch_backward(fabric, "backward")
        self._watch_set_up(loop)
        if not self._all(_OPTIMIZER):
            loop.watch_unknown_optimizers()

    def _watch_set_up(self, loop: Loop) -> None:
        for model in self._models():
            loop.watch_model(model)
        for optimizer in self._all(_OPTIMIZER):
            loop.watch_optimizer(optimizer)
