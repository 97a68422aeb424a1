"""Having loader workers start by way of the probe. Every private name of the loader's is here."""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from perfkit.core.guard import Guard
from perfkit.core.patches import Function, Patches
from perfkit.monitors.workers.probe import Message, run_worker

#: Windows has no socket pair that needs no port.
IS_OFFERED = hasattr(socket, "AF_UNIX") and hasattr(socket, "MSG_DONTWAIT")
FEATURE = "looking inside loader workers"

# Where each kind of loader looks its worker loop up.
_LOOP = "_worker_loop"
_MODULES = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.stateful_dataloader")
_BUFFER_BYTES = 1 << 20
_MOST_UNREAD_STARTS = 1_000


@dataclass
class Started:
    """A loader whose workers have begun an epoch."""

    loader: Callable[[], Any]
    dataset: str
    #: By the workers' numbers.
    pids: list[int]
    #: Whether its batches are for training or for validation. None if it is some other loader.
    trains: bool | None = False


class Hold:
    """Workers start by way of the probe for as long as anyone in the process has one of these."""

    def __init__(self, on_start: Callable[[Started], object] = id) -> None:
        """`on_start` is called on the thread that started the workers."""
        if _Hook.current is None or _Hook.current.pid != os.getpid():
            _Hook.current = _Hook()
        self._hook, self.on_start = _Hook.current, on_start
        #: To be taken from the left. It begins with those that other holders have not taken.
        earlier = (replace(each) for hold in self._hook.holds for each in list(hold.starts))
        self.starts: deque[Started] = deque(earlier, maxlen=_MOST_UNREAD_STARTS)
        self._hook.holds.append(self)

    def release(self) -> None:
        """What workers send can still be received, until `close`."""
        if self in self._hook.holds:
            self._hook.holds.remove(self)
        self.on_start = id
        if not self._hook.holds and _Hook.current is self._hook:
            _Hook.current = None
            self._hook.patches.undo()

    def close(self) -> None:
        """Tell the workers' probes to stop, unless someone still has a hold."""
        self.release()
        if not self._hook.holds:
            self._hook.close()

    def receive(self) -> Iterator[Message]:
        with contextlib.suppress(OSError):  # There is none left.
            while data := self._hook.receiver.recv(_BUFFER_BYTES // 4):
                yield pickle.loads(data)


class _Hook:
    current: _Hook | None = None

    def __init__(self) -> None:
        self.pid, self._began_s = os.getpid(), time.time()
        self.holds: list[Hold] = []
        self.patches, self._guard = Patches(), Guard()
        self._modules: list[object] = []
        self._sender, self.receiver = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.close = weakref.finalize(self, _close, self.pid, self._sender, self.receiver)
        self._sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self.receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        for end in (self._sender, self.receiver):
            end.setblocking(False)
        iterator = import_module("torch.utils.data.dataloader")._BaseDataLoaderIter
        self.patches.wrap(iterator, "_reset", self._reset)
        self._replace_loops()

    def _replace_loops(self) -> None:
        for module in filter(None, map(sys.modules.get, _MODULES)):
            if module not in self._modules and (loop := getattr(module, _LOOP, None)):
                self._modules.append(module)
                self.patches.set(module, _LOOP, _ProbedLoop(loop, self._sender, self._began_s))

    def _reset(self, reset: Function, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        """It is called once the workers run, and before they get their first indices."""
        self._guard.run(FEATURE, self._note_start, iterator, loader)
        return reset(iterator, loader, *args, **kwargs)

    def _note_start(self, iterator: Any, loader: Any) -> None:
        if pids := [worker.pid for worker in getattr(iterator, "_workers", ())]:
            for hold in self.holds:
                started = Started(weakref.ref(loader), type(iterator._dataset).__name__, pids)
                hold.on_start(started)
                hold.starts.append(started)
        if self.holds:
            self._replace_loops()  # torchdata may have been imported since.


def _close(pid: int, sender: socket.socket, receiver: socket.socket) -> None:
    # Forked workers have this end too, so closing it would not tell them.
    if pid == os.getpid():
        with contextlib.suppress(OSError):
            receiver.shutdown(socket.SHUT_RD)
    sender.close()
    receiver.close()


class _ProbedLoop:
    """Stands in for a worker loop. Unlike a function or a `partial`, it pickles for `spawn`."""

    def __init__(self, loop: Function, sender: socket.socket, began_s: float) -> None:
        self._loop, self._sender, self._began_s = loop, sender, began_s
        #: multiprocessing names a process after its target.
        self.__name__ = _LOOP

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        run_worker(self._loop, self._sender, self._began_s, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        home = getattr(self._loop, "__module__", None)
        # Pickle finds a function by its name, under which it would now find this.
        is_hidden = home in _MODULES and getattr(self._loop, "__name__", None) == _LOOP
        sender = self._sender if self._sender.fileno() >= 0 else None
        return _in_new_process, (home if is_hidden else self._loop, sender, self._began_s)


def _in_new_process(loop: Function | str, sender: socket.socket | None, began_s: float) -> Function:
    found: Function = getattr(import_module(loop), _LOOP) if isinstance(loop, str) else loop
    return _ProbedLoop(found, sender, began_s) if sender else found
