"""The report that rank 0 prints, and the page that it writes, when training ends."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from perfkit.core.context import RunContext
from perfkit.core.guard import Guard
from perfkit.core.streams import print_or_drop
from perfkit.core.text import plain_console
from perfkit.core.worker import BackgroundTask, Worker

if TYPE_CHECKING:
    from rich.console import Console

    from perfkit.analysis.step_times import StepTimes
    from perfkit.analysis.summary_types import Summary
    from perfkit.recording.record_writer import RecordWriter

# About two seconds of reading. A larger record is left for `perfkit report`.
_MOST_BYTES = 48 << 20
_MOST_EARLIER_BYTES = 24 << 20
# The page is given up this long before the closing report itself would be.
_MARGIN_S = 0.5


class ClosingReport(BackgroundTask):
    """Reads the record in `close`, so that a frozen disk cannot hold up the exit."""

    name = "the closing report"
    period_s = 3600.0
    close_within_s = 5.0

    def __init__(self, context: RunContext, record_writer: RecordWriter, guard: Guard) -> None:
        self._guard, self._worker = guard, Worker(self, guard)
        self._context = context
        self._record_writer = record_writer
        self._page = _Page()
        self._page_worker = Worker(self._page, Guard())
        self._summary: Summary | None = None

    def start(self) -> None:
        self._worker.start()
        self._page_worker.start()  # Now, since an interpreter that is exiting may start no thread.

    def finish(self, prints: bool = True) -> Summary | None:
        """Once the record has ended: make the report, print it and give it."""
        self._worker.stop()
        if prints:
            self._guard.run(self.name, print_or_drop, sys.stdout, self._print)
        return self._summary

    def close(self) -> None:
        deadline_s = time.monotonic() + self.close_within_s - _MARGIN_S
        try:
            self._sum_up()
        finally:
            self._page.close_within_s = round(max(deadline_s - time.monotonic(), 0.1), 1)
            self._page_worker.stop()

    def _sum_up(self) -> None:
        from perfkit.analysis.step_times import StepTimes
        from perfkit.analysis.summary import summarise
        from perfkit.runs.reader import read_run

        folder = self._context.run_folder()
        if folder is None or not self._record_writer.is_whole:
            return
        self._record_writer.flush(last=True)  # What went wrong in the exchange, which closes later.
        if folder.record(0).stat().st_size * self._context.world_size <= _MOST_BYTES:
            run = read_run(folder.path, folder.attempt)
            run.most_earlier_bytes = _MOST_EARLIER_BYTES
            times = StepTimes(run)
            self._summary = summarise(times.run, times)
            self._page.source = self._summary, times

    def _print(self) -> None:
        console = plain_console(sys.stdout)
        vars(console)["on_broken_pipe"] = _raise_broken_pipe  # rich's own exits the process.
        with console:  # All in one write.
            self._print_to(console)

    def _print_to(self, console: Console) -> None:
        from perfkit.render.terminal import print_line, print_report

        folder = self._context.run_folder()
        if self._summary:
            console.print()
            print_report(self._summary, console, self._context.job.topics)
            if self._page.path:
                print_line(f"HTML report: {self._page.path}", console)
        elif folder and self._record_writer.is_whole:
            command = f"perfkit report {folder.path} --html"
            print_line(f"perfkit: too large a run to sum up here. See: {command}", console)


def _raise_broken_pipe() -> None:
    raise BrokenPipeError


class _Page(BackgroundTask):
    """With its own thread and guard, so that neither a fault nor a frozen write costs the table."""

    name = "the HTML report"
    period_s = 3600.0

    def __init__(self) -> None:
        self.source: tuple[Summary, StepTimes] | None = None
        self.path: Path | None = None

    def close(self) -> None:
        if self.source is None:
            return
        from perfkit.render.page import page_name, render_page

        (summary, times), self.source = self.source, None
        path = Path(summary["path"]) / page_name(summary["attempt"])
        path.write_bytes(render_page(summary, times))
        self.path = path
