"""Wrapping a method of one object, with nothing put on the object itself.

Whatever is in an object's `__dict__` travels with its copies and pickles, and a bound method there
keeps the object alive. So the wrappers are kept on the class, by the id of their object.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from operator import getitem
from types import FunctionType, MethodType
from typing import Any

from torch.compiler import is_dynamo_compiling

from perfkit.core import dynamo
from perfkit.core.dynamo import MODULE_CALL

#: Called with the function that it wraps, and then with that function's arguments.
Wrapper = Callable[..., Any]

_ABSENT = object()
# Reentrant, since an object can be freed, and its wrappers removed, at any allocation.
_lock = threading.RLock()


def can_override(instance: Any, name: str) -> bool:
    """Whether the instance's class has such a method, and the instance is an ordinary one."""
    cls = type(instance)
    found = getattr(cls, name, _ABSENT)
    is_method = callable(found) or (found is None and name == MODULE_CALL)
    return is_method and bool(cls.__dictoffset__ and cls.__weakrefoffset__)


class Override:
    """One wrapper around `instance.name`, until it is removed or the instance is freed.

    Code that torch.compile traces goes round the wrapper, unless it is `traced`.
    """

    def __init__(self, instance: Any, name: str, wrapper: Wrapper, *, traced: bool) -> None:
        self._instance, self._key = weakref.ref(instance), id(instance)
        self._name, self._wrapper, self._traced = name, wrapper, traced
        self._add(instance)

    def _add(self, instance: Any) -> None:
        with _lock:
            attribute = vars(type(instance)).get(self._name)
            if type(attribute) is not _Attribute:
                attribute = _Attribute(type(instance), self._name)
            attribute.traced |= self._traced
            attribute.add(instance, self._wrapper)
        # Weakly: a class that was made inside a function may hold that function's objects.
        self._attribute = weakref.ref(attribute)

    def remove(self) -> None:
        if attribute := self._attribute():
            if self._instance() is not None:
                attribute.remove(self._key, self._wrapper)
            attribute.leave_if_unused()

    def renew(self) -> bool:
        """Wrap again if the class's attribute was set anew, as loading a cloudpickle does."""
        instance = self._instance()
        attribute = self._attribute()
        is_in_place = attribute is not None and vars(type(instance)).get(self._name) is attribute
        if is_in_place or not can_override(instance, self._name):
            return False
        self.remove()
        self._add(instance)
        return True


