"""Jobs that use a device in different ways, in each trainer. They need only that trainer."""

import contextlib
import io
import itertools
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from perfkit.analysis.summary import summarise
from perfkit.runs.reader import read_run

BATCH_SIZE = 4
#: From here on, the steps are after warm-up, the inspection and the search for syncs.
STEADY_FROM = 18


@dataclass
class Job:
    #: Gives a module that takes `x` and gives the loss.
    model: object
    device: str
    steps: int = 36
    load_s: float = 0.0
    sample: torch.Tensor = field(default_factory=lambda: torch.ones(8))
    #: The settings that make a trainer wait for the device. It does not with none of them.
    waits: frozenset = frozenset()
    #: Called as each step's forward begins, with its number.
    on_step: object = id
    settings: dict = field(default_factory=dict)

    def run(self, trainer, folder=None):
        """Gives the report, or with no folder, None."""
        torch.manual_seed(0)
        self.net = Timed(self)
        settings = {"dir": str(folder), **self.settings} if folder else None
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            TRAINERS[trainer](self, settings)
        return summarise(read_run(folder)) if folder else None

    def loader(self):
        return DataLoader(Samples(self), BATCH_SIZE, collate_fn=self.collate)

    def collate(self, samples):
        time.sleep(self.load_s)
        batch = torch.stack([each["x"] for each in samples])
        return {"x": batch if "pin_memory" in self.waits else batch.pin_memory()}


class Samples(Dataset):
    def __init__(self, job):
        self.length, self.sample = job.steps * BATCH_SIZE, job.sample

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"x": self.sample}


class Timed(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.model, self.on_step, self.steps = job.model(), job.on_step, itertools.count()

    def forward(self, x):
        self.on_step(next(self.steps))
        return {"loss": self.model(x)}


def _optimizer(net):
    return torch.optim.SGD(net.parameters(), 1e-4)


def _new_accelerator_state():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(True)
    GradientState._reset_state()


def in_accelerate(job, settings):
    from accelerate import Accelerator, DataLoaderConfiguration

    import accelerate_perfkit

    _new_accelerator_state()
    copying = DataLoaderConfiguration(non_blocking="non_blocking" not in job.waits)
    accelerator = Accelerator(dataloader_config=copying)
    with accelerate_perfkit.attach(accelerator, **settings or {"enabled": False}):
        net, optimizer, loader = accelerator.prepare(job.net, _optimizer(job.net), job.loader())
        for batch in loader:
            accelerator.backward(net(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()


def in_lightning(job, settings):
    import lightning

    from lightning_perfkit import PerfKitCallback, npu

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = job.net

        def training_step(self, batch):
            loss = self.net(**batch)["loss"]
            self.log("loss", loss, prog_bar="prog_bar" in job.waits, batch_size=BATCH_SIZE)
            return loss

        def configure_optimizers(self):
            return _optimizer(self)

    placing = npu.trainer_args(1) if job.device == "npu" else {"accelerator": "cuda", "devices": 1}
    quiet = dict.fromkeys(("logger", "enable_model_summary", "enable_checkpointing"), False)
    callbacks = [PerfKitCallback(**settings)] if settings else []
    trainer = lightning.Trainer(
        max_epochs=1, callbacks=callbacks, enable_progress_bar=False, **placing, **quiet
    )
    trainer.fit(Module(), job.loader())


def in_transformers(job, settings):
    import tempfile

    from transformers import Trainer, TrainingArguments

    from accelerate_perfkit import PerfKitTrainerCallback

    _new_accelerator_state()
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            Path(folder),
            num_train_epochs=1,
            per_device_train_batch_size=BATCH_SIZE,
            logging_nan_inf_filter="logging_nan_inf_filter" in job.waits,
            accelerator_config={"non_blocking": "non_blocking" not in job.waits},
            dataloader_pin_memory=False,
            max_grad_norm=0,
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        callbacks = [PerfKitTrainerCallback(**settings)] if settings else []
        optimizers = _optimizer(job.net), None
        Trainer(
            job.net, args, job.collate, Samples(job), callbacks=callbacks, optimizers=optimizers
        ).train()


TRAINERS = {"accelerate": in_accelerate, "lightning": in_lightning, "transformers": in_transformers}
