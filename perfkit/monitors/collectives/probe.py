"""Counting the collectives that a rank has issued, to notice the phases that hide some."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from perfkit.core.patches import Function
from perfkit.monitors.collectives.traffic import Launch


def collectives_issued() -> int | None:
    """Over all process groups. None if there is none, or the back end does not count."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    try:
        groups = [group for group in list(dist.distributed_c10d._world.pg_map) if group.size() > 1]
    except (AttributeError, RuntimeError):
        return None
    counts = list(map(issued_in, groups))
    return None if None in counts else sum(filter(None, counts))


def issued_in(group: dist.ProcessGroup) -> int | None:
    try:
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):
        return None


class Probe:
    """For one step, reads that count at every boundary, less the collectives that were timed.

    A phase with one of the rest makes the ranks that wait look slow, so its length alone must
    never name a culprit.
    """

    def __init__(
        self, listeners: list[Callable[[str], None]], guarded: Callable[[Function], Function]
    ) -> None:
        self.is_on = False
        self._listeners, self._listener = listeners, guarded(self._on_phase)
        self._phase = "other"
        self._issued: int | None = None
        self._unseen: Counter[str] = Counter()

    def start(self) -> None:
        self._phase, self._issued, self._unseen = "other", collectives_issued(), Counter()
        self.is_on = True
        self._listeners.append(self._listener)

    def counting(self, launch: Launch, call: Callable[[], Any]) -> Any:
        before = collectives_issued() or 0
        result = call()
        launch.issued = max((collectives_issued() or 0) - before, 0)
        if self._issued is not None:
            self._issued += launch.issued
        return result

    def stop(self, unfinished: Iterable[Launch] = ()) -> dict[str, int] | None:
        """By phase, those that were not timed. None if they cannot be counted."""
        if not self.is_on:
            return None
        self.is_on = False
        self._listeners.remove(self._listener)
        self._on_phase("other")
        for launch in unfinished:
            self._unseen[launch.slot.phase] += launch.issued
        return None if self._issued is None else dict(+self._unseen)

    def _on_phase(self, phase: str) -> None:
        issued = collectives_issued()
        if issued and self._issued is not None and issued > self._issued:
            self._unseen[self._phase] += issued - self._issued
        self._phase, self._issued = phase, issued
