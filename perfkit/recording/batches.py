"""What can be told of a batch and of its loader without touching the device.

Nor does it run the batch's own code: reading a value may augment it, and so draw random numbers.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from inspect import getattr_static
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from perfkit.core import locations
from perfkit.runs.lines import LoaderLine

Shape = tuple[int, ...]

DEEPEST = 4
_SCALARS = (str, bytes, int, float)
_PLAIN_CONTAINERS = (dict, list, tuple)
# Datasets of torch's and Accelerate's that only hold the user's.
_WRAPPERS = ("Subset", "ConcatDataset", "IterableDatasetShard")


def first_shape(batch: Any, depth: int = 0) -> Shape:
    """That of the batch's first array that has rows. It is empty if there is none."""
    kind = type(batch)
    if kind is torch.Tensor or kind is np.ndarray:
        shape = batch.shape
    elif issubclass(kind, torch.Tensor):
        with torch._C.DisableTorchFunctionSubclass():
            shape = batch.shape
    elif issubclass(kind, np.ndarray):
        shape = batch.shape
    elif issubclass(kind, list) and issubclass(type(next(list.__iter__(batch), None)), _SCALARS):
        return (list.__len__(batch),)
    elif kind not in _PLAIN_CONTAINERS and (graphs := _count_graphs(batch)):
        return (graphs, *_first_childs_shape(batch, depth))
    else:
        return _first_childs_shape(batch, depth)
    return shape  # type: ignore[no-any-return]


def is_list_of_scalars(batch: Any) -> bool:
    return issubclass(type(batch), list) and issubclass(
        type(next(list.__iter__(batch), None)), _SCALARS
    )


def _count_graphs(batch: Any) -> int:
    """The first dimension of a batch of graphs is their nodes."""
    is_pyg = any(cls.__module__.startswith("torch_geometric.") for cls in type(batch).__mro__)
    graphs = (getattr if is_pyg else getattr_static)(batch, "num_graphs", None)
    return graphs if type(graphs) is int else 0


def _first_childs_shape(batch: Any, depth: int) -> Shape:
    if depth < DEEPEST:
        for child in children(batch):
            if (shape := first_shape(child, depth + 1)) and shape[0]:
                return shape
    return ()


def tensors_in(batch: Any, depth: int = 0) -> list[torch.Tensor]:
    """Without subclasses, even whose shape may be read by code of the user's."""
    if issubclass(type(batch), torch.Tensor):
        return [batch] if type(batch) is torch.Tensor and not batch.is_nested else []
    if depth == DEEPEST or is_list_of_scalars(batch):
        return []
    return [tensor for child in children(batch) for tensor in tensors_in(child, depth + 1)]


def count_bytes(batch: Any, depth: int = 0) -> int:
    if issubclass(type(batch), torch.Tensor):
        with torch._C.DisableTorchFunctionSubclass():
            return int(batch.nbytes) if batch.layout == torch.strided else 0
    if depth == DEEPEST:
        return 0
    return sum(count_bytes(child, depth + 1) for child in children(batch))


def stored_fields(batch: Any) -> dict[Any, Any] | None:
    """Those of a dictionary or a dataclass, past any method that a subclass overrides."""
    kind = type(batch)
    if kind is dict:
        return cast(dict[Any, Any], batch)
    if issubclass(kind, dict):
        return dict(dict.items(batch))
    if issubclass(kind, tuple) and type(names := getattr_static(kind, "_fields", None)) is tuple:
        return dict(zip(names, tuple.__iter__(batch), strict=False))
    return vars(batch) if kind.__dictoffset__ and is_dataclass(kind) else None


def children(batch: Any) -> Iterable[Any]:
    """What a container has stored, past any method that a subclass overrides."""
    kind = type(batch)
    if issubclass(kind, dict):
        return cast(Iterable[Any], dict.values(batch))
    if issubclass(kind, list):
        return list.__iter__(batch)
    if issubclass(kind, tuple):
        return tuple.__iter__(batch)
    if not kind.__dictoffset__:
        return ()
    if is_dataclass(kind):
        return list(vars(batch).values())
    if issubclass(kind, Mapping):  # Such as a UserDict. Its other attributes may be anything.
        return [value for value in vars(batch).values() if issubclass(type(value), dict)]
    return ()


def describe_loader(loader: Any) -> LoaderLine:
    """The settings that advice is drawn from."""
    if not isinstance(loader, DataLoader):
        return {"kind": "loader", "class": type(loader).__name__}
    dataset: Any = loader.dataset
    while type(dataset).__name__ in _WRAPPERS:
        dataset = dataset.datasets[0] if hasattr(dataset, "datasets") else dataset.dataset
    iterable = isinstance(dataset, IterableDataset)
    sampler, collate = loader.batch_sampler, loader.collate_fn
    fetch = getattr(type(dataset), "__iter__" if iterable else "__getitem__", None)
    suspects = fetch, collate if hasattr(collate, "__code__") else type(collate).__call__
    return {
        "kind": "loader",
        "class": type(loader).__name__,
        "dataset": type(dataset).__name__,
        "iterable": iterable,
        "batch_size": loader.batch_size or getattr(sampler, "batch_size", None),
        "num_workers": loader.num_workers,
        "pin_memory": loader.pin_memory,
        "persistent_workers": loader.persistent_workers,
        "prefetch_factor": loader.prefetch_factor,
        # For a finding that has no samples to go by.
        "where": " or ".join(filter(None, map(locations.definition, suspects))) or None,
    }
