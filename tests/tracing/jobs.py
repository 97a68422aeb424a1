"""Child process: small Lightning and Accelerate jobs with trace windows."""

import dataclasses
import json
import os
import subprocess
import sys
import time
from pathlib import Path

FRAMEWORKS = ("lightning", "accelerate")
ACCUMULATE = 2
STEPS = 10
WINDOWS = {
    "first": [(0, 2)],
    "second": [(1, 3)],
    "middle": [(5, 8)],
    "open": [(7, -1)],
    "two": [(1, 3), (5, 8)],
    "cut-short": [(7, 12)],
}
HEALTHY_STEPS = 30


def parts(steps, during_step):
    """A model whose forward carries a timer named after the step, and its data."""
    import torch

    import perfkit

    class Model(torch.nn.Linear):
        batches = 0

        def forward(self, batch):
            step = self.batches // ACCUMULATE
            self.batches += 1
            with perfkit.timer(f"work {step}"):
                self.stop = during_step(step) if self.batches % ACCUMULATE == 0 else False
                return super().forward(batch).sum()

    ranks = int(os.environ.get("WORLD_SIZE", 1))
    return Model(2, 1), torch.utils.data.DataLoader(torch.ones(steps * ACCUMULATE * ranks, 2))


def lightning(settings, steps=STEPS, during_step=lambda step: False, resume=None, **trainer):
    import lightning.pytorch as pl
    import torch

    from lightning_perfkit import PerfKitCallback

    model, loader = parts(steps, during_step)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def on_train_start(self):
            model.batches = self.global_step * ACCUMULATE

        def training_step(self, batch, index):
            loss = self.model(batch)
            self.trainer.should_stop = model.stop
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = pl.Trainer(
        callbacks=[PerfKitCallback(**settings)],
        accumulate_grad_batches=ACCUMULATE,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 1, **trainer},
    )
    trainer.fit(Module(), loader, ckpt_path=resume)
    return trainer


def accelerate(settings, steps=STEPS, during_step=lambda step: False, cpu=True):
    import torch
    from accelerate import Accelerator

    import accelerate_perfkit

    accelerator = Accelerator(cpu=cpu, gradient_accumulation_steps=ACCUMULATE)
    accelerate_perfkit.attach(accelerator, **settings)
    model, loader = parts(steps, during_step)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    prepared, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(prepared):
            accelerator.backward(prepared(batch))
            optimizer.step()
            optimizer.zero_grad()
        if model.stop:
            break
    accelerator.end_training()


def settings_for(folder, spans, **options):
    return {"dir": str(folder), "trace": [{"start": a, "end": b, **options} for a, b in spans]}


def on_cpu(folder):
    for name, spans in WINDOWS.items():
        lightning(settings_for(folder / f"lightning-{name}", spans))
        accelerate(settings_for(folder / f"accelerate-{name}", spans))
    settings = settings_for(folder / "resumed", [(2, 5)], dir=str(folder / "elsewhere"))
    lightning(settings, steps=3).save_checkpoint(folder / "three.ckpt")
    lightning(settings, steps=3, resume=folder / "three.ckpt", max_epochs=2)
    lightning(settings_for(folder / "two-profilers", [(5, 8)]), profiler="pytorch")
    os.environ["PERFKIT_STRICT"] = "0"  # The error must get past the guard as users have it.
    for train in (lightning, accelerate):
        ran = []
        try:
            train(settings_for(folder / "bad-rank", [(1, 2)], ranks=[3]), during_step=ran.append)
        except ValueError as error:
            (folder / f"{train.__name__}-error").write_text(f"after {len(ran)} steps: {error}")


def on_npu(folder, version):
    from tests.rigs import real_npu_profiler

    native = real_npu_profiler.install(version)
    from lightning_perfkit.npu import trainer_args

    for name in ("first", "two", "open"):
        for train, where in ((lightning, trainer_args()), (accelerate, {"cpu": False})):
            run, native.sessions = folder / f"{train.__name__}-{name}", []
            train(settings_for(run, WINDOWS[name], with_cpu=True, level="level1"), **where)
            sessions = [dataclasses.asdict(session) for session in native.sessions]
            (run / "sessions").write_text(json.dumps(sessions))


def on_two_ranks(folder):
    """Each job slows down and gets a request, and stops once four traces exist."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    for train, where in ((lightning, {"devices": 2, "strategy": "ddp"}), (accelerate, {})):
        run, asking = folder / train.__name__, []

        def during_step(step, run=run, asking=asking):
            time.sleep(0.01 if step < HEALTHY_STEPS else 0.15)
            if step == HEALTHY_STEPS + 10 and dist.get_rank() == 0:
                command = ["-m", "perfkit", "trace", run, "--steps", "2", "--timeout-s", "90"]
                with open(f"{run}.answer", "w") as answer:
                    asking.append(
                        subprocess.Popen([sys.executable, *command, "--json"], stdout=answer)
                    )
            traces = torch.tensor(len(list(run.glob("traces/*/*.gz"))))
            dist.all_reduce(traces, dist.ReduceOp.MIN)
            return bool(traces >= 4)

        train({"dir": str(run), "trace": {"on_slowdown": True}}, 400, during_step, **where)
        assert all(process.wait(100) == 0 for process in asking)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
