"""Publishing to the loggers of a Trainer or a Fabric."""

from __future__ import annotations

from typing import Any

from perfkit.output.metrics import Row
from perfkit.output.publisher import Publisher, Sink, is_wandb
from perfkit.recording.part import Host, Part


def publishing_parts(host: Host, trainer: Any) -> list[Part]:
    if host.rank != 0:
        return []
    # A Trainer logs a step under its index, from 0. A Fabric script may use that or the count.
    steps_behind = int(hasattr(trainer, "fit_loop"))

    def sinks() -> list[Sink]:
        return [Sink(each, _log, steps_behind) for each in trainer.loggers if not is_wandb(each)]

    def wandb_runs() -> list[Any]:
        # Not `experiment`, which starts a run.
        return [getattr(each, "_experiment", None) for each in trainer.loggers if is_wandb(each)]

    return [Publisher(host, sinks, wandb_runs)]


def _log(logger: Any, row: Row, step: int) -> None:
    logger.log_metrics(row, step=step)
    logger.save()
