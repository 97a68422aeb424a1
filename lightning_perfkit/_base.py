"""A callback base class that the Trainer of either namespace accepts."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

__all__ = ["Callback"]

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    _bases = tuple(
        import_module(namespace).Callback
        for namespace in ("lightning.pytorch", "pytorch_lightning")
        if find_spec(namespace.partition(".")[0])
    )
    if not _bases:
        raise ModuleNotFoundError("lightning_perfkit needs `lightning` or `pytorch-lightning`")

    class Callback(*_bases):
        pass
