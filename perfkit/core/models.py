"""The wrappers around a model, and the parallelism that they stand for."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from itertools import pairwise

from torch.jit import ScriptModule
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from perfkit.core import heap, sharding

_PARALLEL_WRAPPERS = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine")
# What other wrappers call the module inside them.
_INNER_NAMES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

_CHECKPOINTING_FLAGS = ("gradient_checkpointing", "grad_checkpointing")


def unwrap_once(module: Module) -> Module | None:
    """The module inside a wrapper of DDP's, FSDP's, torch.compile's or the like, if it is one."""
    held = {**vars(module).get("_modules", {}), **vars(module)}
    is_parallel = any(cls.__name__ in _PARALLEL_WRAPPERS for cls in type(module).__mro__)
    inner = (held.get(name) for name in (("module",) if is_parallel else _INNER_NAMES))
    return next((each for each in inner if isinstance(each, Module)), None)


def layers_of(module: Module) -> list[Module]:
    """From the outermost wrapper to the user's own module."""
    layers = [module]
    while (inner := unwrap_once(layers[-1])) is not None:
        layers.append(inner)
    return layers


def is_compiled(module: Module) -> bool:
    """Whether this layer runs what is inside it as a graph."""
    return (
        isinstance(module, ScriptModule)
        or "_orig_mod" in module._modules
        or vars(module).get("_compiled_call_impl") is not None
        or hasattr(getattr(module, "forward", None), "_torchdynamo_orig_callable")
    )


def replicated(models: Sequence[Module]) -> list[DistributedDataParallel]:
    layers = (layer for model in models for layer in layers_of(model))
    return [layer for layer in layers if isinstance(layer, DistributedDataParallel)]


class Wrappers:
    """Finds a model as the loop calls it: inside any DDP and torch.compile wrappers.

    A model does not know its wrappers, and Accelerate keeps only the model.
    """

    def __init__(self) -> None:
        self._around: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()

    def add(self, candidates: Iterable[object]) -> None:
        for module in candidates:
            if isinstance(module, Module):
                for outer, inner in pairwise(layers_of(module)):
                    if isinstance(outer, DistributedDataParallel) or is_compiled(outer):
                        self._around[id(inner)] = outer

    def search_heap(self) -> None:
        """For wrappers that were made before we looked."""
        self.add(heap.instances_of(Module))

    def outermost(self, model: Module) -> Module:
        while id(model) in self._around:
            model = self._around[id(model)]
        return model


def are_whole(models: Sequence[Module]) -> bool:
    """A sharded model's optimizer has other tensors than its modules."""
    return parallelism(models) in (None, "DDP")


def parallelism(models: Sequence[Module]) -> str | None:
    return sharding.system_of(models) or ("DDP" if replicated(models) else None)


def count_parameters(model: Module, *, trainable: bool = False) -> int:
    """Of the whole model, however it is sharded."""
    return sum(
        size for size, trained in sharding.parameter_sizes(model) if trained or not trainable
    )


def recomputes(model: Module) -> bool:
    """Whether activation checkpointing is on, as transformers, timm and torch's wrapper have it."""
    return any(
        type(module).__name__ == "CheckpointWrapper"
        or any(vars(module).get(flag) is True for flag in _CHECKPOINTING_FLAGS)
        for module in model.modules()
    )
