"""The calls that make the host wait for the device. CUDA's own debug mode misses some of them, and
on an NPU it gives no line, so for one step they are wrapped.

`__getitem__` is not: that would make every tensor a sequence to numpy and torch, for good.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from perfkit.core.patches import Function, Patches
from perfkit.devices import Device
from perfkit.inspection.uncompiled import hide_from_dynamo
from perfkit.runs.syncs_line import BLOCKING_COPY, READ, SYNCHRONIZE, UNPINNED_COPY

_READS = ("item", "tolist", "nonzero", "masked_select", "equal")
_CONVERSIONS = ("__bool__", "__float__", "__int__", "__index__")
_MOVES = ("to", "cpu", "cuda", "npu", "xpu", "copy_")
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

#: Makes the call, given a function that says what kind of sync it is, if any.
Caller = Callable[[Callable[[], str | None], Callable[[], Any]], Any]


def wrap(patches: Patches, device: Device, caller: Caller) -> None:
    hide_from_dynamo(_Method, _wrapped, _synchronize)
    for name in (*_READS, *_CONVERSIONS, *_MOVES):
        if hasattr(original := getattr(torch.Tensor, name, None), "__get__"):
            patches.set(torch.Tensor, name, _Method(name, original, caller))
    for owner in (device.module, device.module.Stream, device.module.Event):
        patches.wrap(owner, "synchronize", partial(_synchronize, caller))


def _synchronize(caller: Caller, synchronize: Function, /, *args: Any, **kwargs: Any) -> Any:
    return caller(lambda: SYNCHRONIZE, partial(synchronize, *args, **kwargs))


class _Method:
    """The class and its subclasses still give torch's own, which `__torch_function__` looks for."""

    def __init__(self, name: str, original: Any, caller: Caller) -> None:
        self._name, self._original, self._caller = name, original, caller

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        if type(tensor) not in _PLAIN_TENSORS:
            return self._original if tensor is None else self._original.__get__(tensor, owner)
        return partial(_wrapped, self._caller, self._name, self._original, tensor)


def _wrapped(
    caller: Caller, name: str, method: Function, tensor: Any, /, *args: Any, **kwargs: Any
) -> Any:
    kind = partial(_kind_of, name, tensor, args, kwargs)
    return caller(kind, partial(method, tensor, *args, **kwargs))


def _kind_of(name: str, tensor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if name not in _MOVES:
        return None if tensor.is_cpu or tensor.is_meta else READ
    source, target = tensor, name
    if name == "to":
        target = _device_type(kwargs.get("device", args[0] if args else None)) or tensor.device.type
    elif name == "copy_":
        source, target = (args[0] if args else None), tensor.device.type
    if type(source) not in _PLAIN_TENSORS or source.is_meta or target == "meta":
        return None
    if source.is_cpu == (target == "cpu"):
        return None
    if not kwargs.get("non_blocking", next((each for each in args if type(each) is bool), False)):
        return BLOCKING_COPY if source.is_cpu else READ
    return UNPINNED_COPY if source.is_cpu and not source.is_pinned() else None


def _device_type(place: Any) -> str | None:
    if type(place) in _PLAIN_TENSORS:
        return str(place.device.type)
    if isinstance(place, str | torch.device):
        return str(place).partition(":")[0]
    return "accelerator" if type(place) is int else None
