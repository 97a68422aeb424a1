import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from accelerate.tracking import GeneralTracker

import accelerate_perfkit

PLANTS = {"data", "h2d", "forward", "backward", "optimizer", "validation", "checkpoint"}
PLANTS |= {"logging", "other"}


def new_accelerator(**arguments):
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    return Accelerator(**arguments)


class Marker:
    """Accelerate copies a batch by calling `to` on each of its parts."""

    def __init__(self, scenario):
        self.scenario = scenario

    def to(self, *args, **kwargs):
        self.scenario.at("h2d")
        return self


def train(scenario):
    class SlowTracker(GeneralTracker):
        name, requires_logging_directory, tracker = "slow", False, None

        def log(self, values, step=None, **kwargs):
            if "loss" in values:
                scenario.at("logging")

    accelerator = new_accelerator(
        cpu=scenario.device == "cpu",
        dataloader_config=DataLoaderConfiguration(non_blocking=scenario.device != "cpu"),
        gradient_accumulation_steps=scenario.accumulate,
        log_with=SlowTracker() if scenario.logs else None,
    )
    accelerator.init_trackers("test")
    attachment = accelerate_perfkit.attach(accelerator, **scenario.settings or {"enabled": False})
    net, loader = scenario.model(), scenario.loader()
    if "h2d" in scenario.plants:
        collate = loader.collate_fn
        loader.collate_fn = lambda samples: {**collate(samples), "marker": Marker(scenario)}
    model = torch.compile(net, backend="eager") if scenario.compiled else net
    model, optimizer, loader, validation_loader = accelerator.prepare(
        model, scenario.optimizer(net.parameters()), loader, scenario.validation_loader()
    )
    saved = scenario.folder / "saved"
    if scenario.resume:
        accelerator.load_state(saved)

    # `end_training` would destroy a process group that later scenarios need.
    with attachment:
        steps = 0
        scenario.start_watch()
        for _ in range(int(scenario.resume), scenario.epochs):
            for batch in loader:
                scenario.at("other")
                with accelerator.accumulate(model):
                    loss = scenario.loss(model(batch["x"]), batch)
                    accelerator.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
                if not accelerator.sync_gradients:
                    continue
                steps += 1
                if scenario.logs:
                    accelerator.log({"loss": loss.item()}, step=steps)
                if scenario.checkpoint_every and steps % scenario.checkpoint_every == 0:
                    accelerator.save_state(saved)
                if scenario.validate_every and steps % scenario.validate_every == 0:
                    model.eval()
                    for batch in validation_loader:
                        with torch.no_grad():
                            model(batch["x"])
                    model.train()
        scenario.stop_watch()
    return net.state_dict()
