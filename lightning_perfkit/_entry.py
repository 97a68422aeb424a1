"""The entry point that Lightning calls for every Trainer. Off, it imports next to nothing."""

from __future__ import annotations

from typing import Any

from perfkit import settings


def callbacks() -> list[Any]:
    """The callback to add when PERFKIT asks for one.

    Lightning appends it to the user's own. It is given no arguments, so it overrides none of
    theirs when several callbacks share a run.
    """
    if not (settings.requested_by_environment() and settings.resolve().enabled):
        return []
    from lightning_perfkit import PerfKitCallback

    return [PerfKitCallback()]
