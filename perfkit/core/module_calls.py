"""Hearing that any torch module is called, for the short time until a training is found.

torch's global hooks would do, but `torch.compile` warns of them and traces them.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from perfkit.core import dynamo
from perfkit.core.dynamo import MODULE_CALL

Listener = Callable[[Module], object]

_listeners: list[Listener] = []


class _Announcer:
    """Stands in for the None that each call of a module looks up on its class."""

    def __get__(self, module: Any, owner: type | None = None) -> None:
        if module is None or is_dynamo_compiling():
            return
        if sys._getframe(1).f_code.co_name == "_wrapped_call_impl":
            for listener in tuple(_listeners):
                listener(module)


dynamo.never_compile(_Announcer.__get__, nor_callees=True)


def listen(listener: Listener) -> None:
    if listener not in _listeners:
        _listeners.append(listener)
    if vars(Module).get(MODULE_CALL, _Announcer) is None:
        setattr(Module, MODULE_CALL, _Announcer())


def forget(listener: Listener) -> None:
    """With the last one, `Module` is as it was."""
    if listener in _listeners:
        _listeners.remove(listener)
    if not _listeners and type(vars(Module).get(MODULE_CALL)) is _Announcer:
        setattr(Module, MODULE_CALL, None)
