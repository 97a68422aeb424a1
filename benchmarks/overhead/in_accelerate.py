"""The arms in Accelerate."""

from __future__ import annotations

from typing import Any

from accelerate import Accelerator
from accelerate.tracking import GeneralTracker
from torch.nn.parallel import DistributedDataParallel

from benchmarks.overhead.gate import Gate
from benchmarks.overhead.spec import Spec
from benchmarks.overhead.workload import Model, make_loader, make_optimizer


class LastRow(GeneralTracker):  # type: ignore[misc]
    """Gives the tools that publish somewhere to publish to, at no cost of its own."""

    name, requires_logging_directory, tracker = "last row", False, None

    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        self.row = values


def train(spec: Spec, gate: Gate) -> None:
    accelerator = Accelerator(cpu=spec.device == "cpu", log_with=LastRow())
    accelerator.init_trackers("overhead")
    if spec.arm == "perfkit":
        import accelerate_perfkit

        accelerate_perfkit.attach(accelerator)
    elif spec.arm == "traceml":
        import traceml_ai  # type: ignore[import-not-found]

        traceml_ai.init(mode="auto")
    net = Model(spec)
    model, optimizer, loader = accelerator.prepare(
        net, make_optimizer(spec, net), make_loader(spec)
    )
    if spec.ranks > 1 and not isinstance(model, DistributedDataParallel):
        raise RuntimeError("Accelerate did not use DDP")

    def step(batch: Any) -> None:
        accelerator.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()

    if spec.arm == "traceml":
        for batch in loader:
            gate.step()
            with traceml_ai.trace_step(net):
                step(batch)
    else:
        for batch in loader:
            gate.step()
            step(batch)
    accelerator.end_training()
