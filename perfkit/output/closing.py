"""The report that rank 0 prints, and the page that it writes, when training ends."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perfkit.guard import Guard
from perfkit.recording.part import Host, Part
from perfkit.recording.worker import Worker
from perfkit.text import plain_console

if TYPE_CHECKING:
    from perfkit.analysis.account import Account
    from perfkit.recording.journal import Journal

# About two seconds of reading. A larger record is left for `perfkit report`.
_MOST_BYTES = 48 << 20
# The page is given up this long before the closing report itself would be.
_MARGIN_S = 0.5


class ClosingReport(Part):
    """Reads the record in `close`, so that a frozen disk cannot hold up the exit."""

    name = "the closing report"
    period_s = 3600.0
    close_within_s = 5.0

    def __init__(self, host: Host, journal: Journal) -> None:
        self._host = host
        self._journal = journal
        self._page = _Page()
        self._page_worker: Worker | None = None
        self.summary: dict[str, Any] | None = None

    def tick(self) -> None:
        """The page's thread starts now, since an interpreter that is exiting may start none."""
        if self._page_worker is None:
            self._page_worker = Worker(self._page, Guard())
            self._page_worker.start()

    def close(self) -> None:
        deadline_s = time.monotonic() + self.close_within_s - _MARGIN_S
        try:
            self._sum_up()
        finally:
            if self._page_worker:
                self._page.close_within_s = round(max(deadline_s - time.monotonic(), 0.1), 1)
                self._page_worker.stop()

    def _sum_up(self) -> None:
        from perfkit.analysis.account import Account
        from perfkit.analysis.summary import summarise
        from perfkit.runs.reader import read_run

        folder = self._host.run_folder()
        if folder is None or not self._journal.is_whole:
            return
        self._journal.flush(last=True)  # What went wrong in the exchange, which closes later.
        if folder.record(0).stat().st_size * self._host.world_size <= _MOST_BYTES:
            account = Account(read_run(folder.path, folder.attempt))
            self.summary = summarise(account.run, account)
            self._page.source = self.summary, account

    def print(self) -> None:
        from perfkit.output.terminal import print_line, print_report

        folder = self._host.run_folder()
        console = plain_console(sys.stdout)
        if self.summary:
            console.print()
            print_report(self.summary, console, self._host.topics)
            if self._page.path:
                print_line(f"HTML report: {self._page.path}", console)
        elif folder and self._journal.is_whole:
            command = f"perfkit report {folder.path} --html"
            print_line(f"perfkit: too large a run to sum up here. See: {command}", console)


class _Page(Part):
    """With its own thread and guard, so that neither a fault nor a frozen write costs the table."""

    name = "the HTML report"
    period_s = 3600.0

    def __init__(self) -> None:
        self.source: tuple[dict[str, Any], Account] | None = None
        self.path: Path | None = None

    def close(self) -> None:
        if self.source is None:
            return
        from perfkit.output.page import page_name, render_page

        (summary, account), self.source = self.source, None
        path = Path(summary["path"]) / page_name(summary["attempt"])
        path.write_bytes(render_page(summary, account))
        self.path = path
