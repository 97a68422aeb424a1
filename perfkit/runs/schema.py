"""The fields that a reader may count on in each kind of line."""

from __future__ import annotations

from typing import Any

_NUMBER = (int, float)
# More steps than any line holds; a damaged count must not be taken as a size to allocate.
_MOST_STEPS_IN_A_LINE = 1_000_000

_REQUIRED: dict[str, dict[str, type | tuple[type, ...]]] = {
    "header": {"format": int, "world_size": int, "settings": dict, "environment": dict},
    "steps": {"clock": str, "first_step": int, "n": int, "us": dict, "facts": dict},
    "tail": {"clock": str, "us": dict},
    "timers": {"timers": dict},
    "counts": {"name": str, "steps": list, "values": list, "in_validation": _NUMBER},
    "memory": {"steps": list, "bytes": dict},
    "stacks": {"rows": list},
    "stuck": {"spell": int, "step": int, "phase": str, "idle_s": _NUMBER, "step_s": _NUMBER},
    "moved": {"spell": int},
    "collectives": {"inside": dict},
    "compile": {"step": int},
    "load": {"seconds": _NUMBER, "host_available_bytes": int},
    "note": {"message": str},
    "off": {"part": str, "reason": str},
    "dropped": {"what": str, "count": int},
    "end": {"status": str},
}


def is_whole(line: dict[str, Any]) -> bool:
    """Whether a line has the fields of its kind. Kinds that are not listed here pass."""
    kind = line.get("kind")
    if not isinstance(kind, str):
        return False
    required = _REQUIRED.get(kind, {})
    if not all(isinstance(line.get(name), types) for name, types in required.items()):
        return False
    return kind != "steps" or 0 < line["n"] <= _MOST_STEPS_IN_A_LINE
