"""What a loader's workers did, from the record's `workers` lines."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from typing import NamedTuple

from perfkit.analysis.stacks import Stack, add_nodes
from perfkit.core.phases import WORKER_PARTS
from perfkit.runs.record import RankRecord
from perfkit.runs.workers_line import WorkersLine, WorkerTotals

# A worker is slow at this many times the others' usual batch, and this much more. With fewer
# batches than this, that may be chance.
_SLOW_WORKER_RATIO, _SLOW_WORKER_BY_S, _LEAST_BATCHES = 1.5, 0.002, 5
# Slow batches that are more than this share of them all are not rare.
_RARE_SHARE = 0.25
READING, COLLATING, HANDING_OVER = WORKER_PARTS


class WorkerSampled(NamedTuple):
    stack: Stack
    part: str
    in_slow_batch: bool
    seconds: float
    samples: int


class SlowWorker(NamedTuple):
    number: int
    batch_s: float
    others_batch_s: float


@dataclass
class LoaderWork:
    """Of one kind of loader, on one rank or on several."""

    dataset: str
    #: By line and worker.
    rows: list[Sequence[WorkerTotals]] = field(default_factory=list)
    sampled: list[WorkerSampled] = field(default_factory=list)

    @property
    def count(self) -> int:
        return len(self.rows[0])

    @cached_property
    def totals(self) -> WorkerTotals:
        return _added_up([each for row in self.rows for each in row])

    @cached_property
    def by_worker(self) -> list[WorkerTotals]:
        return [_added_up(column) for column in zip(*self.rows, strict=True)]

    @property
    def work_s(self) -> float:
        """Handing over goes on beside a batch or after it, and must not count twice."""
        totals = self.totals
        beside_s = min(totals.handing_over_s, max(totals.cpu_s - totals.own_cpu_s, 0))
        return totals.busy_s + totals.handing_over_s - beside_s

    @property
    def busy_share(self) -> float:
        return self.work_s / max(self.totals.alive_s, self.work_s)

    @property
    def states(self) -> dict[str, float]:
        """Shares of the time in batches. A library's threads compute for the worker."""
        totals = self.totals
        queued = min(totals.queued_s / totals.busy_s, 1)
        computing = min(totals.cpu_s / totals.busy_s, 1 - queued)
        return {"computing": computing, "blocked": 1 - queued - computing, "queued": queued}

    @cached_property
    def scaled(self) -> list[WorkerSampled]:
        """The samples, as they share out `work_s`."""
        handing_over_s = min(self.totals.handing_over_s, self.work_s)
        scaled: list[WorkerSampled] = []
        for is_handing_over, whole_s in (
            (True, handing_over_s),
            (False, self.work_s - handing_over_s),
        ):
            group = [s for s in self.sampled if (s.part == HANDING_OVER) == is_handing_over]
            if sampled_s := sum(each.seconds for each in group):
                scaled += [s._replace(seconds=s.seconds * whole_s / sampled_s) for s in group]
        return scaled if any(each.part != HANDING_OVER for each in scaled) else []

    @property
    def parts(self) -> dict[str, float] | None:
        """Shares of `work_s`. None if no sample landed in a batch."""
        if not (whole_s := sum(each.seconds for each in self.scaled)):
            return None
        return {
            part: sum(each.seconds for each in self.scaled if each.part == part) / whole_s
            for part in WORKER_PARTS
        }

    @property
    def slow_worker(self) -> SlowWorker | None:
        usual_s = {
            number: each.median_s
            for number, each in enumerate(self.by_worker)
            if each.batches >= _LEAST_BATCHES and each.median_s
        }
        if len(usual_s) < 2:
            return None
        number = max(usual_s, key=usual_s.__getitem__)
        others_s = median(each_s for other, each_s in usual_s.items() if other != number)
        if usual_s[number] < max(_SLOW_WORKER_RATIO * others_s, others_s + _SLOW_WORKER_BY_S):
            return None
        # One that only gets less of a core is no slower at its work.
        own_s = {
            n: (w.busy_s - w.queued_s) / w.batches
            for n, w in enumerate(self.by_worker)
            if n in usual_s
        }
        if own_s.pop(number) < _SLOW_WORKER_RATIO * median(own_s.values()):
            return None
        return SlowWorker(number, usual_s[number], others_s)

    @property
    def has_rare_slow_batches(self) -> bool:
        totals = self.totals
        return 0 < totals.slow_batches <= _RARE_SHARE * totals.batches and not self.slow_worker


def busiest(records: Iterable[RankRecord], *, trains: bool) -> LoaderWork | None:
    """Of the training loaders or the others: the one whose workers each had the most to do."""
    works: dict[tuple[str, int], LoaderWork] = {}
    for record in records:
        for line, sampled in _read(record):
            if line["trains"] == trains:
                key = line["dataset"], len(line["workers"])
                work = works.setdefault(key, LoaderWork(line["dataset"]))
                work.rows.append(line["workers"])
                work.sampled += sampled
    worked = [work for work in works.values() if work.totals.batches and work.totals.busy_s]
    return max(worked, key=lambda work: work.totals.busy_s / work.count, default=None)


def _read(record: RankRecord) -> Iterator[tuple[WorkersLine, list[WorkerSampled]]]:
    stacks: dict[int | None, Stack] = {None: ()}
    for line in record.lines_of(WorkersLine):
        add_nodes(stacks, line.get("first", 0), line.get("nodes", ()))
        rows = (row for row in line.get("samples", ()) if row[0] in stacks and row[3])
        yield line, [WorkerSampled(stacks[row[0]], *row[1:]) for row in rows]


def _added_up(rows: Sequence[WorkerTotals]) -> WorkerTotals:
    sums = WorkerTotals._make(map(sum, zip(*rows, strict=True)))
    batches_by_median: dict[float, int] = defaultdict(int)
    for row in rows:
        batches_by_median[row.median_s] += row.batches * bool(row.median_s)
    # The median of the medians, each counted for its batches.
    left, median_s = sum(batches_by_median.values()) / 2, 0.0
    for median_s in sorted(batches_by_median):
        if (left := left - batches_by_median[median_s]) < 0:
            break
    return sums._replace(median_s=median_s, slowest_s=max(row.slowest_s for row in rows))
