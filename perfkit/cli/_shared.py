"""What the subcommands have in common."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


@contextmanager
def progress(description: str) -> Iterator[Callable[[float, float], None]]:
    """Yield `update(done, total)`, which draws a bar if standard error is a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
