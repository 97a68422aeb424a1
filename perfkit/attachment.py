"""perfkit attached to a framework's object, such as an Accelerator."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, TypeVar

import torch

from perfkit import session
from perfkit.guard import Guard
from perfkit.job import Job
from perfkit.loop import Loop
from perfkit.recording import dynamo, locations
from perfkit.recording.patches import Function, Patches, wrap_call
from perfkit.session import Session
from perfkit.settings import Settings
from perfkit.settings.sources import Sources

H = TypeVar("H", bound="Handle")

# By the owner's id. The owner keeps its handle alive, through the wrappers.
_handles: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Handle(ABC):
    """What `attach` gives. An object has one, however often it is attached to.

    Users need only `finish`, or a `with` block, and only where the run should end before the
    process does.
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
        if sources.settings.enabled:
            _handles[id(owner)] = handle
            handle._attach()
        return handle

    def __init__(self, owner: Any, sources: Sources) -> None:
        self._owner_id = id(owner)
        self._sources = sources
        self._pid = os.getpid()
        #: Stay until the handle is finished.
        self._own_patches = Patches()

    def finish(self) -> None:
        """End the run, print the report and remove perfkit's hooks."""
        self._end(None)

    def __enter__(self: H) -> H:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end(as_failure(error))

    @property
    def _settings(self) -> Settings:
        return self._sources.settings

    @abstractmethod
    def _attach(self) -> None:
        """Wrap the owner, by way of `_own_patches`."""

    def _add_sources(self, sources: Sources) -> None:
        self._sources = self._sources.then(sources)
        if not self._settings.enabled:
            self._end(None)

    def _end(self, error: BaseException | None) -> None:
        self._own_patches.undo()
        if _handles.get(self._owner_id) is self:
            del _handles[self._owner_id]


class Attachment(Handle):
    """For a loop that the user writes. Only one in a process is armed, and waits for a fetch."""

    _armed: ClassVar[Attachment | None] = None

    def __init__(self, owner: Any, sources: Sources) -> None:
        super().__init__(owner, sources)
        self._session: Session | None = None
        self._loop: Loop | None = None
        self._thread = threading.get_ident()
        self._started = False
        #: Stay for as long as the attachment is armed, and until recording starts.
        self._armed_patches = Patches()
        self._tripwires = Patches()

    @abstractmethod
    def _watch_loaders(self) -> None:
        """Have the loaders' iterators pass through `_iterate`, by way of `_armed_patches`."""

    @abstractmethod
    def _describe_job(self) -> Job: ...

    @abstractmethod
    def _hook_up(self, session: Session, loop: Loop) -> None:
        """Wrap the rest of the framework, by way of `session.patches`."""

    def _arm(self) -> None:
        """Take over from any other attachment, whose run is then over."""
        if Attachment._armed is self or not self._settings.enabled:
            return
        if Attachment._armed:
            Attachment._armed._disarm(None)
        Attachment._armed = self
        self._thread = threading.get_ident()
        self._watch_loaders()

    def _disarm(self, error: BaseException | None) -> None:
        if Attachment._armed is self:
            Attachment._armed = None
        self._tripwires.undo()
        self._armed_patches.undo()
        run, self._session, self._loop, self._started = self._session, None, None, False
        if run:
            run.finish(error)

    def _end(self, error: BaseException | None) -> None:
        self._disarm(error)
        super()._end(error)

    def _iterate(self, loader: Any, make_iterator: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        self._start()
        return self._loop.iterate(loader, make_iterator) if self._loop else make_iterator()

    def _start_at_first_forward(self, models: Iterable[torch.nn.Module]) -> None:
        """For a loop with no loader of ours. With no models, this takes the tripwires away."""
        self._tripwires.undo()
        if Attachment._armed is self and not self._started:
            for model in models:
                wrap_call(self._tripwires, model, self._tripwire_for(model))

    def _start_at_first_backward(self, owner: Any) -> None:
        """For a loop that has loaders of ours, in case its training batches come from elsewhere."""

        def make_wrapper(backward: Function) -> Function:
            def tripwire(*args: Any, **kwargs: Any) -> Any:
                if dynamo.is_tracing() or not self._start():
                    return backward(*args, **kwargs)
                return owner.backward(*(arg for arg in args if arg is not owner), **kwargs)

            return tripwire

        self._tripwires.undo()
        if Attachment._armed is self and not self._started:
            self._tripwires.wrap(owner, "backward", make_wrapper)

    def _tripwire_for(self, model: torch.nn.Module) -> Callable[[Function], Function]:
        def make_wrapper(call: Function) -> Function:
            def tripwire(*args: Any, **kwargs: Any) -> Any:
                if dynamo.is_tracing() or not torch.is_grad_enabled() or not self._start():
                    return call(*args, **kwargs)
                return model._wrapped_call_impl(*args, **kwargs)

            dynamo.never_compile(tripwire, nor_callees=False)
            return tripwire

        return make_wrapper

    def _start(self) -> bool:
        """True if this call was the one to try."""
        elsewhere = os.getpid() != self._pid or threading.get_ident() != self._thread
        if self._started or elsewhere or Attachment._armed is not self:
            return False
        self._started = True
        self._tripwires.undo()
        if job := Guard().run("recording", self._describe_job):
            self._session = session.begin(self._settings, job, self._make_loop)
        if self._session is None:
            self._loop = None
        return True

    def _make_loop(self, run: Session) -> None:
        self._loop = Loop(run)
        self._hook_up(run, self._loop)


def as_failure(error: BaseException | None) -> BaseException | None:
    """`sys.exit(0)` is a way to finish."""
    return None if isinstance(error, SystemExit) and not error.code else error


def callers_in(module: str) -> Iterator[tuple[Any, str]]:
    """The `self` and the name of each of `module`'s methods that is under way on this thread."""
    for frame in locations.frames(sys._getframe(1)):
        # Reading `f_locals` keeps a frame's values alive, so other modules' frames are left alone.
        if frame.f_globals.get("__name__") == module and "self" in frame.f_locals:
            yield frame.f_locals["self"], frame.f_code.co_name


def updates_so_far(optimizers: Iterable[Any]) -> int | None:
    """The step that optimizers such as Adam keep in their state, which a resume restores."""
    steps = []
    for optimizer in optimizers:
        state = getattr(optimizer, "state", None) or {}
        first = next(iter(state.values()), None)
        if isinstance(first, dict) and "step" in first:
            steps.append(int(first["step"]))
    return max(steps, default=None)
