"""The part that hands each window to the user's loggers and to their wandb run."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from perfkit.output.metrics import STEP_KEY, Row, phases_in, summary_row, window_row
from perfkit.output.wandb_run import WandbRun, active_run
from perfkit.recording.part import NEVER, Host, Part

if TYPE_CHECKING:
    from perfkit.ranks.windows import Window

# One window goes out with each step, so only a burst from a stalled exchange has to wait.
_MOST_ROWS = 1_024
# Classes whose rows may come in any order, by how their names begin.
_TAKE_PAST_STEPS = ("tensorboard", "csv", "mlflow")


@dataclass(frozen=True)
class Sink:
    """One of the user's loggers, other than wandb's."""

    logger: Any
    #: Called with the logger, a row and a step.
    log: Callable[[Any, Row, int], object]
    #: How far the step that the framework last logged at is behind the number of finished steps.
    steps_behind: int = 0


def is_wandb(logger: Any) -> bool:
    """Whether this is a framework's logger for wandb, whose run goes in `wandb_runs`."""
    kind: type = type(logger)
    return _is_wandb_class(kind)


@lru_cache(maxsize=16)
def _is_wandb_class(kind: type) -> bool:
    return any(cls.__name__ in ("WandbLogger", "WandBTracker") for cls in kind.__mro__)


class _Logger:
    def __init__(self, sink: Sink, name: str) -> None:
        self.name = name
        self._sink = sink
        self._last_step = -1
        self._takes_past_steps = any(
            cls.__name__.lower().startswith(_TAKE_PAST_STEPS) for cls in type(sink.logger).__mro__
        )

    def log(self, row: Row, now: int) -> None:
        """A window arrives some steps after its end, and an unknown logger may not go back."""
        if self._takes_past_steps:
            self._last_step = int(row[STEP_KEY])
        else:
            self._last_step = max(now - self._sink.steps_behind, self._last_step + 1)
        self._sink.log(self._sink.logger, dict(row), self._last_step)


class Publisher(Part):
    """For rank 0. With no `wandb_runs`, it publishes to the active wandb run, if there is one.

    `sinks` and `wandb_runs` are asked again for each window, from any thread, since loggers can be
    set up late. They should only read attributes.
    """

    name = "publishing"

    def __init__(
        self,
        host: Host,
        sinks: Callable[[], Iterable[Sink]] = tuple,
        wandb_runs: Callable[[], Iterable[Any]] = tuple,
    ) -> None:
        self._host = host
        self._find_sinks = sinks
        self._find_runs = wandb_runs
        self._rows: deque[Row] = deque(maxlen=_MOST_ROWS)
        self._phases: set[str] = set()
        self._now = 0
        # Both by the id of the user's object, which the value keeps alive.
        self._loggers: dict[int, _Logger] = {}
        self._runs: dict[int, WandbRun] = {}

    def begin(self, step: int) -> None:
        self._note_runs()

    def on_window(self, window: Window) -> None:
        self._now = max(self._now, window.step)
        if not (self._runs or self._current_runs() or list(self._find_sinks())):
            return
        self._phases.update(phases_in(window))
        if row := window_row(window, self._host.topics, self._phases):
            if len(self._rows) == _MOST_ROWS:
                self._host.write("dropped", what="windows on their way to the loggers", count=1)
            self._rows.append(row)
            self._host.nudge()

    def between_steps(self, step: int) -> int:
        if self._rows:
            with self._host.booked_to("logging"):
                self._publish(self._rows.popleft(), step)
        return step + 1 if self._rows else NEVER

    def on_report(self, summary: dict[str, Any] | None) -> None:
        while self._rows:
            self._publish(self._rows.popleft(), self._now)
        self._note_runs()
        values = summary_row(summary, self._host.topics) if summary else {}
        for run in self._runs.values():
            self._host.guarded(run.name, run.summarise)(values)
            run.release()

    def release(self) -> None:
        report_will_come = self._host.guarded(self.name, lambda: True)()
        if not report_will_come:
            for run in self._runs.values():
                run.release()

    def _current_runs(self) -> list[Any]:
        runs = [run for run in self._find_runs() if run is not None] or [active_run()]
        return [run for run in runs if run is not None]

    def _note_runs(self) -> None:
        for run in self._current_runs():
            if id(run) not in self._runs:
                self._runs[id(run)] = WandbRun.of(self._host, run)
                self._host.finish_first_at_exit()  # wandb's own handler would close the run.

    def _publish(self, row: Row, now: int) -> None:
        self._note_runs()
        loggers = [self._logger_for(sink) for sink in self._find_sinks()]
        targets: list[_Logger | WandbRun] = [*loggers, *self._runs.values()]
        for target in targets:
            self._host.guarded(target.name, target.log)(row, now)

    def _logger_for(self, sink: Sink) -> _Logger:
        if id(sink.logger) not in self._loggers:
            # The guard turns things off by name, so two loggers of one class need one each.
            name = f"publishing to {type(sink.logger).__name__}"
            if any(other.name == name for other in self._loggers.values()):
                name += f" (logger {len(self._loggers) + 1})"
            self._loggers[id(sink.logger)] = _Logger(sink, name)
        return self._loggers[id(sink.logger)]
