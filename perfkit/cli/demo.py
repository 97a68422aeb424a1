from __future__ import annotations

import os
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from perfkit.cli._shared import JsonFlag, print_json
from perfkit.core.errors import PerfKitError
from perfkit.settings.environment import VARIABLE


def command(
    folder: Annotated[
        str | None,
        typer.Option(
            "--dir",
            metavar="DIR",
            help="Where the runs `before` and `after` go; by default a new folder in perfkit_runs.",
        ),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(help="Steps in each run; by default what fits in about a minute.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a small model, find its bottleneck, apply the advice and measure the gain."""
    from perfkit.core.text import plain_console
    from perfkit.demo.narration import Narrator

    if steps is not None and steps < 1:
        raise PerfKitError(f"--steps must be at least 1, got {steps}")
    path = _writable_folder(folder)
    # A PERFKIT that was meant for real runs must not trace or upload these, nor turn them off.
    os.environ.pop(VARIABLE, None)
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        narrator = Narrator(plain_console())
        narrator.opening()  # Before the seconds that importing torch takes.
        from perfkit.demo.tour import take_tour

        result = take_tour(path, steps, narrator)
        narrator.closing(result)
    if as_json:
        print_json(result)


def _writable_folder(given: str | None) -> Path:
    from perfkit.runs.layout import DEFAULT_PARENT, new_default_path

    if given is not None and (not given.strip() or "://" in given):
        raise PerfKitError(f"--dir must be a local folder, got {given!r}")
    try:
        path = Path(given).expanduser() if given else new_default_path(Path())
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise PerfKitError(
            f"cannot write to {given or DEFAULT_PARENT}: {error.strerror}; choose another --dir"
        ) from None
    return path
