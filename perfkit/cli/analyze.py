from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from perfkit.cli._shared import JsonFlag, print_json, progress
from perfkit.errors import PerfKitError


def command(
    path: Annotated[
        str,
        typer.Argument(help="A run folder, a Kineto trace, Ascend output, or a folder of those."),
    ],
    attempt: Annotated[
        int | None, typer.Option(help="Of a run: an attempt other than the latest.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show compute, communication, idle time and top kernels in traces, by rank and step."""
    from perfkit.analysis.traces import analyze_traces
    from perfkit.output.traces import print_traces
    from perfkit.text import plain_console

    if "://" in path:
        raise PerfKitError(f"{path} is not local; download the traces first")
    with progress("Reading traces") as update:
        summary = analyze_traces(Path(path), update, attempt=attempt)
    if as_json:
        print_json(summary)
    else:
        print_traces(summary, plain_console())
