"""One frozen, validated object, from arguments, a file or the environment."""

from importlib import import_module
from typing import TYPE_CHECKING

from perfkit.settings.environment import requested_by_environment

__all__ = ["Settings", "TraceWindow", "merge", "requested_by_environment", "resolve"]

if TYPE_CHECKING:
    from perfkit.settings.model import Settings, TraceWindow, merge
    from perfkit.settings.sources import resolve
else:
    # Every Lightning Trainer asks whether perfkit is on, and "no" must not cost pydantic's import.
    _HOMES = {"Settings": "model", "TraceWindow": "model", "merge": "model", "resolve": "sources"}

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
