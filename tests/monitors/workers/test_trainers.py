"""Each trainer's workers are told apart: those for training, and those for validation."""

import time

import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, Dataset

import accelerate_perfkit
import lightning_perfkit
from perfkit.analysis.summary import summarise
from perfkit.runs.reader import read_run
from tests.conformance.drivers.accelerate_loop import new_accelerator


class Samples(Dataset):
    """One class for both, as is usual."""

    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.read()
        return {"x": torch.ones(3), "labels": torch.ones(1)}


def read_for_training():
    time.sleep(0.01)


def read_for_validation():
    time.sleep(0.03)


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 1)

    def forward(self, x, labels):
        return {"loss": (self.linear(x) - labels).square().mean()}

    def training_step(self, batch):
        return self(**batch)

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def own_loop(trainer, model, optimizer, training, validation):
    for batch in training:
        trainer.backward(model(**batch)["loss"])
        optimizer.step()
    model.eval()
    with torch.no_grad():
        for batch in validation:
            model(**batch)


def in_accelerate(folder, net, *loaders):
    accelerator = new_accelerator()
    with accelerate_perfkit.attach(accelerator, dir=folder):
        own_loop(accelerator, *accelerator.prepare(net, net.configure_optimizers(), *loaders))


def in_fabric(folder, net, *loaders):
    fabric = lightning.Fabric(accelerator="cpu")
    with lightning_perfkit.attach(fabric, dir=folder):
        prepared = fabric.setup(net, net.configure_optimizers())
        own_loop(fabric, *prepared, *fabric.setup_dataloaders(*loaders))


def in_lightning(folder, net, *loaders):
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    callback = lightning_perfkit.PerfKitCallback(dir=folder)
    options = {"max_epochs": 1, "callbacks": [callback], **dict.fromkeys(quiet, False)}
    lightning.Trainer(accelerator="cpu", **options).fit(net, *loaders)


def in_transformers(folder, net, training, validation):
    new_accelerator()
    args = transformers.TrainingArguments(
        f"{folder}-out",
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        dataloader_num_workers=1,
        dataloader_pin_memory=False,
        eval_strategy="epoch",
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    callbacks = [accelerate_perfkit.PerfKitTrainerCallback(dir=folder)]
    data = {"train_dataset": training.dataset, "eval_dataset": validation.dataset}
    transformers.Trainer(net, args, callbacks=callbacks, **data).train()


@pytest.mark.parametrize("train", [in_accelerate, in_fabric, in_lightning, in_transformers])
def test_each_loader_has_its_own_line(tmp_path, train):
    training = DataLoader(Samples(read_for_training), 4, num_workers=1)
    # Lightning starts these for its sanity check, before training.
    persist = train is in_lightning
    validation = DataLoader(
        Samples(read_for_validation), 4, num_workers=1, persistent_workers=persist
    )
    train(str(tmp_path / "run"), Net(), training, validation)
    report = summarise(read_run(tmp_path / "run"))
    assert report["workers"]["training"]["batches"] == 10
    for role in ("training", "validation"):
        assert report["workers"][role]["hot_lines"][0]["where"].endswith(f"in read_for_{role}")
    hottest = next(row for row in report["hot_lines"] if row["phase"] == "validation")
    assert hottest["where"].endswith("in read_for_validation")
