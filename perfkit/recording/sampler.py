"""Samples of the training thread's stack, so that a finding can name a line."""

from __future__ import annotations

import random
import sys
from collections import defaultdict
from types import FrameType

from perfkit.recording import locations
from perfkit.recording.ledger import Ledger
from perfkit.recording.part import Host
from perfkit.recording.pauses import Pauses
from perfkit.recording.tape import COMPILE, IN_VALIDATION, VALIDATION, Tape

# A sample takes the GIL for some tens of microseconds, so 20 a second cost about 0.1%.
_PERIOD_S = 0.05
# By then a phase that matters has its samples, and fewer will do: whatever lasts a hundredth of the
# run so far still gets one.
_SETTLED_AFTER_S, _SHARE_OF_AGE, _LONGEST_PERIOD_S = 15.0, 0.01, 0.4
_LONG_STEP_PERIOD_S = 0.01
# A step is long at twice the usual time. After a second the usual rate has seen enough of it.
_LONG_STEP_RATIO = 2.0
_LONG_STEP_WATCHED_S = 1.0
# The usual time is the median of this many steps. It holds for a tenth of the run's age, or this.
_USUAL_OF_STEPS, _USUAL_HOLDS_NS = 21, 2_000_000_000
_WRITE_EVERY_S = {False: 5.0, True: 20.0}  # By whether the run has settled.
_MOST_SAMPLES = 5_000

# The tape, the time, the line, the seconds that it stands for, and whether a compile was running.
_Sample = tuple[Tape, int, str, float, bool]


def _outside_dynamo(frame: FrameType | None) -> FrameType | None:
    """Whichever library the compiler is busy in, the line to name is the one that set it off."""
    for caller in locations.frames(frame):
        if caller.f_code.co_filename.endswith("convert_frame.py"):
            frame = caller
    return frame


class Sampler:
    def __init__(self, host: Host, ledger: Ledger, pauses: Pauses, callers: frozenset[int]) -> None:
        self._host = host
        self._ledger = ledger
        self._pauses = pauses
        self._callers = callers
        self._random = random.Random()  # The global generator belongs to the user.
        self._samples: list[_Sample] = []
        self._started_ns = self._sampled_ns = self._written_ns = ledger.clock_ns()
        self._long_s = _LONG_STEP_WATCHED_S
        self._long_due_ns = 0

    def sample(self) -> float:
        """Take one sample, and give the seconds until the next."""
        ledger = self._ledger
        tape, now_ns = ledger.tape, ledger.clock_ns()
        stands_for_s, self._sampled_ns = (now_ns - self._sampled_ns) / 1e9, now_ns
        if ledger.thread is not None and len(self._samples) < _MOST_SAMPLES:
            frame, compiling = sys._current_frames().get(ledger.thread), self._pauses.compiling
            if where := locations.blame(
                _outside_dynamo(frame) if compiling else frame, self._callers
            ):
                self._samples.append((tape, now_ns, where, stands_for_s, compiling))
        overdue_s = (now_ns - tape.times_ns[0]) / 1e9 - self._long_step_s()
        age_s = (now_ns - self._started_ns) / 1e9
        settled = age_s > _SETTLED_AFTER_S
        if now_ns > self._written_ns + _WRITE_EVERY_S[settled] * 1e9:
            self.write()
        period_s = min(age_s * _SHARE_OF_AGE, _LONGEST_PERIOD_S) if settled else _PERIOD_S
        if 0 < overdue_s < _LONG_STEP_WATCHED_S and not ledger.label & IN_VALIDATION:
            return min(max(_LONG_STEP_PERIOD_S, overdue_s / 2), period_s)
        # Uneven, so that samples do not keep landing on the same part of the step.
        return period_s * self._random.uniform(0.5, 1.5)

    def _long_step_s(self) -> float:
        now_ns = self._sampled_ns
        if now_ns >= self._long_due_ns and (recent := self._host.recent_steps(_USUAL_OF_STEPS)):
            self._long_due_ns = now_ns + min((now_ns - self._started_ns) // 10, _USUAL_HOLDS_NS)
            lengths_s = sorted(seconds for _, seconds in recent)
            self._long_s = _LONG_STEP_RATIO * lengths_s[len(lengths_s) // 2]
        return self._long_s

    def write(self) -> None:
        """Write `[step, slot, where, seconds]` rows; the step is kept only for long steps."""
        self._written_ns = self._ledger.clock_ns()
        samples, self._samples = self._samples, []
        closed: list[_Sample] = []
        for sample in samples:  # An open tape's labels may still change.
            (closed if sample[0].closed else self._samples).append(sample)
        lengths_ns = sorted(tape.times_ns[-1] - tape.times_ns[0] for tape in {s[0] for s in closed})
        if not lengths_ns:
            return
        long_ns = min(
            self._long_step_s() * 1e9, _LONG_STEP_RATIO * lengths_ns[len(lengths_ns) // 2]
        )
        seconds: dict[tuple[int | None, str, str], float] = defaultdict(float)
        for tape, time_ns, where, stands_for_s, compiling in closed:
            label = COMPILE if compiling else tape.label_at(time_ns)
            is_long = tape.times_ns[-1] - tape.times_ns[0] > long_ns and label != VALIDATION
            slot = self._ledger.slots.name(label)
            seconds[tape.step if is_long else None, slot, where] += stands_for_s
        rows = [[*key, round(total_s, 3)] for key, total_s in seconds.items()]
        self._host.write("stacks", rows=rows)
