"""The report's time and memory, as benchmarks/report_scale.py measures them."""

from __future__ import annotations

import contextlib
import io
from argparse import Namespace
from collections.abc import Iterator
from importlib import import_module

from benchmarks.overhead.tables import Target, print_table, under

_SMALL, _TENTH, _LARGE = (1, 100), (256, 1_000), (256, 10_000)
_HEADINGS = ("Ranks", "Steps", "Record, MB", "CPU, s", "Peak, MB", "Page, MB")


def scale(options: Namespace) -> Iterator[Target]:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        import_module("benchmarks.report_scale").main((_SMALL, _TENTH, _LARGE))
    rows = [line.split() for line in printed.getvalue().splitlines()[1:]]
    print_table("A report with its page", _HEADINGS, rows)
    small, tenth, large = (
        {name: float(cell.replace(",", "")) for name, cell in zip(_HEADINGS, row, strict=True)}
        for row in rows
    )
    yield under("small report: CPU seconds", small["CPU, s"], 1, ".2f")
    yield under("report on 256 ranks of 10,000 steps: CPU seconds", large["CPU, s"], 10, ".2f")
    yield under("the same: peak MB", large["Peak, MB"], 1_500, ".0f")
    # "About ten times", with a tenth more for noise.
    yield under("the same: time over that of 1,000 steps", large["CPU, s"] / tenth["CPU, s"], 11)
