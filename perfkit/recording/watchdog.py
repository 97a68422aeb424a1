"""Watches the training thread from outside: which line it is on, and whether it has stopped."""

from __future__ import annotations

import sys
import threading
from dataclasses import dataclass
from typing import Any

from perfkit.phases import SLOW_BY_NATURE
from perfkit.recording import locations
from perfkit.recording.collectives import collectives_issued
from perfkit.recording.ledger import Ledger
from perfkit.recording.part import Host, Part
from perfkit.recording.pauses import Pauses
from perfkit.recording.sampler import Sampler
from perfkit.text import printable

# A stuck rank says so again this often, as a share of `hang_after_s`, so that one that has gone
# silent stands out.
_REPEAT_SHARE = 0.5


@dataclass
class Progress:
    """What the training thread tells the watchdog, beside the ledger's boundaries."""

    #: When the last step ended, and when a batch last moved without crossing a boundary.
    step_ended_ns: int = 0
    moved_ns: int = 0
    #: How often the data has ended.
    passes: int = 0
    _out_of_data: bool = False
    #: Whether an error ended the run.
    failed: bool = False

    @property
    def out_of_data(self) -> bool:
        """True from the end of one pass over the data to the first batch of the next."""
        return self._out_of_data

    @out_of_data.setter
    def out_of_data(self, value: bool) -> None:
        self.passes += value and not self._out_of_data
        self._out_of_data = value


class Watchdog(Part):
    name = "the watchdog"

    def __init__(
        self,
        host: Host,
        ledger: Ledger,
        pauses: Pauses,
        progress: Progress,
        callers: frozenset[int],
    ) -> None:
        self._host = host
        self._ledger = ledger
        self._pauses = pauses
        self._progress = progress
        sampler = Sampler(host, ledger, pauses, callers)
        self._sample = host.guarded("stack sampling", sampler.sample)
        self._write_samples = host.guarded("stack sampling", sampler.write)
        self._limit_s = host.settings.hang_after_s
        #: Numbers the times that the rank has been stuck.
        self._spell = 0
        self._reported_ns: int | None = None
        self._hung_since_ns: int | None = None

    def tick(self) -> None:
        self.period_s = self._sample() or Part.period_s
        if self._ledger.thread is not None:
            self.check()

    def close(self) -> None:
        self._write_samples()
        if self._reported_ns is not None and not self._is_still_hung():
            self._moved()

    def _moved(self) -> None:
        self._host.write("moved", step=self._host.step, spell=self._spell)
        self._reported_ns = self._hung_since_ns = None
        self._spell += 1

    def _moved_ns(self) -> int:
        return max(self._ledger.tape.times_ns[-1], self._progress.moved_ns)

    def _is_still_hung(self) -> bool:
        """At the end: a rank whose run was ended by an error never moved on."""
        return self._progress.failed and self._hung_since_ns is not None

    def check(self) -> None:
        now_ns, moved_ns = self._ledger.clock_ns(), self._moved_ns()
        idle_s = (now_ns - moved_ns) / 1e9
        step_s = (now_ns - self._progress.step_ended_ns) / 1e9
        resumed = self._hung_since_ns not in (None, moved_ns)
        if self._reported_ns is not None and (resumed or step_s < self._limit_s):
            self._moved()
        if step_s < self._limit_s:
            return
        newly_hung = idle_s >= self._limit_s and self._hung_since_ns is None
        repeat_ns = self._limit_s * _REPEAT_SHARE * 1e9
        if newly_hung or self._reported_ns is None or now_ns > self._reported_ns + repeat_ns:
            self._reported_ns = now_ns
            state = self._state(idle_s, step_s)
            if newly_hung:
                self._hung_since_ns = moved_ns
                state["stacks"] = _all_stacks()
                self._say(state)
            self._host.write("stuck", **state)

    def _state(self, idle_s: float, step_s: float) -> dict[str, Any]:
        ledger = self._ledger
        phase = ledger.slots.phase(ledger.label)
        if self._pauses.compiling:
            phase = "compile"
        elif phase == "backward" and ledger.is_marked:
            phase = "comm"
        frame = sys._current_frames().get(ledger.thread or 0)
        return {
            "spell": self._spell,
            "step": self._host.step,
            "phase": phase,
            "idle_s": round(idle_s, 3),
            "step_s": round(step_s, 3),
            "where": locations.blame(frame),
            "collectives": collectives_issued(),
            "out_of_data": self._progress.out_of_data,
            "passes": self._progress.passes,
        }

    def _say(self, state: dict[str, Any]) -> None:
        phase = state["phase"]
        what = f"has {'been' if phase in SLOW_BY_NATURE else 'made no progress'} in {phase}"
        if state["out_of_data"] and phase == "other":
            # Training may simply be over, in a script that never says so.
            if self._host.world_size == 1:
                return
            what = "has been outside the training loop"
        where = f", at {state['where']}" if state["where"] else ""
        folder = self._host.run_folder()
        more = f" See: perfkit report {folder.path}" if folder else ""
        line = (
            f"perfkit: rank {self._host.rank} {what} for {state['idle_s']:.0f} s "
            f"(step {state['step']}{where}).{more}"
        )
        sys.stderr.write(printable(line) + "\n")
        sys.stderr.flush()


def _all_stacks() -> dict[str, list[str]]:
    frames = sys._current_frames()
    return {
        thread.name: locations.stack(frames.get(thread.ident or 0))
        for thread in threading.enumerate()
        if not thread.name.startswith("perfkit")
    }
