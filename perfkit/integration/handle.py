"""perfkit attached to a framework's object, such as an Accelerator."""

from __future__ import annotations

import os
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from perfkit.core import locations
from perfkit.core.patches import Patches
from perfkit.session.exit_hook import as_failure
from perfkit.session.result import RunResult
from perfkit.settings import Settings
from perfkit.settings.sources import Sources
from perfkit.startup import watch

H = TypeVar("H", bound="Handle")

# By the owner's id, for as long as the owner lives.
_handles: dict[int, Any] = {}


class Handle(ABC):
    """What `attach` gives. An object has one, however often it is attached to.

    Users need only `finish`, or a `with` block, and only where the run should end before the
    process does. It does not keep its owner alive.
    """

    @classmethod
    def find(cls: type[H], owner: Any) -> H | None:
        handle: H | None = _handles.get(id(owner))
        return handle

    @classmethod
    def of(cls: type[H], owner: Any, sources: Sources) -> H:
        if handle := cls.find(owner):
            if handle._pid == os.getpid():
                handle._add_sources(sources)
                return handle
            # A forked rank starts afresh.
            sources = handle._sources.then(sources)
            handle._end(None)
        handle = cls(owner, sources)
        watch.claim(owner)
        if sources.settings.enabled:
            _handles[id(owner)] = handle
            handle._expect_training()
            handle._attach(owner)
        return handle

    def __init__(self, owner: Any, sources: Sources) -> None:
        self._owner_id = key = id(owner)
        #: Gives None once the owner has been freed.
        self._owner: Callable[[], Any] = weakref.ref(owner, lambda _: _handles.pop(key, None))
        self._sources = sources
        self._pid = os.getpid()
        #: Stay until the handle is finished.
        self._own_patches = Patches()
        self._result = RunResult()

    @property
    def report(self) -> dict[str, Any] | None:
        """The latest run's, as `perfkit.read_report` gives it. None until that run has ended."""
        return self._result.report

    def finish(self) -> None:
        """End the run, print the report and remove perfkit's hooks."""
        self._end(None)

    def __enter__(self: H) -> H:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end(as_failure(error))

    def __reduce__(self) -> tuple[Any, ...]:
        """A script may keep its handle on an object that it saves. The copy does nothing."""
        return _Detached, ()

    @property
    def _settings(self) -> Settings:
        return self._sources.settings

    @abstractmethod
    def _attach(self, owner: Any) -> None:
        """Wrap the owner, by way of `_own_patches`."""

    def _expect_training(self) -> None:
        if (owner := self._owner()) is not None:
            watch.expect_training(owner, self._settings.hang_after_s)

    def _add_sources(self, sources: Sources) -> None:
        self._sources = self._sources.then(sources)
        watch.set_hang_after(self._settings.hang_after_s)
        if not self._settings.enabled:
            self._end(None)
            watch.stand_down()

    def _end(self, error: BaseException | None) -> None:
        self._own_patches.undo()
        if _handles.get(self._owner_id) is self:
            del _handles[self._owner_id]


class _Detached(Handle):
    def __init__(self) -> None:
        super().__init__(self, Sources())

    def _attach(self, owner: Any) -> None:
        pass


def callers_in(module: str) -> Iterator[tuple[Any, str]]:
    """The `self` and the name of each of `module`'s methods that is under way on this thread."""
    for frame in locations.frames(sys._getframe(1)):
        # Reading `f_locals` keeps a frame's values alive, so other modules' frames are left alone.
        if frame.f_globals.get("__name__") == module and "self" in frame.f_locals:
            yield frame.f_locals["self"], frame.f_code.co_name
