"""Tokens and padding under each trainer, on the CPU and on the simulated accelerator."""

import tempfile
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, SequentialSampler

from perfkit.analysis.summary import summarise
from perfkit.core.guard import Guard
from perfkit.devices import get_device
from perfkit.recording.recorder import Recorder
from perfkit.runs.reader import read_run
from tests.rigs.sim_checks import Checks

LENGTH, BATCH_SIZE, ACCUMULATION, WIDTH = 16, 2, 2, 8
LENGTHS = [1 + row * 7 % 9 for row in range(80)]
TOKENS = [sum(LENGTHS[row : row + 4]) for row in range(0, len(LENGTHS), 4)]


def rows(lengths):
    masks = [(torch.arange(LENGTH) < length).long() for length in lengths]
    return [{"input_ids": 3 * mask, "attention_mask": mask} for mask in masks]


def loaders():
    return (DataLoader(rows(lengths), BATCH_SIZE) for lengths in (LENGTHS, [LENGTH] * 4))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(1, WIDTH, bias=False)

    def forward(self, input_ids, attention_mask, return_loss=True):
        return {"loss": self.head((input_ids * attention_mask).float()[..., None]).square().mean()}


def loop(model, optimizer, training, validation, backward):
    for number, batch in enumerate(training, 1):
        backward(model(**batch)["loss"])
        if number % ACCUMULATION == 0:
            optimizer.step()
            optimizer.zero_grad()
        if number == 4 * ACCUMULATION:
            with torch.no_grad():
                for other in validation:
                    model(**other)


def with_accelerate(model, settings, device):
    from accelerate import Accelerator

    from accelerate_perfkit import attach

    accelerator, optimizer = Accelerator(), torch.optim.SGD(model.parameters(), 0.01)
    with attach(accelerator, **settings):
        loop(*accelerator.prepare(model, optimizer, *loaders()), accelerator.backward)


def with_fabric(model, settings, device):
    from lightning import Fabric

    from lightning_perfkit import attach

    fabric, optimizer = Fabric(accelerator="cpu"), torch.optim.SGD(model.parameters(), 0.01)
    with attach(fabric, **settings):
        loop(
            *fabric.setup(model, optimizer), *fabric.setup_dataloaders(*loaders()), fabric.backward
        )


def with_no_framework(model, settings, device):
    import perfkit

    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with perfkit.attach(model, optimizer, **settings):
        loop(model, optimizer, *loaders(), torch.Tensor.backward)


def with_lightning(model, settings, device):
    import lightning

    from lightning_perfkit import PerfKitCallback, npu

    class Module(lightning.LightningModule):
        def training_step(self, batch, _):
            return self.model(**batch)["loss"]

        def validation_step(self, batch, _):
            self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    module = Module()
    module.model = model
    lightning.Trainer(
        **(npu.trainer_args() if device == "npu" else {"accelerator": "cpu"}),
        callbacks=[PerfKitCallback(**settings)],
        max_epochs=1,
        accumulate_grad_batches=ACCUMULATION,
        val_check_interval=0.5,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, *loaders())


def with_transformers(model, settings, device):
    from transformers import Trainer, TrainingArguments

    from accelerate_perfkit import PerfKitTrainerCallback

    class InOrder(Trainer):
        def _get_train_sampler(self, *_):
            return SequentialSampler(self.train_dataset)

    arguments = TrainingArguments(
        str(Path(settings["dir"]).parent / "output"),
        per_device_train_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=ACCUMULATION,
        num_train_epochs=1,
        eval_strategy="steps",
        eval_steps=8,
        save_strategy="no",
        optim="sgd",
        dataloader_pin_memory=False,
        report_to=[],
        disable_tqdm=True,
    )
    data = {"train_dataset": rows(LENGTHS), "eval_dataset": rows([LENGTH] * 4)}
    InOrder(model, arguments, callbacks=[PerfKitTrainerCallback(**settings)], **data).train()


def check(train, device="cpu", count_syncs=int):
    outcomes = []
    with tempfile.TemporaryDirectory() as folder:
        for enabled in (False, True):
            model, syncs = Model(), count_syncs()
            train(model, {"enabled": enabled, "dir": f"{folder}/run"}, device)
            syncs = count_syncs() - syncs
            outcomes.append((model.head.weight.tolist(), torch.get_rng_state().tolist(), syncs))
        run = read_run(f"{folder}/run")
    assert outcomes[0] == outcomes[1]
    assert run.ranks[0].host.fact("tokens").tolist() == TOKENS
    assert run.header["environment"]["device"].startswith(device)
    report = summarise(run)
    throughput = report["throughput"]
    assert throughput["padding_share"] == pytest.approx(1 - 5 / LENGTH, abs=0.03)
    assert throughput["tokens_per_s"] == pytest.approx(5 * throughput["samples_per_s"], rel=0.1)
    products = 2 * 2 * WIDTH  # Forward, and the weight's gradient.
    flops = ACCUMULATION * BATCH_SIZE * LENGTH * products
    assert report["model"]["flops_per_step"] == pytest.approx(flops, rel=1e-3)


@pytest.mark.parametrize(
    "train", [with_accelerate, with_fabric, with_lightning, with_transformers, with_no_framework]
)
def test_training_batches_are_counted_and_the_job_stays_the_same(train):
    check(train)


checks = Checks(__file__)


@checks.add
def a_mask_on_the_device_is_counted_with_no_sync(sim):
    sim.op_s = 1e-4
    for train in (with_accelerate, with_lightning, with_transformers):
        check(train, "npu", lambda: len(sim.syncs))


@checks.add
def a_batch_is_freed_while_the_device_has_yet_to_count_it(sim):
    def batches():
        for name in ("attention_mask", "position_ids"):
            ids = torch.arange(4).repeat(2, 1).to("npu", non_blocking=True)
            yield {"input_ids": ids, name: ids.clone(), "labels": ids}
        yield ids, ids.gt(-1)

    recorder = Recorder(get_device("npu"), Guard())
    for batch in list(batches()):
        sim.kernel(0.05)
        recorder.saw_batch(batch)
    alive = weakref.ref(batch[1])
    del batch
    assert alive() is None and recorder.meter.unread == 3 and not sim.syncs
    recorder.meter.read(wait=True)
    assert [each.facts["tokens"] for each in recorder.workload.described] == [6, 8, 8]


test_on_the_device = checks.as_test()

if __name__ == "__main__":
    checks.main()
