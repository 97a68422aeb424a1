"""Wrapping other people's functions in a way that can be undone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from perfkit.core import dynamo
from perfkit.core.dynamo import MODULE_CALL
from perfkit.core.overrides import Override, Wrapper, can_override

Function = Callable[..., Any]

_ABSENT = object()


class Patches:
    """Keeps no wrapped instance alive, so a wrapper must not refer to its instance either."""

    def __init__(self) -> None:
        self._overrides: list[Override] = []
        self._replaced: list[tuple[Any, str, Any, Any]] = []

    def wrap(self, owner: Any, name: str, wrapper: Wrapper, *, traced: bool = False) -> bool:
        """Make `owner.name(...)` call `wrapper(original, ...)`. False if there is no such function.

        `owner` is a Python module, a class, or one instance, whose `original` is then bound. Code
        that torch.compile traces goes round an instance's wrapper, unless that is `traced`.
        """
        if not issubclass(type(owner), type | ModuleType):
            if found := can_override(owner, name):
                self._overrides.append(Override(owner, name, wrapper, traced=traced))
            return found
        original = getattr(owner, name, None)
        if not callable(original):
            return False

        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        dynamo.never_compile(patched, nor_callees=False)
        self.set(owner, name, functools.wraps(original)(patched))
        return True

    def wrap_call(self, module: Any, wrapper: Wrapper) -> None:
        """Wrap each call of a torch module, its hooks included, and leave it on the fast path."""
        self.wrap(module, MODULE_CALL, wrapper)

    def set(self, owner: Any, name: str, value: Any) -> None:
        """For a library's module or class, or an object of ours. Never for one of the user's."""
        self._replaced.append((owner, name, vars(owner).get(name, _ABSENT), value))
        setattr(owner, name, value)

    def renew(self) -> bool:
        """Wrap again the instances whose classes have been changed since. True if there was one."""
        return sum(override.renew() for override in self._overrides) > 0

    def undo(self) -> None:
        """Put back each original, unless someone else has since replaced ours."""
        while self._overrides:
            self._overrides.pop().remove()
        while self._replaced:
            owner, name, original, ours = self._replaced.pop()
            if vars(owner).get(name, _ABSENT) is not ours:
                continue
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def preceded_by(ours: Callable[[], Any]) -> Wrapper:
    def wrapper(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        ours()
        return function(*args, **kwargs)

    return wrapper


def followed_by(ours: Callable[[Any], Any]) -> Wrapper:
    """`ours` is given the result."""

    def wrapper(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        ours(result)
        return result

    return wrapper
