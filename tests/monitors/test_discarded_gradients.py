"""A generator and its critic, trained in the ways that people do."""

import lightning
import pytest
import torch
from accelerate import Accelerator
from torch import nn

import accelerate_perfkit
import perfkit
from lightning_perfkit import PerfKitCallback

GENERATOR, CRITIC = 2 * (256 * 256 + 256), 256 + 1


class Gan(lightning.LightningModule):
    def __init__(self, way, fused=False):
        super().__init__()
        torch.manual_seed(0)
        self.way, self.fused, self.automatic_optimization = way, fused, False
        self.generator = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
        self.critic = nn.Linear(256, 1)

    def configure_optimizers(self):
        parts = (self.generator, self.critic)
        return [torch.optim.Adam(each.parameters(), fused=self.fused) for each in parts]

    def training_step(self, noise, step):
        parts = self.generator, self.critic, *self.optimizers()
        one_step(self.way, *parts, self.manual_backward, noise, step)


def one_step(way, generator, critic, for_generator, for_critic, backward, noise, step):
    fake = generator(noise)
    for_critic.zero_grad()
    if way in ("one loss", "accumulating", "a few skipped updates", "gradients only read"):
        if way == "gradients only read":
            backward(critic(generator(noise)).sum())
            for_generator.zero_grad(), for_critic.zero_grad()
        backward(critic(fake).mean())
        for_critic.step()
        if way != "accumulating" or step % 3 == 2:
            if way != "a few skipped updates" or step % 4:
                for_generator.step()
            for_generator.zero_grad()
        return
    backward(critic(fake.detach() if way == "detached" else fake).mean())
    for_critic.step()
    for_generator.zero_grad()
    critic.requires_grad_(way == "neither detached nor frozen")
    backward(-critic(generator(noise)).mean())
    critic.requires_grad_(True)
    for_generator.step()


def batches():
    return torch.utils.data.DataLoader(torch.linspace(0, 1, 256).expand(34, 512, 256), None)


def in_accelerate(folder, gan):
    accelerator = Accelerator(cpu=True)
    handle = accelerate_perfkit.attach(accelerator, dir=folder, enabled=folder is not None)
    *parts, loader = accelerator.prepare(
        gan.generator, gan.critic, *gan.configure_optimizers(), batches()
    )
    for step, noise in enumerate(loader):
        one_step(gan.way, *parts, accelerator.backward, noise, step)
    handle.finish()
    return folder and perfkit.read_report(folder)


def discarded(report):
    return report["environment"]["setup"]["discarded_gradients"]


def test_a_generator_that_is_not_detached_is_named_and_trains_as_without_perfkit(tmp_path):
    watched, alone = Gan("not detached"), Gan("not detached")
    report = in_accelerate(tmp_path, watched)
    in_accelerate(None, alone)
    assert discarded(report) == {
        "module": "the Sequential",
        "others": [],
        "parameters": GENERATOR,
        "share": pytest.approx(GENERATOR / (2 * GENERATOR + CRITIC), abs=0.02),
    }
    assert all(map(torch.equal, watched.parameters(), alone.parameters()))


def test_a_critic_that_is_never_frozen_is_named_beside_the_generator(tmp_path):
    gan = Gan("neither detached nor frozen")
    gan.critic = nn.Sequential(nn.Linear(256, 64), nn.Linear(64, 1))
    found = discarded(in_accelerate(tmp_path, gan))
    assert (found["module"], found["others"]) == (
        "model 1 (a Sequential)",
        ["model 2 (a Sequential)"],
    )


def test_in_lightning_the_child_is_named(tmp_path):
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=1, callbacks=[PerfKitCallback(dir=tmp_path)], **options)
    trainer.fit(Gan("not detached"), batches())
    assert discarded(perfkit.read_report(tmp_path))["module"] == "generator"


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "way", ["detached", "one loss", "accumulating", "a few skipped updates", "gradients only read"]
)
def test_gradients_that_are_used_are_left_alone(tmp_path, way, fused):
    assert discarded(in_accelerate(tmp_path, Gan(way, fused))) is None
