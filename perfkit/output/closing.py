"""The report that rank 0 prints when training ends."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from perfkit.output.text import plain_console, printable
from perfkit.recording.part import Host, Part

if TYPE_CHECKING:
    from perfkit.recording.journal import Journal

# About two seconds of reading. A larger record is left for `perfkit report`.
_MOST_BYTES = 48 << 20


class ClosingReport(Part):
    """Reads the record in `close`, so that a frozen disk cannot hold up the exit."""

    name = "the closing report"
    period_s = 3600.0
    close_within_s = 5.0

    def __init__(self, host: Host, journal: Journal) -> None:
        self._host = host
        self._journal = journal
        self.summary: dict[str, Any] | None = None

    def close(self) -> None:
        from perfkit.analysis.summary import summarise
        from perfkit.runs.reader import read_run

        folder = self._host.run_folder()
        if folder is None or not self._journal.is_whole:
            return
        if folder.record(0).stat().st_size * self._host.world_size <= _MOST_BYTES:
            self.summary = summarise(read_run(folder.path, folder.attempt))

    def print(self) -> None:
        from perfkit.output.terminal import print_report

        folder = self._host.run_folder()
        if self.summary:
            console = plain_console(sys.stdout)
            console.print()
            print_report(self.summary, console, self._host.topics)
        elif folder and self._journal.is_whole:
            print(
                printable(
                    f"perfkit: too large a run to sum up here. See: perfkit report {folder.path}"
                )
            )