class _Attribute:
    """Stands in a class for one attribute, and gives what Python would have found without it.

    It is a data descriptor, so that it also sees a function that was put on the instance, as
    torch's schedulers do with `step` and `Module.compile` does with the call.
    """

    def __init__(self, cls: type, name: str) -> None:
        self.traced = False
        self._cls, self._name = cls, name
        self._own: Any = vars(cls).get(name, _ABSENT)
        #: Dynamo cannot trace a `super()` that gives None.
        self._is_none = getattr(cls, name) is None
        self._is_module_call = self._is_none and name == MODULE_CALL
        self._is_function = type(self._own) is FunctionType
        #: These three are by the instance's id. The innermost wrapper is first.
        self._wrappers: dict[int, tuple[Wrapper, ...]] = {}
        #: The wrapper of each instance that has only one.
        self._lone: dict[int, Wrapper] = {}
        self._instances: dict[int, weakref.ref[Any]] = {}
        dynamo.never_compile(_Attribute.__get__, _Attribute.__set__, nor_callees=True)

    def add(self, instance: Any, wrapper: Wrapper) -> None:
        key = id(instance)
        if key not in self._instances:
            self._instances[key] = weakref.ref(instance, partial(self._on_freed, key))
        self._set_wrappers(key, (*self._wrappers.get(key, ()), wrapper))
        type.__setattr__(self._cls, self._name, self)

    def _set_wrappers(self, key: int, wrappers: tuple[Wrapper, ...]) -> None:
        self._lone.pop(key, None)
        if len(wrappers) == 1:
            self._lone[key] = wrappers[0]
        if wrappers:
            self._wrappers[key] = wrappers
        else:
            self._wrappers.pop(key, None)
            self._instances.pop(key, None)

    def _on_freed(self, key: int, _: object, exits: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exits():  # By then this module's globals may be gone.
            self.remove(key)
            # A collection can come in mid-compilation, which fails if a class that it read changes.
            if not (self.traced or self._name == MODULE_CALL):
                self.leave_if_unused()

    def remove(self, key: int, wrapper: Wrapper | None = None) -> None:
        """One wrapper, or all of an instance's."""
        with _lock:
            kept = tuple(w for w in self._wrappers.get(key, ()) if wrapper and w is not wrapper)
            self._set_wrappers(key, kept)

    def leave_if_unused(self) -> None:
        """The class is then as it was."""
        with _lock:
            if not self._wrappers and vars(self._cls).get(self._name) is self:
                if self._own is _ABSENT:
                    type.__delattr__(self._cls, self._name)
                else:
                    type.__setattr__(self._cls, self._name, self._own)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """The usual cases come first, since a step fetches five such methods.

        `MethodType(f, x)` is `partial(f, x)`, and measured 0.5 µs less in a step's cold caches.
        """
        if not is_dynamo_compiling() and owner is self._cls:
            wrapper = self._lone.get(id(instance))
            if wrapper and self._name not in instance.__dict__:
                if self._is_module_call:  # Only `Module` itself looks at this one.
                    return MethodType(wrapper, instance._call_impl)
                if self._is_function:
                    method = MethodType(self._own, instance)
                elif self._own is _ABSENT and not self._is_none:
                    method = getattr(super(self._cls, instance), self._name)
                else:
                    return self._look_up(instance, owner)
                _set_call(wrapped := _Wrapped(), MethodType(wrapper, method))
                return wrapped
        return self._look_up(instance, owner)

    def _look_up(self, instance: Any, owner: type | None) -> Any:
        name = self._name
        is_direct = instance is not None and (owner is self._cls or self._comes_first(instance))
        if is_direct and name in instance.__dict__:
            value = instance.__dict__[name]
        elif self._is_none:
            value = None
        elif self._own is _ABSENT:
            value = getattr(super(self._cls, owner if instance is None else instance), name)
        elif hasattr(self._own, "__get__"):
            value = self._own.__get__(instance, owner)
        else:
            value = self._own
        if not is_direct:
            return value
        if is_dynamo_compiling():
            for wrapper in self._wrappers.get(id(instance), ()) if self.traced else ():
                value = partial(wrapper, value)
            return value
        for wrapper in self._wrappers.get(id(instance), ()):
            if value is None and name == MODULE_CALL:
                value = instance._call_impl
            if value is not None:
                call, value = MethodType(wrapper, value), _Wrapped()
                _set_call(value, call)
        return value

    def _comes_first(self, instance: Any) -> bool:
        """False where a subclass has the attribute too, so that `super()` has led here."""
        for cls in type(instance).__mro__:
            if self._name in cls.__dict__:
                return cls is self._cls
        return False

    def __set__(self, instance: Any, value: Any) -> None:
        while type(value) is _Wrapped:  # Someone puts back a method that they had set aside.
            value = value._function
        instance.__dict__[self._name] = value

    def __delete__(self, instance: Any) -> None:
        if instance.__dict__.pop(self._name, _ABSENT) is _ABSENT:
            raise AttributeError(self._name)

    def _plain(self) -> Any:
        """What the class would have, or inherit, without us."""
        found = (vars(cls).get(self._name, _ABSENT) for cls in self._cls.__mro__)
        plain = (each._own if type(each) is _Attribute else each for each in found)
        return next(each for each in plain if each is not _ABSENT)

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle and dill save a script's classes whole. They get the plain attribute."""
        return _pickled_as(self._plain())


class _Wrapped:
    # A function that is called through a wrapper, and is the function itself in all else. So what
    # keeps its `__func__`, as a scheduler does, or copies it, takes nothing of ours along.

    # A call goes straight to the wrapper in this slot. With an `__init__` and a `__call__` of
    # Python's, fetching and calling a wrapped method measured 1.3 µs, against 0.9 µs.
    __slots__ = ("__call__", "__weakref__")
    __call__: MethodType

    @property
    def _function(self) -> Any:
        return self.__call__.__self__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._function, name, value)

    __class__ = property(lambda self: self._function.__class__)
    __dict__ = property(lambda self: self._function.__dict__)
    __doc__ = property(lambda self: self._function.__doc__)

    def __eq__(self, other: object) -> bool:
        return bool(self._function == other)

    def __hash__(self) -> int:
        return hash(self._function)

    def __repr__(self) -> str:
        return repr(self._function)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _pickled_as(self._function)


_set_call = vars(_Wrapped)["__call__"].__set__


def _pickled_as(value: Any) -> tuple[Any, ...]:
    return getitem, ((value,), 0)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
