"""Watches the training thread from outside: which line it is on, and whether it has stopped."""

from __future__ import annotations

import sys
import threading
import time
from functools import partial

from perfkit.core import locations
from perfkit.core.context import RunContext
from perfkit.core.monitor import NEVER, Monitor
from perfkit.core.patches import Patches
from perfkit.core.phases import SLOW_BY_NATURE
from perfkit.core.streams import print_or_drop
from perfkit.core.text import printable
from perfkit.devices.flight_recorder import read_entries
from perfkit.monitors import cells, group_states, switch_interval
from perfkit.monitors.collectives.probe import collectives_issued
from perfkit.monitors.other_threads import OtherThreads
from perfkit.monitors.stacks import Sampler
from perfkit.runs.groups_line import describe, first_unfinished
from perfkit.runs.lines import MovedLine, StuckLine

# A stuck rank says so again this often, as a share of `hang_after_s`, so that one that has gone
# silent stands out.
_REPEAT_SHARE = 0.5
_CELLS = "telling the time between cells"
_OTHER_THREADS = "watching other threads"


class Watchdog(Monitor):
    name = "the watchdog"

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._ledger = ledger = context.recorder.ledger
        self._progress = context.recorder.progress
        frames = () if context.job.user_owns_loop else locations.frames(sys._getframe())
        callers = locations.users_among(frames)
        sampler = Sampler(context, callers)
        self._sampler, self._sleep = sampler, switch_interval.PunctualSleep()
        self._due_ns = 0
        self._patches = Patches()
        self._sample = context.guarded("stack sampling", self._sample_when_due)
        self._write_samples = context.guarded("stack sampling", sampler.write)
        others = OtherThreads(context)
        self._look_at_other_threads = context.guarded(_OTHER_THREADS, others.look)
        self._write_other_threads = context.guarded(_OTHER_THREADS, others.close)
        self._cells = cells.CellWatch(ledger, context.call_at_next_step)
        self._note_cell = context.guarded(_CELLS, self._cells.note_cell)
        self._is_between_cells = context.guarded(_CELLS, self._cells.look)
        #: A run that is all inside one call, such as `fit`, is all inside one cell.
        self._may_span_cells = not callers
        self._between_cells_ns = 0
        self._limit_s = context.settings.hang_after_s
        #: Numbers the times that the rank has been stuck. The record calls it `spell`.
        self._episode = 0
        self._reported_ns: int | None = None
        self._hung_since_ns: int | None = None
        self._read_entries = context.guarded("reading Flight Recorder", read_entries)
        self._read_groups = context.guarded("reading the process groups", group_states.read_groups)
        self._training_since_ns = time.time_ns()
        #: The count of collectives at the last look, while the rank crosses no boundary.
        self._issued: int | None = None

    def begin(self, step: int) -> None:
        switch_interval.hide_from_the_job(self._patches)
        self.between_steps(step)

    def between_steps(self, step: int) -> int:
        if self._may_span_cells:
            self._note_cell()
        return NEVER

    def tick(self) -> None:
        if self._is_between_cells():
            self.period_s = cells.LOOK_EVERY_S
            self._sampler.skip()
            self._wait_for_next_cell()
            return
        self.period_s = self._sample() or Monitor.period_s
        if self._ledger.thread is not None:
            self.period_s = min(self.period_s, self._look_at_other_threads() or self.period_s)
            self.check()

    def _sample_when_due(self) -> float:
        """Gives the seconds until the next tick, which comes just before the next sample."""
        ledger = self._ledger
        early_s = (self._due_ns - ledger.clock_ns()) / 1e9
        if early_s > switch_interval.LEAD_S:  # A sample now would land where the GIL is let go.
            self._sleep.rest()
            return early_s - switch_interval.LEAD_S
        if (
            ledger.thread is not None
            and self._due_ns
            and (sleep_s := self._sleep.seconds_for(early_s))
        ):
            period_s = self._sampler.sample(partial(self._sleep, sleep_s, ledger.thread))
        else:
            period_s = self._sampler.sample()
        self._due_ns = ledger.clock_ns() + round(period_s * 1e9)
        self._sleep.rest()
        return period_s - switch_interval.LEAD_S

    def release(self) -> None:
        switch_interval.put_back()
        self._patches.undo()
        self._cells.forget_cell()

    def _wait_for_next_cell(self) -> None:
        """That is no hang. But other ranks may wait for this one, and must not take it for dead."""
        now_ns = self._between_cells_ns = self._ledger.clock_ns()
        if self._hung_since_ns is not None:
            self._moved()
        idle_s = (now_ns - self._moved_ns()) / 1e9
        if self._context.world_size > 1 and idle_s >= self._limit_s and self._is_due(now_ns):
            self._reported_ns = now_ns
            # Being out of data keeps a reader that knows nothing of cells from calling it a hang.
            state = self._state(idle_s, idle_s)
            state["between_cells"] = state["out_of_data"] = True
            self._context.write(state)

    def _is_due(self, now_ns: int) -> bool:
        repeat_ns = self._limit_s * _REPEAT_SHARE * 1e9
        return self._reported_ns is None or now_ns > self._reported_ns + repeat_ns

    def close(self) -> None:
        self._write_samples()
        self._write_other_threads()
        if self._reported_ns is not None and not self._is_still_hung():
            self._moved()

    def _moved(self) -> None:
        self._context.write(MovedLine(kind="moved", step=self._context.step, spell=self._episode))
        self._reported_ns = self._hung_since_ns = None
        self._episode += 1

    def _moved_ns(self) -> int:
        return max(self._ledger.timeline.times_ns[-1], self._progress.moved_ns)

    def _is_still_hung(self) -> bool:
        """At the end: a rank whose run was ended by an error never moved on."""
        return self._progress.failed and self._hung_since_ns is not None

    def check(self) -> None:
        now_ns, moved_ns = self._ledger.clock_ns(), self._moved_ns()
        idle_s = (now_ns - moved_ns) / 1e9
        step_s = (now_ns - max(self._progress.step_ended_ns, self._between_cells_ns)) / 1e9
        resumed = self._hung_since_ns not in (None, moved_ns)
        if self._reported_ns is not None and (resumed or step_s < self._limit_s):
            self._moved()
        if idle_s < self._limit_s * _REPEAT_SHARE:
            self._issued = None
        elif self._issued is None:
            self._issued = collectives_issued()
        if step_s < self._limit_s:
            return
        newly_hung = idle_s >= self._limit_s and self._hung_since_ns is None
        if newly_hung or self._is_due(now_ns):
            self._reported_ns = now_ns
            state = self._state(idle_s, step_s)
            if idle_s >= self._limit_s and self._context.world_size > 1:
                self._add_groups(state)
            if newly_hung:
                self._hung_since_ns = moved_ns
                state["stacks"] = _all_stacks()
                self._say(state)
            self._context.write(state)

    def _state(self, idle_s: float, step_s: float) -> StuckLine:
        ledger = self._ledger
        phase = ledger.slots.phase(ledger.label)
        if self._progress.is_compiling:
            phase = "compile"
        elif phase == "backward" and ledger.is_marked:
            phase = "comm"
        return {
            "kind": "stuck",
            "spell": self._episode,
            "step": self._context.step,
            "phase": phase,
            "idle_s": round(idle_s, 3),
            "step_s": round(step_s, 3),
            "where": locations.blame(locations.positions(ledger.thread)),
            "collectives": collectives_issued(),
            "out_of_data": self._progress.out_of_data,
            "passes": self._progress.passes,
        }

    def _add_groups(self, state: StuckLine) -> None:
        # NCCL's recorder queries events, and a compilation may be capturing a CUDA graph.
        entries = None if state["phase"] == "compile" else self._read_entries()
        if groups := self._read_groups(entries or (), self._training_since_ns):
            state["groups"] = groups
            state["blocked_in"] = group_states.blocked_in(locations.positions(self._ledger.thread))
            state["is_moving"] = self._issued not in (None, state["collectives"])
            self._issued = state["collectives"]

    def _say(self, state: StuckLine) -> None:
        phase = state["phase"]
        what = f"has {'been' if phase in SLOW_BY_NATURE else 'made no progress'} in {phase}"
        if state["out_of_data"] and phase == "other":
            # Training may simply be over, in a script that never says so.
            if self._context.world_size == 1:
                return
            what = "has been outside the training loop"
        where = f", at {state['where']}" if state["where"] else ""
        folder = self._context.run_folder()
        more = f" See: perfkit report {folder.path}" if folder else ""
        call = next(filter(None, map(first_unfinished, state.get("groups", ()))), None)
        waits = f" It waits in {describe(call)}." if call else ""
        line = (
            f"perfkit: rank {self._context.rank} {what} for {state['idle_s']:.0f} s "
            f"(step {state['step']}{where}).{waits}{more}"
        )
        print_or_drop(sys.stderr, lambda: sys.stderr.write(printable(line) + "\n"))


def _all_stacks() -> dict[str, list[str]]:
    return {
        thread.name: locations.whole_paths(locations.positions(thread.ident))
        for thread in threading.enumerate()
        if not thread.name.startswith("perfkit")
    }
