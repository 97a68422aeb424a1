"""The arms in Lightning. `traceml run` adds its own callback to the Trainer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl
import torch

from benchmarks.overhead.gate import Gate
from benchmarks.overhead.spec import SIMULATED, Spec
from benchmarks.overhead.workload import BATCH_SIZE, Model, make_loader, make_optimizer


class LastRow(pl.loggers.Logger):
    """Gives the tools that publish somewhere to publish to, at no cost of its own."""

    name, version = "last row", 0
    row: Mapping[str, float] = {}

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        pass

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.row = metrics


class Module(pl.LightningModule):
    def __init__(self, spec: Spec, gate: Gate) -> None:
        super().__init__()
        self.net = Model(spec)
        self._spec, self._gate = spec, gate

    def forward(self, batch: torch.Tensor) -> Any:
        return self.net(batch)

    def training_step(self, batch: torch.Tensor, index: int) -> Any:
        self._gate.step()
        return self(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return make_optimizer(self._spec, self)


def train(spec: Spec, gate: Gate) -> int | None:
    """Gives the steps that the arm's tool saw, where only this process can tell."""
    callbacks: list[pl.Callback] = []
    profiler = pl.profilers.SimpleProfiler() if spec.arm == "simple-profiler" else None
    if spec.arm == "perfkit":
        from lightning_perfkit import PerfKitCallback

        callbacks.append(PerfKitCallback())
    elif spec.arm == "empty-callback":
        callbacks.append(pl.Callback())
    elif spec.arm == "throughput-monitor":
        callbacks.append(pl.callbacks.ThroughputMonitor(lambda batch: BATCH_SIZE))
    logger = LastRow()
    trainer = pl.Trainer(
        callbacks=callbacks,
        profiler=profiler,
        logger=logger,
        max_epochs=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **_placement(spec),
    )
    trainer.fit(Module(spec, gate), make_loader(spec))
    if profiler:
        return len(profiler.recorded_durations["run_training_batch"])
    return int(logger.row["train/batches"]) if spec.arm == "throughput-monitor" else None


def _placement(spec: Spec) -> dict[str, Any]:
    if spec.device == SIMULATED:
        from lightning_perfkit import npu

        return dict(npu.trainer_args(spec.ranks))
    strategy = "ddp" if spec.ranks > 1 else "auto"
    return {"accelerator": spec.device, "devices": spec.ranks, "strategy": strategy}
