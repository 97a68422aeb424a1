"""The wait for a training, from the moment that perfkit is switched on. A process has one."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from perfkit import api
from perfkit.core import address_space, locations
from perfkit.core.guard import Guard
from perfkit.startup import silence
from perfkit.startup.places import Place
from perfkit.startup.rows import as_rows
from perfkit.startup.sampler import StartupSampler

if TYPE_CHECKING:
    from perfkit.runs.startup_row import StartupRow

_sampler: StartupSampler | None = None
_covers_process = False
#: The callbacks, and the objects that were attached to, by their ids.
_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
#: Called whenever there is a new one.
owner_listeners: list[Callable[[], object]] = []


def watch_process(earlier_s: Mapping[Place, float], hang_after_s: float) -> None:
    """With PERFKIT set, as torch is imported. `earlier_s` is the time until now."""
    global _covers_process
    _covers_process = True
    _start(earlier_s, hang_after_s)


def claim(owner: Any) -> None:
    """While `owner` lives, a training in this process is its own to record, or to leave alone."""
    _owners[id(owner)] = owner
    for listener in owner_listeners:
        listener()


def is_claimed() -> bool:
    return bool(_owners)


def expect_training(owner: Any, hang_after_s: float) -> None:
    """Watch this thread until a run starts, or no owner is left."""
    claim(owner)
    if api.active is None:
        Guard().run("watching start-up", _expect, hang_after_s)


def _expect(hang_after_s: float) -> None:
    silence.explain_at_exit(has_owner=True)
    if _sampler and _sampler.is_running:
        _sampler.hang_after_s, _sampler.thread = hang_after_s, threading.get_ident()
    else:
        stop()
        _start({}, hang_after_s)


def set_hang_after(seconds: float) -> None:
    if _sampler:
        _sampler.hang_after_s = seconds


def _start(earlier_s: Mapping[Place, float], hang_after_s: float) -> None:
    global _sampler
    _sampler = StartupSampler(lambda: _covers_process or is_claimed(), hang_after_s, earlier_s)
    address_space.spare()
    _sampler.start()
    atexit.register(stop)


def stop() -> Mapping[Place, float]:
    global _sampler, _covers_process
    sampler, _sampler, _covers_process = _sampler, None, False
    atexit.unregister(stop)
    if sampler is None:
        return {}
    was_running = sampler.is_running
    sampler.stop()
    return dict(sampler.seconds) if was_running else {}


def stand_down() -> None:
    """The script has turned perfkit off, whatever PERFKIT says."""
    stop()
    silence.cancel()


def take_rows(measure_s: Callable[[], float]) -> tuple[float, list[StartupRow]]:
    """As a run starts: how long start-up took by `measure_s`, and where."""
    rest = "starting Python" if _covers_process else "before perfkit was set up"
    seconds = stop()
    silence.cancel()
    codes = (frame.f_code for frame in locations.frames(sys._getframe()))
    running = {(code.co_filename, code.co_name) for code in codes}
    whole_s = round(measure_s(), 3)
    return whole_s, as_rows(seconds, whole_s, rest, running)


def _forget_in_child() -> None:
    """A forked child has no sampling thread."""
    global _sampler, _covers_process
    _sampler, _covers_process = None, False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
