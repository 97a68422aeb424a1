"""Each way of training, as a script would do it.

A trainer calls `job.at(moment, objects)` before, during and after its run. `objects` has the model
as it was made, the model as it is called, the optimizer, the loader and the trainer.
"""

import lightning
import torch
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader

import perfkit
from tests.conformance.differential.cases import STEPS
from tests.conformance.differential.models import WIDTH, call

BATCH_SIZE = 2


def new_loader(world_size):
    data = [{"x": x} for x in torch.randn(STEPS * BATCH_SIZE * world_size, 2, WIDTH)]
    return DataLoader(data, BATCH_SIZE, shuffle=True)


def new_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05)


def own_loop(job, trainer, raw, model, optimizer, loader):
    objects = {"raw": raw, "model": model, "optimizer": optimizer, "loader": loader}
    objects["trainer"] = trainer
    job.at("before", objects)
    for step, batch in enumerate(loader):
        backward = trainer.backward if trainer else torch.Tensor.backward
        backward(job.loss(call(model, batch["x"]), batch["x"]))
        optimizer.step()
        optimizer.zero_grad()
        if job.after_step(step, objects):
            break
    job.at("after", objects)


def accelerate_loop(job, model):
    accelerator = Accelerator(cpu=True)
    prepared = accelerator.prepare(model, new_optimizer(model), new_loader(job.world_size))
    own_loop(job, accelerator, model, *prepared)


def fabric_loop(job, model):
    strategy = "ddp" if job.world_size > 1 else "auto"
    fabric = lightning.Fabric(accelerator="cpu", devices=job.world_size, strategy=strategy)
    fabric.launch()
    prepared = fabric.setup(model, new_optimizer(model))
    own_loop(job, fabric, model, *prepared, fabric.setup_dataloaders(new_loader(job.world_size)))


def plain_loop(job, raw):
    model, optimizer, loader = raw, new_optimizer(raw), new_loader(1)
    if job.world_size > 1:
        model = torch.nn.parallel.DistributedDataParallel(raw)
    # The cases share a process, and PERFKIT alone would make one run of them. PERFKIT=0 still wins.
    with perfkit.attach(model, optimizer, loader):
        own_loop(job, None, raw, model, optimizer, loader)


#: The job under way. Trainers get copied and pickled, and must not take it along.
current = []


class Module(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, *args, **kwargs):
        return self.net(*args, **kwargs)

    def training_step(self, batch):
        return current[0].loss(call(self.net, batch["x"]), batch["x"])

    def configure_optimizers(self):
        return new_optimizer(self)

    def objects(self):
        trainer = self.trainer
        objects = {"raw": self.net, "model": trainer.model, "optimizer": trainer.optimizers[0]}
        return objects | {"loader": trainer.train_dataloader, "trainer": trainer}

    def on_train_batch_end(self, outputs, batch, step):
        self.trainer.should_stop |= current[0].after_step(step, self.objects())


def lightning_trainer(job, model):
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=job.world_size,
        strategy="ddp" if job.world_size > 1 else "auto",
        max_epochs=1,
        **dict.fromkeys(quiet, False),
    )
    module, loader = Module(model), new_loader(job.world_size)
    job.at("before", {"raw": model, "model": module, "loader": loader, "trainer": trainer})
    trainer.fit(module, loader)
    job.at("after", module.objects())


class Trainer(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return current[0].loss(call(model, inputs["x"]), inputs["x"])

    def objects(self):
        objects = {"raw": self.model, "model": self.model_wrapped, "optimizer": self.optimizer}
        return objects | {"loader": self.callback_handler.train_dataloader, "trainer": self}


class AfterStep(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        job = current[0]
        control.should_training_stop |= job.after_step(state.global_step - 1, current[1].objects())


def hf_trainer(job, model):
    args = transformers.TrainingArguments(
        output_dir="saved",
        use_cpu=True,
        per_device_train_batch_size=BATCH_SIZE,
        num_train_epochs=1,
        learning_rate=0.05,
        save_strategy="no",
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to="none",
    )
    data = new_loader(job.world_size).dataset
    collate = torch.utils.data.default_collate
    trainer = Trainer(model, args, collate, train_dataset=data, callbacks=[AfterStep()])
    current.append(trainer)
    job.at("before", trainer.objects())
    trainer.train()
    job.at("after", trainer.objects())


TRAINERS = {
    "accelerate": accelerate_loop,
    "fabric": fabric_loop,
    "lightning": lightning_trainer,
    "plain": plain_loop,
    "transformers": hf_trainer,
}


def train(name, job, model):
    current[:] = [job]
    try:
        TRAINERS[name](job, model)
    finally:
        current.clear()
