"""The page's tables of start-up, warm-up and goodput."""

from __future__ import annotations

from perfkit.analysis.summary_types import Summary
from perfkit.analysis.whole_job_types import Goodput
from perfkit.render import whole_job
from perfkit.render.page.tables import Table


def startup(run: Summary) -> Table:
    rows = [
        [row["kind"], whole_job.place(row), row["function"] or "", f"{row['seconds']:,.2f}"]
        for row in run["startup"]
    ]
    return Table(["start-up", "where", "calling", "s"], rows, words=3)


def warm_up(run: Summary) -> Table:
    rows = [
        [whole_job.warm_up_place(row), f"{row['seconds']:,.2f}"] for row in run["warm_up_lines"]
    ]
    return Table(["warm-up", "s"], rows)


def goodput(figures: Goodput) -> Table:
    seconds = {"steps that were kept": figures["kept_s"], **figures["lost_s"]}
    rows = [
        [whole_job.LOSS_TITLES.get(kind, kind), f"{s:,.2f}", f"{s / figures['total_s']:.1%}"]
        for kind, s in seconds.items()
        if s
    ]
    return Table(["time in", "s", "share"], rows)
