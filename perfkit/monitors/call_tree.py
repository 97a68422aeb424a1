"""Whole stacks, kept as a tree that numbers each distinct one. Only names are kept, no source."""

from __future__ import annotations

import dis
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import TYPE_CHECKING

from perfkit.core import locations
from perfkit.core.locations import Frame, Position

if TYPE_CHECKING:
    from perfkit.runs.fields import CallNode

# Beyond this, which takes generated code or deep recursion, a new stack counts for its caller.
_MOST_NODES = 5_000
_MOST_PLACES = 10_000
_MODULE_FILE = "torch/nn/modules/module.py"
_MODULE_CALLS = ("_wrapped_call_impl", "_call_impl", "inner")
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")

# The file, the function's first line, the instruction, and whether the frame is the innermost.
_Place = tuple[str, int, int, bool]
_UNKNOWN = Frame("?", 0, "?", "", locations.PLUMBING)


class FrameNames:
    def __init__(self) -> None:
        #: None for a frame that only passes the call on.
        self._frames: dict[_Place, Frame | None] = {}

    def of(self, positions: Sequence[Position]) -> tuple[Frame, ...]:
        """The positions are innermost first, and the frames outermost first."""
        depths = reversed(range(len(positions)))
        frames = (self._frame_at(positions[depth], is_innermost=not depth) for depth in depths)
        return tuple(filter(None, frames))

    def _frame_at(self, position: Position, *, is_innermost: bool) -> Frame | None:
        code, offset, _ = position
        place = code.co_filename, code.co_firstlineno, offset, is_innermost
        frame = self._frames.get(place, _UNKNOWN)
        if frame is _UNKNOWN and len(self._frames) < _MOST_PLACES:
            frame = self._frames[place] = _describe(position, is_innermost)
        return frame


class CallTree:
    def __init__(self) -> None:
        self._names = FrameNames()
        self._numbers: dict[tuple[int | None, Frame], int] = {}
        self._unwritten: list[CallNode] = []

    def add(self, positions: list[Position]) -> int | None:
        """Gives the stack's number. Its innermost frame is first."""
        return self.add_frames(self._names.of(positions))

    def add_frames(self, outermost_first: Iterable[Frame]) -> int | None:
        node = None
        for frame in outermost_first:
            if (child := self._numbers.get((node, frame))) is None:
                if len(self._numbers) >= _MOST_NODES:
                    break
                child = self._numbers[node, frame] = len(self._numbers)
                self._unwritten.append((node, *frame))
            node = child
        return node

    def take_new_nodes(self) -> tuple[int, list[CallNode]]:
        """With the number of the first."""
        nodes, self._unwritten = self._unwritten, []
        return len(self._numbers) - len(nodes), nodes


def _describe(position: Position, is_innermost: bool) -> Frame | None:
    code, offset, line = position
    path, owner = locations.short_path(code.co_filename), locations.owner_of(code.co_filename)
    calls_module = path == _MODULE_FILE and code.co_name in _MODULE_CALLS
    callee = (
        _callee(code, offset) if is_innermost or calls_module or owner == locations.USER else ""
    )
    if locations.is_ours(code.co_filename) or (calls_module and callee != "hook"):
        return None
    function = getattr(code, "co_qualname", code.co_name)
    return Frame(path, line or code.co_firstlineno, function, callee, owner)


def _callee(code: CodeType, offset: int) -> str:
    """The name that is being called there, such as `gc.collect`: a function in C has no frame.

    The instructions that load it start in the same column as the call. Python 3.10 has no columns.
    """
    done = []
    for instruction in dis.get_instructions(code):
        if instruction.offset > offset:
            break
        done.append(instruction)
    if not done or "CALL" not in done[-1].opname or not (start := _start(done[-1])):
        return ""
    names: list[str] = []
    for instruction in reversed(done):
        if _start(instruction) != start:
            continue
        if instruction.opname.startswith(_LOADS) and isinstance(instruction.argval, str):
            names.append(instruction.argval)
            if instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                break
        elif names:
            break
    return ".".join(reversed(names))


def _start(instruction: dis.Instruction) -> tuple[int, int] | None:
    at = getattr(instruction, "positions", None)
    return (at.lineno, at.col_offset) if at and at.col_offset is not None else None
