"""What an optional part of a run implements, and what it sees of the run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch

    from perfkit.devices import Device
    from perfkit.ranks.windows import Window
    from perfkit.runs.layout import RunFolder
    from perfkit.settings import Settings

#: A step that no run reaches.
NEVER = sys.maxsize


class Part:
    """One feature that can fail alone: if a method raises, none of them is called again.

    Override only what the part needs. A part that overrides `tick` or `close` gets a background
    thread of its own, which is the only place for files and the network while training runs.
    """

    #: What warnings and the report call this part.
    name = "part"
    #: Seconds between ticks.
    period_s = 0.5
    #: How long the end of the run waits for `close`.
    close_within_s = 1.0

    def prepare(self) -> None:
        """On the training thread, before wall time starts."""

    def begin(self, step: int) -> None:
        """On the training thread, once wall time runs and before `step`, the first, is fetched."""

    def between_steps(self, step: int) -> int:
        """On the training thread, as `step` begins. Time spent here is part of `step`.

        The step may never finish: the fetch that follows can be the one that finds no more data.
        Gives the next step that needs this call. It may come sooner, and does after `Host.nudge`.
        """
        return NEVER

    def tick(self) -> None:
        """On the part's own thread: at once, then every `period_s`."""

    def on_window(self, window: Window) -> None:
        """On rank 0, on a background thread, with every rank's figures. Must return quickly."""

    def end(self) -> None:
        """On the training thread, after wall time has ended. The record is still open."""

    def on_report(self, summary: dict[str, Any] | None) -> None:
        """On rank 0's training thread, after the last `on_window`. None if there is no report."""

    def close(self) -> None:
        """On the part's own thread, last of all."""

    def release(self) -> None:
        """On the training thread, to remove hooks. Called even if the part has been turned off."""


class Board(Protocol):
    """Small JSON values that rank 0 tells every rank. No call blocks."""

    #: How long a value normally needs, at most, to reach every rank.
    delay_s: float

    def post(self, key: str, value: Any) -> None:
        """On rank 0: replace the value of `key`."""

    def read(self, key: str) -> Any:
        """The last value to arrive, or None."""


class Host(Protocol):
    """The run, as a part sees it."""

    settings: Settings
    rank: int
    world_size: int
    device: Device
    #: The outermost modules being trained, still in any DDP or `torch.compile` wrapper.
    models: Sequence[torch.nn.Module]
    #: The name of a profiler that the framework itself runs, if there is one.
    other_profiler: str | None
    #: What is printed and published: some of "steps", "dataloader", "traces" and "bandwidth".
    topics: frozenset[str]
    board: Board
    #: Called on the training thread with the new phase's name, whenever it changes.
    phase_listeners: list[Callable[[str], None]]
    #: Each gives a context that is entered around every user timer of that name, on its thread.
    timer_listeners: list[Callable[[str], AbstractContextManager[Any]]]

    @property
    def step(self) -> int:
        """The step under way. Safe on any thread."""

    def recent_steps(self, most: int) -> Sequence[tuple[int, float]]:
        """`(step, host seconds)` of the latest steps, up to a few hundred, oldest first.

        Validation and the steps left out of the statistics are not in it. It is brought up to date
        once a window and at least every 5 s.
        """

    @property
    def in_validation(self) -> bool:
        """Whether validation is known to be under way. An unedited loop's is only known later."""

    def run_folder(self, wait_s: float = 0.0) -> RunFolder | None:
        """Where the record goes. None until the ranks have agreed, which takes a moment."""

    def write(self, kind: str, /, **fields: Any) -> None:
        """Queue one JSON line for this rank's record. Safe on any thread."""

    def note(self, message: str, *, warning: bool = False) -> None:
        """Put a sentence in the report, once, and if asked, give it as a warning too."""

    def booked_to(self, slot: str) -> AbstractContextManager[None]:
        """On the training thread: book the time inside to a phase, such as `profiling`."""

    def nudge(self) -> None:
        """Have `between_steps` called as the next step begins. Safe on any thread."""

    def leave_out(self, step: int) -> None:
        """Keep `step` out of step statistics and findings. Call it before that step ends."""

    def timer(self, name: str) -> AbstractContextManager[Any]:
        """A named event timer, as `perfkit.timer` gives."""

    def finish_first_at_exit(self) -> None:
        """Should the run last until exit, end it before the exit handlers registered so far."""

    def guarded(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` under the guard, for hooks and listeners. Takes positional arguments only."""
