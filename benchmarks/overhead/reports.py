"""The report's time and memory, as benchmarks/report_scale.py measures them."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator

from benchmarks import report_scale
from benchmarks.overhead.tables import Target, print_table, under

_HEADINGS = ("Ranks", "Steps", "Record", "Record, MB", "CPU, s", "Peak, MB", "Page, MB")


def scale(options: Namespace) -> Iterator[Target]:
    cpu_s, peak_mb, rows = {}, {}, []
    for size in report_scale.SIZES:
        ranks, steps, kind = size
        record_mb, cpu_s[size], peak_mb[size], page_mb = report_scale.measure(*size)
        figures = (
            f"{record_mb:.1f}",
            f"{cpu_s[size]:.2f}",
            f"{peak_mb[size]:,.0f}",
            f"{page_mb:.2f}",
        )
        rows.append((f"{ranks:,}", f"{steps:,}", kind, *figures))
    print_table("A report with its page", _HEADINGS, rows)
    yield under("small report: CPU seconds", cpu_s[1, 100, "full"], 1, ".2f")
    for kind in ("plain", "full"):
        name = f"report on 256 ranks of 10,000 steps, {kind}"
        yield under(f"{name}: CPU seconds", cpu_s[256, 10_000, kind], 10, ".2f")
        yield under(f"{name}: peak MB", peak_mb[256, 10_000, kind], 1_500, ".0f")
    ratio = cpu_s[256, 10_000, "full"] / cpu_s[256, 1_000, "full"]
    # "About ten times", with a tenth more for noise.
    yield under("the same: time over that of 1,000 steps", ratio, 11)
