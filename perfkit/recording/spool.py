"""One clock's closed tapes, on their way from the training thread to the background."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from itertools import groupby, repeat, starmap

from perfkit.recording.repeats import Pattern, Repeat
from perfkit.recording.tape import Tape

#: A pattern holds for the repeats after it.
Entry = Tape | Pattern | Repeat

# About 30 MB of tapes. Beyond that, a disk that blocks costs steps, which are counted.
_MOST_TAPES = 30_000
# Fewer steps in a row, such as those that log a few windows, leave the pattern as it is.
_ALIKE_FOR_A_PATTERN = 6


class Spool:
    """`add` is for the training thread, and `take` for one other."""

    def __init__(
        self,
        every_n: int,
        *,
        packs: bool,
        on_window: Callable[[], None],
        on_drop: Callable[[], None],
    ) -> None:
        self._every_n = every_n
        self._packs = packs
        self._on_window = on_window
        self._on_drop = on_drop
        #: None stands at the end of each window, and wherever tapes were dropped.
        self._queue: deque[Entry | None] = deque()
        #: The pattern's, if the next tape may repeat it.
        self._labels: list[int] | None = None
        self._last_whole: Tape | None = None
        self._alike = 0
        self._is_dropping = False

    def __bool__(self) -> bool:
        return bool(self._queue)

    def add(self, tape: Tape) -> bool:
        """True if the tape completes a window."""
        queue = self._queue
        if len(queue) >= _MOST_TAPES:
            self._drop(tape)
        elif (
            tape.labels == self._labels
            and tape.ends_step
            and tape.batches == 1
            and not (tape.pauses or tape.starts_epoch)
        ):
            queue.append((tape.samples, tape.batch_bytes, *tape.times_ns))
        else:
            self._add_whole(tape)
        if (tape.step + 1) % self._every_n or not tape.ends_step:
            return False
        if not self._is_dropping:
            queue.append(None)
        self._on_window()
        return True

    def _add_whole(self, tape: Tape) -> None:
        self._queue.append(tape)
        last, self._last_whole, self._is_dropping = self._last_whole, tape, False
        follows = last and (last.step + 1, last.labels) == (tape.step, tape.labels)
        self._alike = self._alike + 1 if follows and tape.batches == 1 else 1
        if not tape.ends_step:
            self._labels = None
        elif self._packs and self._alike >= _ALIKE_FOR_A_PATTERN and tape.labels != self._labels:
            self._labels = tape.labels
            self._queue.append(Pattern(tape.labels))

    def _drop(self, tape: Tape) -> None:
        if not self._is_dropping:
            self._queue.append(None)
        self._labels, self._is_dropping = None, True
        if tape.ends_step:
            self._on_drop()

    def take(self) -> list[list[Entry]]:
        """All that waits, in runs that hold no gap and lie within one window."""
        taken = starmap(self._queue.popleft, repeat((), len(self._queue)))
        return [list(filter(None, run)) for is_run, run in groupby(taken, bool) if is_run]
