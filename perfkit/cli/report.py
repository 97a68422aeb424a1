from __future__ import annotations

from typing import Annotated

import typer

from perfkit.cli._shared import JsonFlag, print_json, progress


def command(
    run: Annotated[str, typer.Argument(help="A run folder, or an fsspec URL such as s3://...")],
    as_json: JsonFlag = False,
    attempt: Annotated[
        int | None, typer.Option(help="The attempt to read; the latest by default.")
    ] = None,
) -> None:
    """Show where a run's time went, while it runs or afterwards."""
    from perfkit.analysis.summary import summarise
    from perfkit.output.terminal import print_report
    from perfkit.output.text import plain_console
    from perfkit.runs.reader import read_run

    with progress("Reading the ranks' records") as update:
        summary = summarise(read_run(run, attempt, progress=update))
    if as_json:
        print_json(summary)
    else:
        print_report(summary, plain_console())
