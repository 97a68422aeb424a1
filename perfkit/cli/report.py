from __future__ import annotations

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from perfkit.cli._shared import JsonFlag, print_json, progress
from perfkit.core.errors import PerfKitError
from perfkit.core.garbage import no_collections

if TYPE_CHECKING:
    from perfkit.analysis.step_times import StepTimes
    from perfkit.analysis.summary_types import Summary


def command(
    run: Annotated[str, typer.Argument(help="A run folder, or an fsspec URL such as s3://...")],
    as_json: JsonFlag = False,
    attempt: Annotated[
        int | None, typer.Option(help="The attempt to read; the latest by default.")
    ] = None,
    html: Annotated[
        bool, typer.Option("--html", help="Also write the report as one page that opens offline.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where the page goes; the run folder by default."),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep the report up to date until the run ends.")
    ] = False,
    full: Annotated[
        bool, typer.Option("--full", help="Also show what does not fit one screen.")
    ] = False,
) -> None:
    """Show where a run's time went, while it runs or afterwards."""
    # A large record is millions of objects with no cycle, which each collection would walk.
    with nullcontext() if follow else no_collections():
        _report(run, attempt, as_json=as_json, html=html, output=output, follow=follow, full=full)


def _report(
    run: str,
    attempt: int | None,
    *,
    as_json: bool,
    html: bool,
    output: Path | None,
    follow: bool,
    full: bool,
) -> None:
    from perfkit.analysis.step_times import StepTimes
    from perfkit.analysis.summary import summarise
    from perfkit.core.text import plain_console
    from perfkit.render.terminal import print_line, print_report
    from perfkit.runs.reader import read_run

    console, errors = plain_console(), plain_console(sys.stderr)
    if output:
        _check(output)
    if follow:
        from perfkit.render.follow import watch
        from perfkit.runs.follow import follow as updates

        last = watch(updates(run, attempt), console, errors, as_json=as_json)
        if last is None:
            return
        times, summary = StepTimes(last[0]), last[1]
    else:
        with progress("Reading the ranks' records") as update:
            times = StepTimes(read_run(run, attempt, progress=update))
            summary = summarise(times.run, times)
    if not as_json:
        print_report(summary, console, full=full)
    elif not follow:
        print_json(summary)
    if html or output:
        path = _write_page(summary, times, output)
        print_line(f"HTML report: {path}", errors if as_json else console)


def _check(output: Path) -> None:
    """Before the work, which may take long."""
    from perfkit.runs.layout import RecordName

    if RecordName.parse(output.name):
        raise PerfKitError(f"--output {output} is the name of a record; choose another")
    if output.is_dir():
        raise PerfKitError(f"--output {output} is a folder; give a file's name")


def _write_page(summary: Summary, times: StepTimes, output: Path | None) -> Path:
    from perfkit.render.page import page_name, render_page
    from perfkit.runs.source import is_url

    traces = None
    if summary["traces"]:
        from perfkit.render.page.traces import summarise_traces

        with progress("Reading the traces") as update:
            traces = summarise_traces(summary, times.run, update)
    folder = Path() if is_url(summary["path"]) else Path(summary["path"])
    path = output or folder / page_name(summary["attempt"])
    page = render_page(summary, times, traces)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(page)
    except OSError as error:
        raise PerfKitError(
            f"cannot write {path}: {error.strerror}; try another --output"
        ) from error
    return path
