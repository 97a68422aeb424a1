"""One clock's closed tapes, on their way from the training thread to the background."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import groupby

from perfkit.recording.tape import Tape

#: A step of one batch that crossed the same boundaries as the tape before it, with no pause: its
#: samples, its batch's bytes and its times, as 64-bit integers. Most steps are such. Keeping their
#: tapes instead would hold twenty objects a step, and push training's own out of the CPU's cache.
Repeat = bytes

# About 30 MB of tapes. Beyond that, a disk that blocks costs steps, which are counted.
_MOST_TAPES = 30_000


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
        self._queue: deque[Tape | Repeat | None] = deque()
        #: Those of the last tape, if the next may repeat it.
        self._labels: list[int] | None = None
        self._pack = _packer(0)
        self._is_dropping = False

    def add(self, tape: Tape) -> bool:
        """True if the tape completes a window."""
        queue, ends_step = self._queue, tape.ends_step
        if len(queue) >= _MOST_TAPES:
            self._drop(tape)
        elif (
            tape.labels == self._labels
            and ends_step
            and tape.batches == 1
            and not (tape.pauses or tape.starts_epoch)
        ):
            pack = self._pack
            queue.append(pack(tape.samples, tape.batch_bytes, *tape.times_ns))
        else:
            queue.append(tape)
            self._labels = tape.labels if ends_step and self._packs else None
            self._pack, self._is_dropping = _packer(len(tape.labels)), False
        if not ends_step or (tape.step + 1) % self._every_n:
            return False
        if not self._is_dropping:
            queue.append(None)
        self._on_window()
        return True

    def _drop(self, tape: Tape) -> None:
        if not self._is_dropping:
            self._queue.append(None)
        self._labels, self._is_dropping = None, True
        if tape.ends_step:
            self._on_drop()

    def take(self) -> list[list[Tape | Repeat]]:
        """All that waits, in runs that hold no gap and lie within one window."""
        take_one = self._queue.popleft
        taken = [take_one() for _ in range(len(self._queue))]
        return [list(filter(None, run)) for is_run, run in groupby(taken, bool) if is_run]


@lru_cache(maxsize=64)
def _packer(segments: int) -> Callable[..., bytes]:
    return struct.Struct(f"{segments + 3}q").pack


def unpack_repeats(repeats: Iterable[Repeat], segments: int) -> list[list[int]]:
    """Columns: the samples, the bytes, and then one for each of the times."""
    values, width = memoryview(b"".join(repeats)).cast("q").tolist(), segments + 3
    return [values[place::width] for place in range(width)]
