"""Publishing to Accelerate's trackers."""

from __future__ import annotations

from typing import Any

from perfkit.output.metrics import Row
from perfkit.output.publisher import Publisher, Sink, is_wandb
from perfkit.recording.part import Host, Part


def publishing_parts(host: Host, accelerator: Any) -> list[Part]:
    if host.rank != 0:
        return []

    def sinks() -> list[Sink]:
        return [Sink(each, _log) for each in accelerator.trackers if not is_wandb(each)]

    def wandb_runs() -> list[Any]:
        return [getattr(each, "run", None) for each in accelerator.trackers if is_wandb(each)]

    return [Publisher(host, sinks, wandb_runs)]


def _log(tracker: Any, row: Row, step: int) -> None:
    tracker.log(row, step=step)
