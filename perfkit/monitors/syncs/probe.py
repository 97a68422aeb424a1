"""Following one step line by line, with a device event every so often and around each sync."""

from __future__ import annotations

import dis
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from perfkit.analysis.sync_replay import Site
from perfkit.core import dynamo, locations
from perfkit.core.context import RunContext
from perfkit.core.patches import Patches
from perfkit.devices import Event
from perfkit.inspection import profiler
from perfkit.inspection.uncompiled import hide_from_dynamo
from perfkit.monitors.call_tree import FrameNames
from perfkit.monitors.syncs import methods
from perfkit.recording.timeline import BACKWARD
from perfkit.runs.syncs_line import OPERATOR

# A step gets about this many events, but none closer than recording them is worth.
_EVENTS_A_STEP, _LEAST_APART_NS = 400, 100_000
# Beyond these, the probe would cost seconds, or more events than a device allows.
_MOST_EVENTS, _MOST_LINES = 12_000, 1_000_000
# A line that may wait, and any of the model's own, gets an event before it. If it turns out long,
# that tells what was launched before it. One that has been this quick this often gets no more.
_QUICK_NS, _MOST_QUICK_RUNS = 300_000, 3
_MOST_LINES_TO_AN_OPERATOR = 100
# Operators whose result's size depends on the data, or that read or copy a value on the way.
_MAY_WAIT = frozenset(
    (
        *("nonzero", "argwhere", "where", "masked_select", "unique", "unique_consecutive"),
        *("_unique2", "repeat_interleave", "bincount", "one_hot", "multinomial", "equal"),
        *("allclose", "tensor", "as_tensor", "new_tensor", "arange", "inv", "solve", "cholesky"),
        *("svd", "eigh", "ctc_loss", "pack_padded_sequence", "_pack_padded_sequence"),
        *("synchronize", "_cuda_synchronize", "_npu_synchronize", "_accelerator_synchronizeDevice"),
    )
)
# Up to Python 3.10, a traced frame keeps a copy of its variables until it returns.
_CAN_JOIN_RUNNING_FRAMES = sys.version_info >= (3, 11)


@dataclass
class Mark:
    """The end of one stretch of the step, and the start of the next."""

    time_ns: int
    event: Event
    #: Of the stretch that it ends: the lines traced, its label, and the sync that it may be.
    lines: int
    #: What reading code and naming stacks took in it.
    ours_ns: int
    label: int
    site: Site | None


