"""What kind of parallelism a model is wrapped in."""

from __future__ import annotations

import gc
from collections.abc import Sequence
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


def outermost(models: Sequence[Module]) -> list[Module]:
    """Each model as the loop calls it: inside any DDP and torch.compile wrappers.

    A model does not know its wrappers, and Accelerate keeps only the model, so they are found with
    one pass over the heap, which takes some tens of milliseconds.
    """
    if not models:
        return []
    everything = gc.get_objects()
    classes = {cls for cls in set(map(type, everything)) if issubclass(cls, Module)}
    wrappers = {}
    for module in [item for item in everything if type(item) in classes]:
        held = {**vars(module).get("_modules", {}), **vars(module)}
        inner = held.get("module" if isinstance(module, DistributedDataParallel) else "_orig_mod")
        if inner is not None:
            wrappers[id(inner)] = module

    def wrapped(model: Module) -> Module:
        return wrapped(wrappers[id(model)]) if id(model) in wrappers else model

    return list(dict.fromkeys(map(wrapped, models)))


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
