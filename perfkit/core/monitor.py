"""What a monitor implements. docs/architecture.md shows how to add one."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, ClassVar

from perfkit.core.worker import BackgroundTask

if TYPE_CHECKING:
    from perfkit.analysis.summary_types import Summary
    from perfkit.core.context import RunContext
    from perfkit.core.gauge import Gauge
    from perfkit.ranks.metrics_window import MetricsWindow

#: A step that no run reaches.
NEVER = sys.maxsize


class Monitor(BackgroundTask):
    """One feature that can fail alone: if a method raises, none of them is called again.

    Override only what the monitor needs. One that overrides `tick` or `close` gets a thread of its
    own, which is the only place for slow calls, files and the network while training runs.
    """

    name = "a monitor"
    #: Every gauge that it may set.
    gauges: ClassVar[tuple[Gauge, ...]] = ()

    @classmethod
    def is_wanted(cls, context: RunContext) -> bool:
        return True

    def __init__(self, context: RunContext) -> None:
        """On the training thread. A `PerfKitError` from here stops the job, as a bad setting."""
        self._context = context

    def prepare(self) -> None:
        """On the training thread, before wall time starts."""

    def begin(self, step: int) -> None:
        """On the training thread, once wall time runs and before `step`, the first, is fetched."""

    def between_steps(self, step: int) -> int:
        """On the training thread, as `step` begins. Time spent here is part of `step`.

        The step may never finish: the fetch that follows can be the one that finds no more data.
        Gives the next step that needs this call. It may come sooner.
        """
        return NEVER

    def after_backward(self, always_reduces: bool) -> None:
        """On the training thread, just before `backward` is closed.

        `always_reduces` says that gradients are reduced whatever DDP's own flag says.
        """

    def sample(self) -> None:
        """Set gauges that are quick to read. In the background, just before they are sampled."""

    def sample_device(self) -> None:
        """As `sample`, but on the training thread between steps, and only on an accelerator.

        It is called once a window and about once a second, and never during graph capture.
        """

    def on_window(self, window: MetricsWindow) -> None:
        """On rank 0, on a background thread, with every rank's figures. Must return quickly."""

    def end(self) -> None:
        """On the training thread, after wall time has ended. The record is still open."""

    def on_error(self, error: BaseException) -> None:
        """On the training thread, after `release`, with the error that has ended the run."""

    def release(self) -> None:
        """On the training thread, to remove hooks. Called even if it has been turned off."""

    def on_report(self, summary: Summary | None) -> None:
        """On rank 0's training thread, after the last `on_window`. None if there is no report."""
