"""The time before torch is imported, when no thread may sample: only imports leave a mark."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Sequence

from perfkit.core import locations, stages
from perfkit.startup.places import OUTSIDE, Place

#: A time, a module, and the file and line that import it, or None once it has been imported.
Mark = tuple[float, str, tuple[str, int] | None]

_UNMARKED = Place("code", "before torch was imported", stages.UNSEEN)


def seconds_by_place(marks: Sequence[Mark], began_s: float, now_s: float) -> dict[Place, float]:
    """Of the time from `began_s` on. Code is known only by the import that follows it."""
    seconds: dict[Place, float] = defaultdict(float)
    importing: list[str] = []
    last_s = began_s
    for at_s, name, importer in [*marks, (now_s, "", None)]:
        seconds[_place(importing, importer)] += at_s - last_s
        last_s = at_s
        if importer:
            importing.append(name)
        elif name in importing:
            importing.remove(name)
    return seconds


def _place(importing: list[str], next_importer: tuple[str, int] | None) -> Place:
    files = [getattr(sys.modules.get(name), "__dict__", {}).get("__file__") for name in importing]
    for name, file in zip(importing, files, strict=True):
        if not isinstance(file, str) or locations.owner_of(file) != locations.USER:
            return Place("imports", name.partition(".")[0])
    if not hasattr(sys.modules.get("__main__"), "__file__"):
        return OUTSIDE  # A notebook or a prompt, which may have been idle.
    if next_importer and locations.owner_of(next_importer[0]) == locations.USER:
        return Place("code", f"{os.path.basename(next_importer[0])} before line {next_importer[1]}")
    return Place("code", os.path.basename(str(files[-1]))) if files else _UNMARKED
