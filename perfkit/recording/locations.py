"""Finding the user's own line in a stack. Only locations are kept, never values."""

from __future__ import annotations

import functools
import os
import sysconfig
from collections.abc import Iterable, Iterator
from types import FrameType

_OURS = ("perfkit", "lightning_perfkit", "accelerate_perfkit")
# Never the line to blame. Other installed packages are, where no line of the user's is in sight.
_FRAMEWORKS = frozenset(
    ("torch", "torch_npu", "lightning", "lightning_fabric", "lightning_utilities", "accelerate")
) | {"pytorch_lightning", "numpy", *_OURS}
_OUR_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_PLUMBING_FOLDERS = (
    "<frozen ",
    sysconfig.get_paths()["stdlib"] + os.sep,
    *(os.path.join(_OUR_PARENT, package) + os.sep for package in _OURS),
)
# The demo stands in for a user's script, wherever perfkit is installed.
_DEMO_FOLDER = os.path.join(_OUR_PARENT, "perfkit", "demo") + os.sep
_LOOP_FILE = os.path.join(_OUR_PARENT, "perfkit", "loop.py")
_DEEPEST_STACK = 60

_USER, _LIBRARY, _PLUMBING = range(3)


@functools.lru_cache(maxsize=4096)
def _owner(filename: str) -> int:
    if filename.startswith(_DEMO_FOLDER):
        return _USER
    for marker in ("site-packages", "dist-packages"):
        _, found, inside = filename.rpartition(marker + os.sep)
        if found:
            return _PLUMBING if inside.partition(os.sep)[0] in _FRAMEWORKS else _LIBRARY
    generated = filename.startswith(("<string", "<eval_with_key")) or "torchinductor_" in filename
    return _PLUMBING if generated or filename.startswith(_PLUMBING_FOLDERS) else _USER


def describe(filename: str, line: int | None, function: str) -> str:
    return f"{os.path.basename(filename)}:{line} in {function}"


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From the innermost outwards."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_among(callers: Iterable[FrameType]) -> frozenset[int]:
    """The ids of the frames that `blame` could choose."""
    return frozenset(id(f) for f in callers if _owner(f.f_code.co_filename) != _PLUMBING)


def blame(frame: FrameType | None, callers: frozenset[int] | None = None) -> str | None:
    """The innermost line of the user's.

    Given `callers`, it looks no further out than they, or than a fetch: neither the call of `fit`
    nor `for batch in loader` explains anything.
    """
    chosen = None
    for candidate in frames(frame):
        if callers is not None and (id(candidate) in callers or _is_fetch(candidate)):
            break
        owner = _owner(candidate.f_code.co_filename)
        if owner == _USER:
            chosen = candidate
            break
        if owner == _LIBRARY and chosen is None:
            chosen = candidate
    if chosen is None:
        return None
    return describe(chosen.f_code.co_filename, chosen.f_lineno, chosen.f_code.co_name)


def _is_fetch(frame: FrameType) -> bool:
    return frame.f_code.co_name == "iterate" and frame.f_code.co_filename == _LOOP_FILE


def stack(frame: FrameType | None) -> list[str]:
    """Innermost first, with whole paths."""
    lines = [f"{f.f_code.co_filename}:{f.f_lineno} in {f.f_code.co_name}" for f in frames(frame)]
    return lines[:_DEEPEST_STACK]


def definition(function: object) -> str | None:
    """Where a function of the user's is defined."""
    code = getattr(function, "__code__", None)
    if code is None or _owner(code.co_filename) == _PLUMBING:
        return None
    return describe(code.co_filename, code.co_firstlineno, code.co_name)