class StepProbe:
    """For the training thread. Any thread may stop it, or call a wrapper."""

    def __init__(self, context: RunContext, callers: frozenset[int], step_s: float) -> None:
        self.marks: list[Mark] = []
        #: Why it stopped early.
        self.failure: str | Exception | None = None
        self._context, self._callers = context, callers
        self._device, self._ledger = context.device, context.recorder.ledger
        self._stream = self._device.current_stream()
        self._apart_ns = max(round(step_s * 1e9 / _EVENTS_A_STEP), _LEAST_APART_NS)
        self._thread = threading.get_ident()
        self._patches, self._names = Patches(), FrameNames()
        self._tracer: Any = None
        self._is_busy = False
        self._lines = self._all_lines = self._ours_ns = self._due_ns = 0
        self._may_wait: dict[CodeType, frozenset[int] | None] = {}
        self._quick_runs: Counter[tuple[CodeType, int]] = Counter()
        self._watched: tuple[CodeType, int] | None = None
        hide_from_dynamo(StepProbe)

    def start(self) -> None:
        self._tracer = self._trace
        methods.wrap(self._patches, self._device, self._call)
        for frame in locations.frames(sys._getframe(1)) if _CAN_JOIN_RUNNING_FRAMES else ():
            if frame.f_trace is None and self._lines_that_may_wait(frame.f_code) is not None:
                frame.f_trace = self._tracer
        self._mark()
        if self._tracer:
            sys.settrace(self._tracer)

    def stop(self, failure: str | Exception | None = None) -> None:
        tracer, self._tracer = self._tracer, None
        if is_ours := tracer is not None and sys.gettrace() is tracer:
            sys.settrace(None)
        self._patches.undo()
        if tracer is None:
            return
        if not is_ours and failure is None:
            failure = "a debugger or a profiler took over"
        for frame in locations.frames(sys._getframe(1)):
            if frame.f_trace is tracer:
                frame.f_trace = None
        self.failure = failure
        if failure is None:
            self._mark()

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._tracer is None and sys.gettrace() == self._trace:
            sys.settrace(None)  # Another thread has stopped the probe, and could not do this.
        if self._tracer is None or self._is_busy:
            return None
        try:
            return self._tracer if self._follow(frame, event) else None
        except Exception as error:  # noqa: BLE001
            self.stop(error)
            return None

    def _follow(self, frame: FrameType, event: str) -> bool:
        """False for a frame that is not to be followed."""
        self._lines += 1
        if (may_wait := self._lines_that_may_wait(frame.f_code)) is None:
            return False
        now_ns = time.perf_counter_ns()
        if watched := self._watched:
            if self._is_on_the_way_to_an_operator(frame.f_code, watched[0]):
                return True
            self._watched = None
            if now_ns <= self.marks[-1].time_ns + self._ours_ns + _QUICK_NS:
                self._quick_runs[watched] += 1
            elif watched[1] in (self._may_wait[watched[0]] or ()):
                self._mark_operator(watched)
        if event == "line" and self._is_watched(place := (frame.f_code, frame.f_lineno), may_wait):
            self._mark()
            self._watched = place
        elif now_ns > self._due_ns:
            self._mark()
        return True

    def _is_on_the_way_to_an_operator(self, code: CodeType, caller: CodeType) -> bool:
        is_torchs = code is not caller and not _is_a_models(code)
        return is_torchs and self._lines < _MOST_LINES_TO_AN_OPERATOR

    def _mark_operator(self, line: tuple[CodeType, int]) -> None:
        """The event comes first, since the time at which the line ended is what tells."""
        self._mark()
        if self._tracer:
            self.marks[-1].site = self._site(OPERATOR, line)

    def _is_watched(self, place: tuple[CodeType, int], may_wait: frozenset[int]) -> bool:
        if self._quick_runs[place] >= _MOST_QUICK_RUNS or len(self.marks) > _MOST_EVENTS // 2:
            return False
        return place[1] in may_wait or _is_a_models(place[0])

    def _lines_that_may_wait(self, code: CodeType) -> frozenset[int] | None:
        """None for code that is not followed."""
        try:
            return self._may_wait[code]
        except KeyError:
            is_skipped = locations.is_ours(code.co_filename) or code.co_filename.startswith("<s")
            start_ns = time.perf_counter_ns()
            self._may_wait[code] = None if is_skipped else _suspect_lines(code)
            self._ours_ns += time.perf_counter_ns() - start_ns
            return self._may_wait[code]

    def _call(self, kind_of: Callable[[], str | None], call: Callable[[], Any]) -> Any:
        if self._tracer is None or self._is_busy or not self._is_training():
            return call()
        self._is_busy = True
        try:
            site = self._quietly(self._before_call, kind_of)
            result = call()
            if site:
                self._quietly(self._mark, site)
            return result
        finally:
            self._is_busy = False

    def _is_training(self) -> bool:
        """On an accelerator, backward runs on autograd's thread while ours waits for it."""
        is_ours = threading.get_ident() == self._thread
        return is_ours or (self._ledger.label == BACKWARD and profiler.is_in_backward())

    def _quietly(self, function: Callable[[Any], Any], argument: Any) -> Any:
        try:
            return function(argument) if self._tracer else None
        except Exception as error:  # noqa: BLE001
            self.stop(error)
            return None

    def _before_call(self, kind_of: Callable[[], str | None]) -> Site | None:
        if dynamo.is_making_a_graph() or (kind := kind_of()) is None:
            return None
        site, self._watched = self._site(kind), None
        self._mark()
        return site

    def _site(self, kind: str, line: tuple[CodeType, int] | None = None) -> Site:
        """`line` has just been left, and is no longer on the stack."""
        start_ns = time.perf_counter_ns()
        stack = list(
            locations.within(list(locations.snapshot(threading.get_ident())), self._callers)
        )
        if line:
            depths = [depth for depth, (code, _, _) in enumerate(stack) if code is line[0]]
            stack = [(line[0], 0, line[1]), *stack[depths[0] + 1 if depths else 0 :]]
        site = Site(kind, self._names.of(stack))
        self._ours_ns += time.perf_counter_ns() - start_ns
        return site

    def _mark(self, site: Site | None = None) -> None:
        self._all_lines += self._lines
        if self._device.is_capturing():
            return self.stop("a graph was being captured")
        if self._context.in_validation:
            return self.stop("validation began")
        if len(self.marks) > _MOST_EVENTS or self._all_lines > _MOST_LINES:
            return self.stop("a step has too many lines or syncs")
        event = self._device.new_event()
        event.record(self._stream)
        now_ns = time.perf_counter_ns()
        self.marks.append(Mark(now_ns, event, self._lines, self._ours_ns, self._ledger.label, site))
        self._lines, self._ours_ns, self._due_ns = 0, 0, now_ns + self._apart_ns
        return None


def _is_a_models(code: CodeType) -> bool:
    return locations.owner_of(code.co_filename) != locations.PLUMBING


def _suspect_lines(code: CodeType) -> frozenset[int]:
    """Indexing counts only in a model's own code, where the index may be a mask."""
    may_index = _is_a_models(code)
    if not may_index and _MAY_WAIT.isdisjoint(code.co_names):
        return frozenset()
    lines = {start: line for start, _, line in code.co_lines()}
    found, line = set(), None
    for each in dis.get_instructions(code):
        line = lines.get(each.offset, line)
        is_indexing = each.opname.endswith("_SUBSCR") or each.argrepr == "[]"
        is_named = each.opname.startswith("LOAD_") and each.argrepr.split(" ")[-1] in _MAY_WAIT
        if line and ((may_index and is_indexing) or is_named):
            found.add(line)
    return frozenset(found)
