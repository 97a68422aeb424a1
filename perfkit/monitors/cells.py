"""The time between the cells of a notebook, while a run stays open. It is no part of the run.

A cell is top-level code that is not a file's own: what IPython, a prompt or `exec` runs. Once the
cell that trained has left the training thread's stack, the `other` segment under way is a pause,
from the last phase before it to the first one after it.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import CodeType, FrameType

from perfkit.core import locations
from perfkit.recording.between_cells import SLOT
from perfkit.recording.ledger import Ledger, Position
from perfkit.recording.timeline import OTHER

#: During a pause. Its start is noticed with the next stack sample.
LOOK_EVERY_S = 0.05
# The ledger keeps only so many pauses, and a busy cell's collections could push a mark out.
_MARK_EVERY_NS = 1_000_000_000

# IPython 8.0 to 8.4 use the second.
_TOP_LEVEL_NAMES = ("<module>", "<cell line")
# IPython runs each statement of a cell by itself, from the second of these by way of the first.
_IPYTHON_STATEMENT, _IPYTHON_CELL = "run_code", "run_ast_nodes"


class CellWatch:
    """Keeps no frame, and a cell's code only weakly."""

    def __init__(self, ledger: Ledger, call_at_next_step: Callable[[], None]) -> None:
        self._ledger = ledger
        self._call_at_next_step = call_at_next_step
        self._label = ledger.slots.label(SLOT)
        #: The cell that trains, and its name if it is IPython's. None in a script.
        self._cell: tuple[weakref.ref[CodeType], str | None] | None = None
        #: The segment under way when that cell was found to have ended, and the last one marked.
        self._ended_at: Position | None = None
        self._pause: Position | None = None
        self._marked_ns = 0
        self._is_asked = True

    def note_cell(self) -> None:
        """On the training thread, as a step begins. It does nothing unless it was asked for."""
        if self._is_asked:
            self._is_asked = False
            if not self._follow_innermost_cell(sys._getframe(1)):
                self.forget_cell()

    def _ask_for_cell(self) -> None:
        self._is_asked = True
        self._call_at_next_step()

    def forget_cell(self) -> None:
        self._cell = None

    def look(self) -> bool:
        """On a background thread. True during a pause, which it marks for `book_pauses`."""
        ledger, cell = self._ledger, self._cell
        if cell is None or (thread := ledger.thread) is None:
            return False
        position, now_ns = ledger.position, ledger.clock_ns()
        if position != self._pause:
            if _is_running(locations.frame_of(thread), *cell):
                return False
            self._ask_for_cell()
            # A phase since the cell ended means that a later one trains, before any step says so.
            has_gone_on = self._ended_at not in (None, position)
            if has_gone_on and self._follow_innermost_cell(locations.frame_of(thread)):
                return False
            if (ledger.position, self._cell) != (position, cell):
                return False
            self._ended_at = position
            if ledger.label != OTHER:
                return False
        if position != self._pause or now_ns > self._marked_ns + _MARK_EVERY_NS:
            self._pause, self._marked_ns = position, now_ns
            ledger.pauses.append((now_ns, now_ns, self._label))
        return True

    def _follow_innermost_cell(self, innermost: FrameType | None) -> bool:
        frame = next(filter(_is_cell, locations.frames(innermost)), None)
        if frame is None:
            return False
        in_ipython = frame.f_back and frame.f_back.f_code.co_name == _IPYTHON_STATEMENT
        code = weakref.ref(frame.f_code, self._on_code_freed)
        self._cell, self._ended_at = (code, frame.f_code.co_filename if in_ipython else None), None
        return True

    def _on_code_freed(self, _: object) -> None:
        """Most cells' code is freed as they end, which tells of a next one that follows at once."""
        self._ask_for_cell()
        if (cell := self._cell) and cell[1] is None and self._ended_at is None:
            self._ended_at = self._ledger.position


def _is_cell(frame: FrameType) -> bool:
    code = frame.f_code
    if not code.co_name.startswith(_TOP_LEVEL_NAMES):
        return False
    if frame.f_back is None:  # The script itself, unless a prompt follows.
        return bool(sys.flags.inspect) or hasattr(sys, "ps1")
    return bool(code.co_filename != frame.f_globals.get("__file__"))


def _is_running(frame: FrameType | None, code: weakref.ref[CodeType], name: str | None) -> bool:
    in_a_statement = False
    for caller in locations.frames(frame):
        running = caller.f_code
        if running.co_name.startswith(_TOP_LEVEL_NAMES):
            if running is code() or running.co_filename == name:
                return True
            in_a_statement = True
        elif running.co_name == _IPYTHON_CELL and not in_a_statement:
            return True  # Between two statements of a cell, which may be ours.
    return False
