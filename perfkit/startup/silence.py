"""The line that a process prints if it ran a model and perfkit, though on, recorded nothing."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any

from perfkit.core.streams import print_or_drop

_pid: int | None = None
_has_recorded = _has_owner = _has_run_a_model = False


def explain_at_exit(*, has_owner: bool) -> None:
    """`has_owner` says that a callback was made, or something was attached to."""
    global _pid, _has_owner
    _has_owner |= has_owner
    if _pid is None and not _has_recorded and "torch" in sys.modules:
        from perfkit.core import module_calls

        _pid = os.getpid()
        module_calls.listen(_on_module_call)
        atexit.register(_explain)


def cancel() -> None:
    """A run has started, or none is wanted."""
    global _has_recorded
    _has_recorded = True
    _stop_listening()


def _on_module_call(module: Any) -> None:
    global _has_run_a_model
    _has_run_a_model = True
    _stop_listening()


def _stop_listening() -> None:
    if _pid is not None:
        from perfkit.core import module_calls

        module_calls.forget(_on_module_call)


def _explain() -> None:
    import multiprocessing

    has_failed = getattr(sys, "last_value", None) is not None  # Its traceback says why.
    is_helper = os.getpid() != _pid or multiprocessing.parent_process() is not None
    if _has_recorded or not _has_run_a_model or has_failed or is_helper:
        return
    why = (
        "no training went through what it was set up for. It records `fit` and `train`, and loops "
        "that use the attached objects"
        if _has_owner
        else "a model ran, but no `torch.optim` optimizer trained it. It records only training"
    )
    print_or_drop(sys.stderr, lambda: sys.stderr.write(f"perfkit recorded nothing: {why}.\n"))
