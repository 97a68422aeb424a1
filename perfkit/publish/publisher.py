"""The monitor that hands each window to the user's loggers and to their wandb run."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

from perfkit.analysis.time_left import TimeLeft
from perfkit.core.context import RunContext
from perfkit.core.monitor import NEVER, Monitor
from perfkit.core.phases import PHASES
from perfkit.publish.loggers import Row, Sink
from perfkit.publish.metrics import ETA_KEY, STEP_KEY, phases_in, summary_row, window_row
from perfkit.publish.wandb_run import WandbRun, active_run

if TYPE_CHECKING:
    from perfkit.analysis.summary_types import Summary
    from perfkit.ranks.metrics_window import MetricsWindow

# One window goes out with each step, so only a burst from a stalled exchange has to wait.
_MOST_ROWS = 1_024
# Classes whose rows may come in any order, by how their names begin.
_TAKE_PAST_STEPS = ("tensorboard", "csv", "mlflow")


class _Logger:
    def __init__(self, sink: Sink, name: str) -> None:
        self.name = name
        self._last_step = -1
        self._takes_past_steps = any(
            cls.__name__.lower().startswith(_TAKE_PAST_STEPS) for cls in type(sink.logger).__mro__
        )

    def log(self, sink: Sink, row: Row, now: int) -> None:
        """A window arrives some steps after its end, and an unknown logger may not go back."""
        if self._takes_past_steps:
            self._last_step = int(row[STEP_KEY])
        else:
            self._last_step = max(now - sink.steps_behind, self._last_step + 1)
        sink.log(sink.logger, dict(row), self._last_step)


class Publisher(Monitor):
    name = "publishing"

    @classmethod
    def is_wanted(cls, context: RunContext) -> bool:
        return context.rank == 0 and context.job.loggers is not None

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        assert context.job.loggers
        self._find_sinks = context.job.loggers.sinks
        self._find_runs = context.job.loggers.wandb_runs
        self._rows: deque[Row] = deque(maxlen=_MOST_ROWS)
        self._phases: set[str] = set()
        self._now = 0
        job = context.job
        knows_its_end = job.last_step is not None and "steps" in job.topics
        self._time_left = TimeLeft(job.first_step, job.last_step or 0) if knows_its_end else None
        # Both by the id of the user's object.
        self._loggers: dict[int, _Logger] = {}
        self._runs: dict[int, WandbRun] = {}

    def begin(self, step: int) -> None:
        self._note_runs()

    def on_window(self, window: MetricsWindow) -> None:
        self._now = max(self._now, window.step)
        if not (self._runs or self._current_runs() or list(self._find_sinks())):
            return
        self._phases.update(phases_in(window))
        if row := window_row(window, self._context.job.topics, self._phases):
            if self._time_left:
                phases_ms = {phase: window.mean[phase] for phase in PHASES}
                left_s = self._time_left.after_window(window.step, window.mean["steps"], phases_ms)
                row[ETA_KEY] = round(left_s, 1)
            if len(self._rows) == _MOST_ROWS:
                self._context.count_dropped("logging windows on their way to the loggers")
            self._rows.append(row)
            self._context.call_at_next_step()

    def between_steps(self, step: int) -> int:
        if self._rows:
            with self._context.booked_to("logging"):
                self._publish(self._rows.popleft(), step)
        return step + 1 if self._rows else NEVER

    def on_report(self, summary: Summary | None) -> None:
        while self._rows:
            self._publish(self._rows.popleft(), self._now)
        self._note_runs()
        values = summary_row(summary, self._context.job.topics) if summary else {}
        for run in self._runs.values():
            self._context.guarded(run.name, run.summarise)(values)
            run.release()

    def release(self) -> None:
        report_will_come = self._context.guarded(self.name, lambda: True)()
        if not report_will_come:
            for run in self._runs.values():
                run.release()

    def _current_runs(self) -> list[Any]:
        runs = [run for run in self._find_runs() if run is not None] or [active_run()]
        return [run for run in runs if run is not None]

    def _note_runs(self) -> None:
        for run in self._current_runs():
            if id(run) not in self._runs:
                self._runs[id(run)] = WandbRun.of(self._context, run)
                self._context.finish_first_at_exit()  # wandb's own handler would close the run.

    def _publish(self, row: Row, now: int) -> None:
        self._note_runs()
        for sink in self._find_sinks():
            logger = self._logger_for(sink)
            self._context.guarded(logger.name, logger.log)(sink, row, now)
        for run in self._runs.values():
            self._context.guarded(run.name, run.log)(row, now)

    def _logger_for(self, sink: Sink) -> _Logger:
        if id(sink.logger) not in self._loggers:
            # The guard turns things off by name, so two loggers of one class need one each.
            name = f"publishing to {type(sink.logger).__name__}"
            if any(other.name == name for other in self._loggers.values()):
                name += f" (logger {len(self._loggers) + 1})"
            self._loggers[id(sink.logger)] = _Logger(sink, name)
        return self._loggers[id(sink.logger)]
