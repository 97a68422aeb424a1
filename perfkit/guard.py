"""The one place where a fault of perfkit's is kept from reaching training."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from perfkit.errors import PerfKitError, PerfKitWarning
from perfkit.text import printable

T = TypeVar("T")


def warn(message: str) -> None:
    """Warn without ever raising, even where warnings are errors."""
    text = f"perfkit: {printable(message)}"
    try:
        warnings.warn(text, PerfKitWarning, stacklevel=2)
    except PerfKitWarning:
        print(text, file=sys.stderr)


class Guard:
    """Turns a part off, with one warning, when it raises. `PERFKIT_STRICT=1` lets it raise."""

    def __init__(self) -> None:
        self.strict = os.environ.get("PERFKIT_STRICT") == "1"
        #: Until the first step, a bad setting is the user's to hear of, and stops the job.
        self.setting_up = False
        #: Why each part that is off was turned off.
        self.off: dict[str, str] = {}
        self.on_turn_off: Callable[[str, str], None] = lambda part, reason: None

    def wrap(self, part: str, function: Callable[..., T]) -> Callable[..., T | None]:
        """`function`, giving None in place of a result once `part` is off."""
        off = self.off

        def guarded(*args: Any) -> T | None:
            if off and part in off:
                return None
            try:
                return function(*args)
            except Exception as error:  # noqa: BLE001
                self.fail(part, error)
                return None

        return guarded

    def fail(self, part: str, error: Exception) -> None:
        """Also for the one place on the hot path that cannot afford `wrap`'s extra call."""
        if self.strict or (self.setting_up and isinstance(error, PerfKitError)):
            raise error
        self.turn_off(part, f"{type(error).__name__}: {error}")

    def run(self, part: str, function: Callable[..., T], *args: Any) -> T | None:
        if part in self.off:
            return None
        try:
            return function(*args)
        except Exception as error:  # noqa: BLE001
            self.fail(part, error)
            return None

    def turn_off(self, part: str, reason: str) -> None:
        if part not in self.off:
            self.off[part] = reason
            self.on_turn_off(part, reason)
            warn(f"turned off {part}; training is not affected ({reason})")
