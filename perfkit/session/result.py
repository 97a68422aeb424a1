"""A run's report, for the script that trained it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from perfkit.runs.layout import RunFolder

if TYPE_CHECKING:
    from perfkit.analysis.summary_types import Summary


class RunResult:
    """It outlives the session, and holds nothing of it."""

    def __init__(self) -> None:
        self.has_ended = False
        self._folder: RunFolder | None = None
        self._summary: Summary | None = None

    def end(self, folder: RunFolder | None, summary: Summary | None) -> None:
        self.has_ended, self._folder, self._summary = True, folder, summary

    @property
    def report(self) -> dict[str, Any] | None:
        """Where there was no closing report, as on other ranks than 0, the folder is read."""
        from perfkit.analysis.report import as_json, read_report

        if self._summary is not None:
            return as_json(self._summary)
        return read_report(self._folder.path, self._folder.attempt) if self._folder else None
