"""What can be told of a batch and of its loader without touching the device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from perfkit.recording import locations

_DEEPEST = 4
_ARRAYS = (torch.Tensor, np.ndarray)
# Datasets of torch's and Accelerate's that only hold the user's.
_WRAPPERS = ("Subset", "ConcatDataset", "IterableDatasetShard")


def count_samples(batch: Any, depth: int = 0) -> int:
    """The first dimension of the batch's first array, or 0 if that cannot be told."""
    if isinstance(batch, _ARRAYS):
        shape = batch.shape
        return shape[0] if shape else 0
    if isinstance(batch, (list, tuple)):
        if batch and isinstance(batch[0], (str, bytes, int, float)):
            return len(batch) if isinstance(batch, list) else _first_count(batch, depth)
    elif isinstance(graphs := getattr(batch, "num_graphs", None), int):
        return graphs
    return _first_count(batch, depth)


def _first_count(batch: Any, depth: int) -> int:
    if depth < _DEEPEST:
        for child in _children(batch):
            if count := count_samples(child, depth + 1):
                return count
    return 0


def count_bytes(batch: Any, depth: int = 0) -> int:
    if isinstance(batch, torch.Tensor):
        return batch.nbytes if batch.layout == torch.strided else 0
    if depth == _DEEPEST:
        return 0
    return sum(count_bytes(child, depth + 1) for child in _children(batch))


def _children(batch: Any) -> Iterator[Any]:
    if isinstance(batch, (list, tuple)):
        return iter(batch)
    if isinstance(batch, Mapping):
        return iter(batch.values())
    return iter(getattr(batch, "__dict__", {}).values() if is_dataclass(batch) else ())


def describe_loader(loader: Any) -> dict[str, Any]:
    """The settings that advice is drawn from."""
    if not isinstance(loader, DataLoader):
        return {"class": type(loader).__name__}
    dataset: Any = loader.dataset
    while type(dataset).__name__ in _WRAPPERS:
        dataset = dataset.datasets[0] if hasattr(dataset, "datasets") else dataset.dataset
    iterable = isinstance(dataset, IterableDataset)
    sampler, collate = loader.batch_sampler, loader.collate_fn
    fetch = getattr(type(dataset), "__iter__" if iterable else "__getitem__", None)
    suspects = fetch, collate if hasattr(collate, "__code__") else type(collate).__call__
    return {
        "class": type(loader).__name__,
        "dataset": type(dataset).__name__,
        "iterable": iterable,
        "batch_size": loader.batch_size or getattr(sampler, "batch_size", None),
        "num_workers": loader.num_workers,
        "pin_memory": loader.pin_memory,
        "persistent_workers": loader.persistent_workers,
        "prefetch_factor": loader.prefetch_factor,
        # With workers, the slow line runs in another process, where no sample can see it.
        "where": " or ".join(filter(None, map(locations.definition, suspects))) or None,
    }
