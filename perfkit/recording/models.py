"""What kind of parallelism a model is wrapped in."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from perfkit.recording.dynamo import uncompiled

# By the name of a class or its base, since importing them is slow or needs another package.
_SHARDING_CLASSES = {
    "FullyShardedDataParallel": "FSDP",
    "FSDPModule": "FSDP2",
    "DeepSpeedEngine": "DeepSpeed",
}


def replicated(models: Sequence[Module]) -> list[DistributedDataParallel]:
    return [m for m in map(uncompiled, models) if isinstance(m, DistributedDataParallel)]


class Wrappers:
    """Finds a model as the loop calls it: inside any DDP and torch.compile wrappers.

    A model does not know its wrappers, and Accelerate keeps only the model.
    """

    def __init__(self) -> None:
        self._around: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()

    def add(self, candidates: Iterable[object]) -> None:
        for module in candidates:
            while isinstance(module, Module):
                held = {**vars(module).get("_modules", {}), **vars(module)}
                is_ddp = isinstance(module, DistributedDataParallel)
                inner = held.get("module" if is_ddp else "_orig_mod")
                if inner is not None:
                    self._around[id(inner)] = module
                module = inner

    def search_heap(self) -> None:
        """For wrappers that were made before we looked. Takes about a tenth of a second."""
        everything = gc.get_objects()
        classes = {cls for cls in set(map(type, everything)) if issubclass(cls, Module)}
        self.add([item for item in everything if type(item) in classes])

    def outermost(self, model: Module) -> Module:
        while id(model) in self._around:
            model = self._around[id(model)]
        return model


def describe_models(models: Sequence[Module]) -> dict[str, Any]:
    classes = {type(module) for model in models for module in model.modules()}
    names = {base.__name__ for cls in classes for base in cls.__mro__}
    sharding = next((kind for name, kind in _SHARDING_CLASSES.items() if name in names), None)
    return {
        "parallelism": sharding or ("DDP" if replicated(models) else None),
        "parameters": sum(_count_parameters(model) for model in models),
    }


def _count_parameters(model: Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if not is_lazy(parameter))


def describe_optimizer(optimizer: Any) -> dict[str, Any]:
    """`fused` is None for an optimizer that has no such option."""
    optimizer = vars(optimizer).get("optimizer", optimizer)  # Inside Accelerate's wrapper.
    defaults = getattr(optimizer, "defaults", {})
    fused = bool(defaults["fused"]) if "fused" in defaults else None
    name = type(optimizer).__name__
    return {"class": name.removeprefix("Fabric"), "fused": fused}
