"""A running job's report, kept up to date in a terminal, a log or a pipe."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.segment import Segment

from perfkit.analysis.summary import summarise
from perfkit.analysis.summary_types import Summary
from perfkit.render import terminal
from perfkit.render.screen import encodable, text
from perfkit.runs.follow import Update
from perfkit.runs.record import Run

#: Shows a summary, or if there is none yet, what is waited for.
Show = Callable[[Summary | None, str], None]

# Nobody watches a log, so it gets a line only this often, or when the findings change.
_LOG_EVERY_S = 30.0


def watch(
    updates: Iterable[Update], console: Console, errors: Console, *, as_json: bool
) -> tuple[Run, Summary] | None:
    """Show each update until there are no more or Ctrl-C is pressed, and give the last."""
    if as_json:
        view = _json_lines(console, errors)
    else:
        view = _screen(console) if console.is_interactive else _log(console)
    last, remark = None, ""
    with suppress(KeyboardInterrupt), view as show:
        for update in updates:
            if update.run is None:
                show(None, f"Waiting: {update.remark}.")
            elif update.remark:
                remark = update.remark
            else:
                last = update.run, summarise(update.run)
                show(last[1], "")
    if remark:
        terminal.print_line(remark, errors)
    return last


@contextmanager
def _json_lines(console: Console, errors: Console) -> Iterator[Show]:
    def show(summary: Summary | None, waiting: str) -> None:
        if summary:
            print(json.dumps(summary, allow_nan=False), file=console.file, flush=True)
        else:
            terminal.print_line(waiting, errors)

    yield show


@contextmanager
def _log(console: Console) -> Iterator[Show]:
    logged_s, causes = -_LOG_EVERY_S, None

    def show(summary: Summary | None, waiting: str) -> None:
        nonlocal logged_s, causes
        if summary is None:
            terminal.print_line(waiting, console)
        elif summary["status"] == "incomplete":
            found = [(finding["cause"], finding["ranks"]) for finding in summary["findings"]]
            if found != causes or time.monotonic() >= logged_s + _LOG_EVERY_S:
                top = [finding["message"] for finding in summary["findings"][:1]]
                terminal.print_line(". ".join([terminal.heading(summary).plain, *top]), console)
                logged_s, causes = time.monotonic(), found

    yield show


@contextmanager
def _screen(console: Console) -> Iterator[Show]:
    """On the terminal's alternate screen, so that only the last report stays in its history."""
    screen = _Screen()
    with Live(screen, console=console, screen=True, refresh_per_second=1) as live:

        def show(summary: Summary | None, waiting: str) -> None:
            screen.state = (
                encodable(summary, console),
                encodable(waiting, console),
                time.monotonic(),
            )
            live.refresh()

        yield show


class _Screen:
    """As much of the report as fits, above a line that says how fresh it is."""

    def __init__(self) -> None:
        self.state: tuple[Summary | None, str, float] = None, "Reading...", time.monotonic()
        self._drawn: tuple[object, list[list[Segment]]] = None, []

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        summary, waiting, updated_s = self.state
        width, options = options.max_width, options.reset_height()
        if self._drawn[0] != (updated_s, width):
            body = terminal.render_report(summary, console, full=True) if summary else text(waiting)
            self._drawn = (updated_s, width), console.render_lines(body, options, pad=False)
        lines, room = self._drawn[1], max(console.height - 1, 1)
        for line in lines[:room]:
            yield from line
            yield Segment.line()
        age = f"Updated {time.monotonic() - updated_s:.0f} s ago. " * bool(summary)
        cut = f"{len(lines) - room} more lines. " * (len(lines) > room + 1)
        yield text(f"{age}{cut}Ctrl-C stops following.", "dim")
