from __future__ import annotations

from typing import Annotated

import typer

from perfkit.cli._shared import JsonFlag, print_json, progress


def command(
    folder: Annotated[
        str, typer.Argument(help="A folder or an fsspec URL with runs under it, at any depth.")
    ] = ".",
    as_json: JsonFlag = False,
) -> None:
    """Show one row for each run under a folder: its pace, top finding and settings."""
    from perfkit.analysis.listing import list_runs
    from perfkit.core.text import plain_console
    from perfkit.render.listing import render_listing
    from perfkit.render.screen import encodable

    with progress("Reading the runs") as update:
        runs = list_runs(folder, update)
    if as_json:
        print_json(runs)
    else:
        console = plain_console()
        console.print(render_listing(encodable(runs, console), folder, console.width))
