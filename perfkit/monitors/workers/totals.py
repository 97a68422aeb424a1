"""Adding up what the workers of one loader send, into lines of the record."""

from __future__ import annotations

from collections import defaultdict, deque
from statistics import median

from perfkit.core.phases import WORKER_PARTS
from perfkit.monitors.call_tree import CallTree
from perfkit.monitors.workers.probe import Message, Totals
from perfkit.runs.workers_line import WorkerSample, WorkersLine, WorkerTotals

# A batch is slow at this many times the loader's median, and this much over it. The scheduler's
# own jitter is neither.
_SLOW_RATIO, _SLOW_BY_S = 3.0, 0.02
_USUAL_OF_BATCHES = 200


class LoaderTotals:
    """Of loaders that are alike, since a trainer may make a new one for each validation."""

    def __init__(self, workers: int, tree: CallTree | None) -> None:
        self._workers, self._tree = workers, tree
        self._recent_s: deque[float] = deque(maxlen=_USUAL_OF_BATCHES)
        self._unwritten: list[tuple[int, Message]] = []

    def add(self, worker: int, message: Message, before: Totals) -> None:
        """`before` is the last that this process sent."""
        added = Totals._make(now - then for now, then in zip(message.totals, before, strict=True))
        self._recent_s += message.batches_s
        self._unwritten.append((worker, message._replace(totals=added)))

    def take_line(self, dataset: str, *, trains: bool) -> WorkersLine | None:
        messages, self._unwritten = self._unwritten, []
        if not messages:
            return None
        usual_s = median(self._recent_s) if self._recent_s else 0.0
        slow_s = max(_SLOW_RATIO * usual_s, usual_s + _SLOW_BY_S)
        by_worker = [[m for worker, m in messages if worker == n] for n in range(self._workers)]
        line = WorkersLine(
            kind="workers",
            trains=trains,
            dataset=dataset,
            workers=[_added_up(each, usual_s, slow_s) for each in by_worker],
        )
        if self._tree:
            line["samples"] = _samples(self._tree, [message for _, message in messages], slow_s)
            line["first"], line["nodes"] = self._tree.take_new_nodes()
        return line


def _added_up(messages: list[Message], usual_s: float, slow_s: float) -> WorkerTotals:
    sums = Totals._make(map(sum, zip(Totals(), *(m.totals for m in messages), strict=True)))
    batches_s = [length_s for message in messages for length_s in message.batches_s]
    slow = [length_s for length_s in batches_s if length_s > slow_s]
    seconds = (
        *sums[1:],
        median(batches_s) if batches_s else 0.0,
        sum(slow) - usual_s * len(slow),
        max(slow, default=0.0),
    )
    return WorkerTotals(sums.batches, len(slow), *(round(max(each, 0), 5) for each in seconds))


def _samples(tree: CallTree, messages: list[Message], slow_s: float) -> list[WorkerSample]:
    groups: dict[tuple[int, str, bool], list[float]] = defaultdict(list)
    for sample in (each for message in messages for each in message.samples):
        if (node := tree.add_frames(sample.stack)) is not None:
            groups[node, sample.part, sample.batch_s > slow_s].append(sample.stands_for_s)
    return [
        (*key, round(sum(each_s), 4), len(each_s) * (key[1] != WORKER_PARTS[-1]))
        for key, each_s in groups.items()
    ]
